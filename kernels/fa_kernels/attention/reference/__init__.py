"""Plain PyTorch with the same 8-bit rounding steps as the kernels, on any device."""
