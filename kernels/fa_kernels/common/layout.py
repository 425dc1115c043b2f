"""Sizes and strides, as the kernels take them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from fa_kernels.runtime.buffer import Buffer, Operand
from fa_kernels.runtime.plan import Plan

# Takes a shape and ``dtype=``: a plan's `empty`, or a fake tensor's `new_empty` while tracing.
Empty = Callable[..., Operand]


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def power_of_two(size: int) -> int:
    """The least power of two that is at least ``size``."""
    return 1 << max(size - 1, 0).bit_length()


def padded_dim(dim: int) -> int:
    """A head size as the kernels hold it: an 8-bit MMA is at least 32 deep."""
    return max(32, power_of_two(dim))


def empty_heads(
    empty: Empty, shape: Sequence[int], dtype: torch.dtype, heads_first: bool
) -> Operand:
    """``[batch, heads, tokens, dim]``. Unless ``heads_first``, a token's heads lie side by side."""
    batch, heads, tokens, dim = shape
    if heads_first:
        return empty(shape, dtype=dtype)
    return empty((batch, tokens, heads, dim), dtype=dtype).transpose(1, 2)


def broadcast_strides(x: Buffer | None, rank: int) -> tuple[int, ...]:
    """Strides with 0 for each dimension of size 1, and all zeros for an absent tensor."""
    if x is None:
        return (0,) * rank
    return tuple([0 if size == 1 else step for size, step in zip(x.shape, x.strides, strict=True)])


def head_stride(scale: Buffer | None) -> int:
    """The stride of a scale that has one element for each head, or just one."""
    return 0 if scale is None or scale.numel() == 1 else scale.strides[0]


def vectorizable(plan: Plan, x: Buffer) -> Buffer:
    """``x`` itself if its rows are dense and 16-byte aligned, or else a copy whose rows are."""
    unit = 16 // x.dtype.itemsize
    is_aligned = not x.misalignment and not any(
        [n % unit for n in broadcast_strides(x, len(x.shape))[:-1]]
    )
    # The limit on the stride of rows keeps offsets within one tile inside 32 bits.
    return x if is_aligned and x.strides[-1] == 1 and x.strides[-2] < 1 << 22 else plan.copy(x)


def as_float32(plan: Plan, x: Buffer | None) -> Buffer | None:
    return x if x is None or x.dtype == torch.float32 else plan.copy(x, torch.float32)
