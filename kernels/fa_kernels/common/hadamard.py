"""The rotation of Q and K, in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

# Q and K are rotated in blocks of at most this many channels, so the matrix fits shared memory.
ROTATION_BLOCK = 128


def rotated_in_blocks(x: Tensor, block: int) -> Tensor:
    """A Hadamard rotation, which spreads outlier channels, keeps q . k, and is its own inverse."""
    index = torch.arange(block, device=x.device)
    common = index[:, None] & index
    for shift in (4, 2, 1):
        common = common ^ (common >> shift)
    matrix = (1 - 2 * (common & 1)).to(x.dtype)
    return (x.unflatten(-1, (-1, block)) @ matrix).flatten(-2) * block**-0.5
