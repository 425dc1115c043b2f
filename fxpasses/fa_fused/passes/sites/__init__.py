"""The kinds of attention site: how each is described, and how its node is built."""
