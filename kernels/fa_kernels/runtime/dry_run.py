"""A mode for `warmup`, in which the paged ops note their calls and leave the caches alone."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

# While a dry run lasts: what was noted of the first call of each distinct kind.
current = contextvars.ContextVar[dict[Hashable, Any] | None]("dry_run", default=None)


@contextlib.contextmanager
def dry_run() -> Iterator[dict[Hashable, Any]]:
    calls: dict[Hashable, Any] = {}
    token = current.set(calls)
    try:
        yield calls
    finally:
        current.reset(token)


def note(tensors: Sequence[Tensor | None], kind: Hashable, call: Any = None) -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("warmup() skips attention, so its step must not capture a graph")
    if (calls := current.get()) is not None:
        calls.setdefault((*map(_layout, tensors), kind), call)


def _layout(tensor: Tensor | None) -> Hashable:
    """What a kernel may be specialised on. Tensors of indices are read with any strides."""
    if tensor is None or not tensor.is_floating_point():
        return tensor if tensor is None else tensor.dtype
    return tensor.device, tensor.dtype, tensor.shape[1:], tensor.stride(), tensor.data_ptr() % 16
