"""FP8 matmuls: linears that share an input, with the work next to them."""
