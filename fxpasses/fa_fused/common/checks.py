"""Argument checks that the public ops share."""

from __future__ import annotations

import contextlib
import math
import operator
from typing import Any

import torch
from torch import Tensor

from fa_kernels.quant.scheme import FP8_DTYPES

MODEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
CACHE_DTYPES = (*FP8_DTYPES, *MODEL_DTYPES)
# The kernels read numbers as fp32, which turns any other into 0 or infinity.
_LEAST_NUMBER, _LARGEST_NUMBER = 2.0**-149, torch.finfo(torch.float32).max

Scale = Tensor | float | None


def _fits(tensor: Tensor, shape: tuple[int | None, ...]) -> bool:
    if tensor.dim() != len(shape):
        return False
    for wanted, size in zip(shape, tensor.shape, strict=False):
        if wanted is not None and wanted != size:
            return False
    return True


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


def check_choice(name: str, given: Any, valid: tuple[Any, ...]) -> None:
    if given not in valid:
        raise ValueError(f"invalid {name} {given!r}; valid: {', '.join(map(str, valid))}")


def _is_flag(given: Any) -> bool:
    """Python, NumPy and torch would each let their bool pass for the number 0 or 1."""
    return isinstance(given, bool) or str(getattr(given, "dtype", "")) in ("bool", "torch.bool")


def checked_integer(name: str, given: Any, least: int = 1, wanted: str = "") -> int:
    """Takes NumPy's integers and integer tensors of one element too."""
    number = given
    if type(given) is not int and not _is_flag(given):
        with contextlib.suppress(TypeError):
            number = operator.index(given)
    if type(number) is not int:
        raise ValueError(f"{name} must be {wanted or 'an integer'}, not {given!r}")
    if number < least:
        bound = "positive" if least == 1 else f"at least {least}"
        raise ValueError(f"{name} must be {wanted or bound}, not {given!r}")
    return number


def checked_number(name: str, given: Any, wanted: str = "positive and finite") -> float:
    """A positive number on the host. Reading a tensor's would wait for the GPU."""
    is_number = type(given) in (float, int) or (
        hasattr(given, "__float__") and not isinstance(given, Tensor) and not _is_flag(given)
    )
    number = float(given) if is_number else math.nan
    if not 0 < number <= _LARGEST_NUMBER or number < _LEAST_NUMBER:
        raise ValueError(f"{name} must be {wanted} in fp32, not {given!r}")
    return number


def checked_scale(name: str, scale: Scale, heads: int, device: torch.device) -> Tensor | None:
    if scale is None:
        return None
    if not isinstance(scale, Tensor):
        return torch.full((), checked_number(name, scale), dtype=torch.float32, device=device)
    shape = (1,) * scale.dim() if scale.numel() == 1 else (heads,)
    check_tensor(name, scale, MODEL_DTYPES, shape, device)
    return scale.float()
