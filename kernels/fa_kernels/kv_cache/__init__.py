"""QK-norm, RoPE, and writes to a KV cache."""
