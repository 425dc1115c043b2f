"""The op that makes Q or K of one or two streams of tokens, such as a text's and an image's."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fa_kernels.common.layout import empty_heads
from fa_kernels.kv_cache.dispatch import plan_writes
from fa_kernels.kv_cache.op import ROTATION_OPTIONS
from fa_kernels.kv_cache.spec import Rotation, Tables, Write
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.execute import execute
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.registration import define

MOST_STREAMS = 2


def _plan_stream(
    plan: Plan,
    x: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    cos: Buffer | None,
    sin: Buffer | None,
    out: Buffer,
    *,
    pairs: int,
    emulate: str | None = None,
    **rotation: Any,
) -> None:
    tables = Tables(Rotation(pairs if cos else 0, **rotation), cos, sin)
    write = Write(x, out, "same", weight=weight, bias=bias)
    plan_writes(plan, None, write, None, None, tables, emulate)


def _streams(tensors: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    return [stream for stream in (tensors[:5], tensors[5:]) if stream[0] is not None]


def _empty(*tensors: Any, heads_first: bool = False, **_: Any) -> Tensor:
    batch, heads, _tokens, dim = tensors[0].shape
    shape = batch, heads, sum(stream[0].shape[2] for stream in _streams(tensors)), dim
    return empty_heads(tensors[0].new_empty, shape, tensors[0].dtype, heads_first)  # type: ignore[no-any-return]


def _join(*tensors: Any, heads_first: bool = False, **options: Any) -> Tensor:
    out, start = _empty(*tensors, heads_first=heads_first), 0
    for stream in _streams(tensors):
        place = out.narrow(2, start, stream[0].shape[2])
        execute(_plan_stream, *stream, place, **options)
        start += place.shape[2]
    return out


# Each stream is normed, rotated if it has tables, and written after the one before it.
JOIN_STREAMS = define(
    "join_streams(Tensor x, Tensor? weight, Tensor? bias, Tensor? cos, Tensor? sin,"
    " Tensor? next_x, Tensor? next_weight, Tensor? next_bias, Tensor? next_cos, Tensor? next_sin,"
    f" *, {ROTATION_OPTIONS}) -> Tensor",
    _join,
    _empty,
    only_in_graphs=True,
)
