"""The passes, one to a file. `pipeline` runs them."""
