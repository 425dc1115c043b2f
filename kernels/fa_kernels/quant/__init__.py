"""FP8 quantization, and the norms and activations fused into it."""
