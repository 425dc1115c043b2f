"""The ops that rewritten graphs call, backend selection, and the kernels. Not public."""
