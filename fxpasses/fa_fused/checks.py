"""Argument checks that the public ops share."""

from __future__ import annotations

import math

import torch
from torch import Tensor

MODEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

Scale = Tensor | float | None


def _fits(tensor: Tensor, shape: tuple[int | None, ...]) -> bool:
    pairs = zip(shape, tensor.shape, strict=False)
    return tensor.dim() == len(shape) and all(want is None or want == got for want, got in pairs)


def check_tensor(
    name: str,
    tensor: Tensor,
    dtypes: tuple[torch.dtype, ...],
    shape: tuple[int | None, ...] | None = None,
    device: torch.device | None = None,
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if shape is not None and not _fits(tensor, shape):
        wanted = ", ".join("*" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{wanted}], not {list(tensor.shape)}")
    if device is not None and tensor.device != device:
        raise ValueError(
            f"{name} is on device {tensor.device}, but the other tensors are on {device}"
        )


def checked_scale(name: str, scale: Scale, heads: int, device: torch.device) -> Tensor | None:
    if scale is None:
        return None
    if isinstance(scale, int | float):
        if not 0 < scale < math.inf:
            raise ValueError(f"{name} must be positive and finite, not {scale}")
        return torch.full((), scale, dtype=torch.float32, device=device)
    is_single = isinstance(scale, Tensor) and scale.numel() == 1
    check_tensor(name, scale, MODEL_DTYPES, (1,) * scale.dim() if is_single else (heads,), device)
    return scale.float()
