"""A mode in which the paged ops launch nothing, and only say what they were asked to do."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fa_kernels.call import AttentionCall, PagedInputs


class Attention(NamedTuple):
    backend: str
    call: AttentionCall
    inputs: PagedInputs


class Append(NamedTuple):
    run: Callable[[Tensor], object]  # repeats the call with other slots
    slots: Tensor


class Rehearsal:
    """The first call of each distinct kind."""

    def __init__(self) -> None:
        self.calls: dict[Hashable, Attention | Append] = {}

    def note(
        self, call: Attention | Append, tensors: Sequence[Tensor | None], *kind: Hashable
    ) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("warmup() launches nothing, so its step must not capture a graph")
        self.calls.setdefault((*map(_layout, tensors), *kind), call)


def _layout(tensor: Tensor | None) -> Hashable:
    """Small tensors of indices are read with any strides."""
    if tensor is None or not tensor.is_floating_point():
        return tensor if tensor is None else tensor.dtype
    return tensor.device, tensor.dtype, tensor.shape[1:], tensor.stride(), tensor.data_ptr() % 16


current: contextvars.ContextVar[Rehearsal | None] = contextvars.ContextVar("current", default=None)


@contextlib.contextmanager
def rehearsing() -> Iterator[Rehearsal]:
    rehearsal = Rehearsal()
    token = current.set(rehearsal)
    try:
        yield rehearsal
    finally:
        current.reset(token)
