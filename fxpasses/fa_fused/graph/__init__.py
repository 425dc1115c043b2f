"""Tools for reading and writing FX graphs, and the marker ops that the matchers look for."""
