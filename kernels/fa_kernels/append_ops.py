"""The custom ops that write to a paged cache. `fa_fused.paged` checks their arguments.

A graph is traced with one op for each cache. If an op writes two views of one buffer, Inductor
copies the second, and torch 2.11 copies it from the wrong offset. So the passes join the two
writes later, when they can see whether the caches share a buffer.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fa_kernels import rehearsal
from fa_kernels.backends.triton import can_run_triton
from fa_kernels.library import define
from fa_kernels.reference import paged as reference
from fa_kernels.replay import replayed
from fa_kernels.scheme import FP8_DTYPES
from fa_kernels.target import target_of


def _append(slots: Tensor, *writes: Any) -> None:
    """``writes`` is one or two of (values, cache, scale), one after the other."""
    x, cache = writes[:2]
    if rehearsed := rehearsal.current.get():
        repeat = rehearsal.Append(lambda nowhere: _append(nowhere, *writes), slots)
        rehearsed.note(repeat, (slots, *writes))
        return
    if x.numel() == 0:
        return
    target = target_of(x.device)
    if target and can_run_triton(target) and (target.has_fp8 or cache.dtype not in FP8_DTYPES):
        replayed(_append_by_triton, (slots, *writes))
        return
    for x, cache, scale in zip(writes[::3], writes[1::3], writes[2::3], strict=True):
        reference.append(x, cache, slots, scale)


def _append_by_triton(tensors: Sequence[Any]) -> Sequence[Tensor]:
    from fa_kernels.triton.append import append

    append(*tensors)
    return ()


def _append_to_cache(x: Tensor, cache: Tensor, slots: Tensor, scale: Tensor | None) -> None:
    _append(slots, x, cache, scale)


def _append_to_caches(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, k_scale: Any, v_scale: Any
) -> None:
    _append(slots, k, k_cache, k_scale, v, v_cache, v_scale)


def _append_to_buffer(
    k: Tensor, v: Tensor, buffer: Tensor, slots: Tensor, k_scale: Any, v_scale: Any, *views: Any
) -> None:
    """A view is a cache's 4 sizes, its 4 strides, and its offset from the start of ``buffer``."""
    start = buffer.storage_offset()
    k_cache, v_cache = (buffer.as_strided(view[:4], view[4:8], start + view[8]) for view in views)
    _append(slots, k, k_cache, k_scale, v, v_cache, v_scale)


def _no_result(*_: Any) -> None:
    return None


APPEND_TO_CACHE = define(
    "append_to_cache(Tensor x, Tensor(a!) cache, Tensor slots, Tensor? scale) -> ()",
    _append_to_cache,
    _no_result,
)
APPEND_TO_CACHES = define(
    "append_to_caches(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots,"
    " Tensor? k_scale, Tensor? v_scale) -> ()",
    _append_to_caches,
    _no_result,
)
APPEND_TO_BUFFER = define(
    "append_to_buffer(Tensor k, Tensor v, Tensor(a!) buffer, Tensor slots, Tensor? k_scale,"
    " Tensor? v_scale, SymInt[] k_view, SymInt[] v_view) -> ()",
    _append_to_buffer,
    _no_result,
)
