"""The torch.compile backend, the Inductor pass, and the order of the passes."""
