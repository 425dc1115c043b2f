"""CUDA C++ kernels, built at first use with NVRTC."""
