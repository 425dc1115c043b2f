"""The passes that follow the rewriting of attention, one to a file."""
