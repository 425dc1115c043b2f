"""Tools for reading and writing FX graphs, with no knowledge of attention."""
