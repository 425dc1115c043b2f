"""`optimize`: from a model as it was loaded to a fast one, in one call."""
