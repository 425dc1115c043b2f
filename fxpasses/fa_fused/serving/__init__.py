"""Paged attention, its cache, warm-up and workspace."""
