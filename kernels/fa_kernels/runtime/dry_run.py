"""A mode in which paged attention only says what it was asked to do, and no slot is written."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fa_kernels.attention.spec import AttentionCall, PagedInputs


class Attention(NamedTuple):
    backend: str
    call: AttentionCall
    inputs: PagedInputs


class Rehearsal:
    """The first call of each distinct kind. A write is None: it has only one kernel to build."""

    def __init__(self) -> None:
        self.calls: dict[Hashable, Attention | None] = {}

    def note(
        self, tensors: Sequence[Tensor | None], *kind: Hashable, call: Attention | None = None
    ) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("warmup() skips attention, so its step must not capture a graph")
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
