"""Matchers. Each turns many spellings into one value, and changes no result of the graph."""
