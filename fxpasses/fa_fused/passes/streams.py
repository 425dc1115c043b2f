"""Fuses the norms, RoPE and concat that make Q and K of streams, as diffusion models have them."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import fx

from fa_fused.graph import fusability
from fa_fused.graph.builder import Builder, is_heads_first
from fa_fused.graph.nodes import NoMatch, dtype, known_size, shape
from fa_fused.match.rope_tables import is_same_table
from fa_fused.match.streams import Stream, StreamMatcher
from fa_kernels.kv_cache.op import ROPE
from fa_kernels.kv_cache.spec import Rotation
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
    for tensor, streams in found.items():
        _check(tensor, streams, matchers[tensor])
    if not any(map(_gains, found.values())):
        raise NoMatch("Q and K are not both rotated, and alike, so Inductor is as fast")
    if len(found) == 2 and _share_tables_by_head(found[q], found[k]):
        results = _in_one_launch(builder, found[q][0], found[k][0], _options(q, found[q]) | route)
    else:
        results = [_joined(builder, found[x], _options(x, found[x]) | route) for x in found]
    builder.replace(
        {
            old: new if len(old.users) == 1 else builder.with_strides_of(new, old)
            for old, new in zip(found, results, strict=True)
        }
    )
    steps = {step for streams in found.values() for each in streams for step in _steps(each)}
    steps |= {"concat" for streams in found.values() if len(streams) > 1}
    return " + ".join(step for step in ("norm", "rope", "concat") if step in steps)


def _steps(stream: Stream) -> list[str]:
    return ["norm"] * (stream.rotation.eps is not None) + ["rope"] * (stream.cos is not None)


def _gains(streams: list[Stream]) -> bool:
    """Whether there is a concat, a norm over all heads, or a rotation that `rope` cannot take."""
    first, rotation = streams[0], streams[0].rotation
    is_special = rotation.layer_norm or first.bias is not None or first.has_tables_by_head
    return len(streams) > 1 or rotation.spans_heads or (first.cos is not None and is_special)


def _rotation(streams: list[Stream]) -> Rotation:
    return max(streams, key=lambda each: each.rotation.pairs).rotation


def _options(tensor: fx.Node, streams: list[Stream]) -> dict[str, Any]:
    return vars(_rotation(streams)) | {"heads_first": is_heads_first(tensor)}


def _check(tensor: fx.Node, streams: list[Stream], matcher: StreamMatcher) -> None:
    if len(streams) > MOST_STREAMS:
        raise NoMatch(f"Q or K has more than {MOST_STREAMS} streams")
    rotation = _rotation(streams)
    unrotated = dataclasses.replace(rotation, pairs=0, interleaved=False, compact=False)
    if any(each.rotation not in (rotation, unrotated) for each in streams):
        raise NoMatch("the streams are not normed and rotated alike")
    if any(dtype(each.x) != dtype(tensor) for each in streams):
        raise NoMatch("the projections have another dtype than Q and K")
    width = known_size(shape(tensor)[1] * shape(tensor)[3])
    if rotation.spans_heads and (width is None or width > _WIDEST_NORM):
        raise NoMatch(f"a norm spans more than {_WIDEST_NORM} channels, or a dynamic number")
    inside = fusability.between(matcher.inputs, tensor, matcher.constants)
    if not fusability.is_closed(inside, tensor):
        raise NoMatch("a step on the way to Q or K has another use")


def _share_tables_by_head(queries: list[Stream], keys: list[Stream]) -> bool:
    """Such tables are larger than Q and K. In one launch, both read them from the L2 cache."""
    q, k = queries[0], keys[0]
    if len(queries) > 1 or q.bias or k.bias or not q.has_tables_by_head:
        return False
    pairs = (q.cos, k.cos), (q.sin, k.sin)
    is_shared = all(a and b and is_same_table(a, b) for a, b in pairs)
    return is_shared and (shape(q.x), q.rotation) == (shape(k.x), k.rotation)


def _in_one_launch(
    builder: Builder, q: Stream, k: Stream, options: dict[str, Any]
) -> list[fx.Node]:
    node = builder.call_anew(ROPE, q.x, k.x, q.cos, q.sin, q.weight, k.weight, **options)
    return [builder.item(node, index) for index in (0, 1)]


def _joined(builder: Builder, streams: list[Stream], options: dict[str, Any]) -> fx.Node:
    tensors = [x for each in streams for x in (each.x, each.weight, each.bias, each.cos, each.sin)]
    tensors += [None] * (5 * MOST_STREAMS - len(tensors))
    return builder.call_anew(JOIN_STREAMS, *tensors, **options)
