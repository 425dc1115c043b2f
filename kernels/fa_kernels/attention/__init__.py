"""Attention over dense K and V, a paged cache or an FP8 cache."""
