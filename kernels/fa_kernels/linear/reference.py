"""An FP8 linear in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_kernels.linear.spec import BLOCK, Weight


def product(
    x: Tensor, x_scale: Tensor, weight: Weight, by_block: bool, dtype: torch.dtype
) -> Tensor:
    """In float64, which neither autocast nor TF32 rounds."""
    codes, scale, bias = weight
    if by_block:
        x_scale, scale = _by_column(x_scale, x), _by_column(scale, codes)
        scale = scale.repeat_interleave(BLOCK, 0)[: len(codes)]
        total = (x.double() * x_scale) @ (codes.double() * scale).T
    else:
        total = x.double() @ codes.double().T * x_scale * scale.T
    return (total if bias is None else total + bias).to(dtype)


def _by_column(scale: Tensor, codes: Tensor) -> Tensor:
    return scale.repeat_interleave(BLOCK, 1)[:, : codes.shape[1]]
