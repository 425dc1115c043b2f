"""Masks with masked, unmasked and skipped tiles."""

import math

import torch

from support.compiling import DEVICE


def mask_options(kind, q_len, kv_len):
    """The options for a kind of mask over two sequences, and the same as one plain mask."""
    i = torch.arange(kv_len - q_len, kv_len, device=DEVICE)[:, None]
    j = torch.arange(kv_len, device=DEVICE)
    padding = (j >= torch.tensor([140, 0], device=DEVICE)[:, None])[:, None, None]
    # A sink, a gap of whole tiles, and a window.
    sparse = ((j <= i) & ((j < 3) | (j > i - 150)))[None, None]
    if kind == "ranges":
        bounds = torch.cat([i - 299, i + 1], 1).int()[None]
        return {"bounds": bounds, "mask": padding}, padding & (j > i - 300) & (j <= i)
    if kind == "bias":
        noise = torch.randn(1, 2, q_len, kv_len, device=DEVICE).bfloat16()
        mask = noise.where(j % 300 < 40, 0).where(sparse, -math.inf)
    elif kind == "finfo.min":  # the first sequence's first query sees nothing, and averages V
        visible = padding & sparse & ((i > i[0]) | ~padding.logical_not().any(-1, keepdim=True))
        mask = torch.where(visible, 0, torch.finfo(torch.bfloat16).min).bfloat16()
    else:
        mask = {"keys": padding, "bool": sparse}[kind]
    return {"mask": mask}, mask
