"""Fuses the norms, RoPE and concat that make Q and K of streams, as diffusion models have them."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import fx

from fa_fused.graph import fusability
from fa_fused.graph.builder import Builder, is_heads_first
from fa_fused.graph.nodes import NoMatch, dtype, shape
from fa_fused.match.streams import Stream, StreamMatcher
from fa_kernels.kv_cache.streams_op import JOIN_STREAMS, MOST_STREAMS

_WIDEST_NORM = 16384  # channels of all heads, which one block holds


def fuse_streams(builder: Builder, q: fx.Node, k: fx.Node, route: dict[str, Any]) -> str | None:
    """Returns the steps that it fused, or None if Q and K are only projections."""
    matchers = {x: StreamMatcher(builder) for x in (q, k)}
    found = {x: matcher.streams(x, (0, 1, 2, 3)) for x, matcher in matchers.items()}
    are_alike = len(found[q]) == len(found[k])
    found = {x: streams for x, streams in found.items() if any(map(_steps, streams))}
    if not found:
        return None
    if not are_alike:  # as when K is appended to a cache
        raise NoMatch("Q and K are not joined from the same streams")
    if not any(len(streams) > 1 or streams[0].spans_heads for streams in found.values()):
        raise NoMatch("Q and K are not both rotated, and alike, so Inductor is as fast")
    results = {x: _joined(builder, x, found[x], matchers[x], route) for x in found}
    builder.replace(results)
    steps = {step for streams in found.values() for each in streams for step in _steps(each)}
    steps |= {"concat" for streams in found.values() if len(streams) > 1}
    return " + ".join(step for step in ("norm", "rope", "concat") if step in steps)


def _steps(stream: Stream) -> list[str]:
    return ["norm"] * (stream.rotation.eps is not None) + ["rope"] * (stream.cos is not None)


def _joined(
    builder: Builder,
    tensor: fx.Node,
    streams: list[Stream],
    matcher: StreamMatcher,
    route: dict[str, Any],
) -> fx.Node:
    if len(streams) > MOST_STREAMS:
        raise NoMatch(f"Q or K has more than {MOST_STREAMS} streams")
    rotation, spans_heads = (
        max(streams, key=lambda x: x.rotation.pairs).rotation,
        streams[0].spans_heads,
    )
    unrotated = dataclasses.replace(rotation, pairs=0, interleaved=False, compact=False)
    if any(
        x.rotation not in (rotation, unrotated) or x.spans_heads != spans_heads for x in streams
    ):
        raise NoMatch("the streams are not normed and rotated alike")
    if any(dtype(each.x) != dtype(tensor) for each in streams):
        raise NoMatch("the projections have another dtype than Q and K")
    if spans_heads and shape(tensor)[1] * shape(tensor)[3] > _WIDEST_NORM:
        raise NoMatch(f"a norm spans more than {_WIDEST_NORM} channels")
    inside = fusability.between(matcher.inputs, tensor, matcher.constants)
    if not fusability.is_closed(inside, tensor):
        raise NoMatch("a step on the way to Q or K has another use")
    tensors = [x for each in streams for x in (each.x, each.weight, each.cos, each.sin)]
    tensors += [None] * (4 * MOST_STREAMS - len(tensors))
    options = vars(rotation) | {"spans_heads": spans_heads, "heads_first": is_heads_first(tensor)}
    joined = builder.call_anew(JOIN_STREAMS, *tensors, **options, **route)
    return joined if len(tensor.users) == 1 else builder.with_strides_of(joined, tensor)
