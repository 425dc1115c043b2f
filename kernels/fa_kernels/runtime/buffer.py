"""What a plan knows of a tensor: its layout, and which of the plan's slots will hold it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

Operand = Any  # a Buffer while a call is planned, and a Tensor when a step runs


@dataclasses.dataclass(slots=True, eq=False)
class Buffer:
    """Its methods are named as a tensor's, so that helpers and Triton's compiler take either."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int = 0  # in bytes, from a multiple of 16

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def data_ptr(self) -> int:
        return self.misalignment

    def numel(self) -> int:
        return math.prod(self.shape)

    def has_strides(self, strides: Sequence[int]) -> bool:
        triples = zip(self.shape, self.strides, strides, strict=True)
        return all([size == 1 or ours == theirs for size, ours, theirs in triples])

    def is_contiguous(self) -> bool:
        return self.has_strides(dense_strides(self.shape))

    def as_strided(self, shape: Sequence[int], strides: Sequence[int]) -> Buffer:
        return Buffer(self.slot, tuple(shape), tuple(strides), self.dtype, self.misalignment)

    def view(self, *shape: int) -> Buffer:
        """Only for a contiguous buffer."""
        return self.as_strided(shape, dense_strides(shape))

    def transpose(self, a: int, b: int) -> Buffer:
        shape, strides = list(self.shape), list(self.strides)
        shape[a], shape[b], strides[a], strides[b] = shape[b], shape[a], strides[b], strides[a]
        return self.as_strided(shape, strides)


def dense_strides(shape: Sequence[int], order: Sequence[int] = ()) -> tuple[int, ...]:
    """``order`` lists the dimensions from the outermost in memory to the innermost."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim], step = step, step * (shape[dim] or 1)
    return tuple(strides)


def with_tensors(argument: Any, slots: list[Any]) -> Any:
    """``argument``, with a tensor in place of each buffer, also inside named tuples."""
    if isinstance(argument, Buffer):
        x = slots[argument.slot]
        x = x if x.dtype == argument.dtype else x.view(argument.dtype)
        is_view = x.shape != argument.shape or x.stride() != argument.strides
        return x.as_strided(argument.shape, argument.strides) if is_view else x
    if hasattr(argument, "_make"):
        return argument._make([with_tensors(field, slots) for field in argument])
    return argument
