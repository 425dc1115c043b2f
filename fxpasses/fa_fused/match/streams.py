"""Takes Q or K apart into streams of tokens, each with its own norm and its own part of RoPE.

The steps may come in any order in which each stream is normed before it is rotated.
"""

from __future__ import annotations

import dataclasses
import sys

import sympy
from torch import fx

from fa_fused.graph import fusability
from fa_fused.graph.axes import Axes, arranged, behind_axis_views
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import (
    NoMatch,
    arguments,
    aten,
    dtype,
    expression,
    in_users_words,
    keeps_order,
    shape,
    source,
    value,
)
from fa_fused.graph.vocabulary import known_op
from fa_fused.match.producers import match_norm
from fa_fused.match.rope import Rope, match_rope
from fa_kernels.kv_cache.spec import Rotation


@dataclasses.dataclass(frozen=True)
class Stream:
    """All but the weight are ``[batch, heads, tokens, channels]``."""

    x: fx.Node
    weight: fx.Node | None = None
    cos: fx.Node | None = None
    sin: fx.Node | None = None
    rotation: Rotation = Rotation(0)  # noqa: RUF009
    spans_heads: bool = False


class StreamMatcher:
    """It notes the tensors that the streams start from, and their tables and weights."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self.inputs: list[fx.Node] = []
        self.constants: list[fx.Node | None] = []

    def streams(self, tensor: fx.Node, axes: Axes, may_rotate: bool = True) -> list[Stream]:
        node, axes = behind_axis_views(tensor, axes)
        if fusability.is_in_memory(node):
            return [Stream(self._input(node, node, axes))]
        if may_rotate and (rope := match_rope(node)):
            return self._rotated(rope, node, axes)
        given = arguments(node)
        if known_op(node) == "cat" and given["dim"] % len(shape(node)) == axes[2]:
            parts = [x for x in given["tensors"] if len(shape(x)) == len(shape(node))]
            return [each for x in parts for each in self.streams(x, axes, may_rotate)]
        if axes[2] is not None and (found := slice_of(node, axes[2])):
            whole = self.streams(found[0], axes, may_rotate=False)
            if len(whole) == 1:
                x = self._tokens(whole[0].x, found[1], shape(node)[axes[2]])
                return [dataclasses.replace(whole[0], x=x)]
        return [self._normed(node, axes)]

    def _input(self, x: fx.Node, like: fx.Node, axes: Axes) -> fx.Node:
        self.inputs.append(x)
        return arranged(
            self._builder, self._builder.reshape(x, shape(like)), axes, len(shape(like))
        )

    def _normed(self, node: fx.Node, axes: Axes) -> Stream:
        normed, rank = node, len(shape(node))
        while keeps_order(normed):
            normed = source(normed)
        norm = match_norm(normed)
        if not norm:
            raise NoMatch(f"Q or K comes from {in_users_words(node)}")
        width, dim = shape(normed)[-1], shape(node)[-1]
        spans_heads = width != dim
        if spans_heads and not (axes[1] == rank - 2 and width == shape(node)[-2] * dim):
            raise NoMatch("a norm is over neither one head nor all")
        if not fusability.is_in_memory(norm.x):
            raise NoMatch(f"Inductor fuses a norm with {in_users_words(norm.x)}")
        if norm.weight is not None and not value(norm.weight).is_contiguous():
            raise NoMatch("a norm's weight is strided")
        self.constants.append(norm.weight)
        rotation = Rotation(0, eps=norm.producer.eps, weight_offset=norm.producer.weight_offset)
        x = self._input(norm.x, node, axes)
        return Stream(x, norm.weight, rotation=rotation, spans_heads=spans_heads)

    def _rotated(self, rope: Rope, node: fx.Node, axes: Axes) -> list[Stream]:
        self.constants += [rope.cos, rope.sin]
        tables = real_tables(self._builder, rope, axes, len(shape(node)))
        streams, start = [], sympy.Integer(0)
        for each in self.streams(rope.x, axes, may_rotate=False):
            count, norm = shape(each.x)[2], each.rotation
            cos, sin = (x if shape(x)[2] == 1 else self._tokens(x, start, count) for x in tables)
            both = dataclasses.replace(
                rope.rotation, eps=norm.eps, weight_offset=norm.weight_offset
            )
            streams.append(dataclasses.replace(each, cos=cos, sin=sin, rotation=both))
            start += count
        return streams

    def _tokens(self, x: fx.Node, start: sympy.Expr, count: sympy.Expr) -> fx.Node:
        if shape(x)[2] == count:
            return x
        edges = self._builder.sizes([start, start + count])
        return self._builder.call(aten.slice.Tensor, x, 2, *edges)


def real_tables(builder: Builder, rope: Rope, axes: Axes, rank: int) -> list[fx.Node]:
    """Cosines and sines, as ``[batch, 1, tokens, entries]``. The rotated tensor has that rank."""
    tables = [rope.cos, rope.sin]
    if dtype(rope.cos).is_complex:
        if value(rope.cos).is_conj():
            raise NoMatch("RoPE's table is conjugated")
        pairs = builder.call(aten.view_as_real.default, rope.cos)
        tables = [builder.call(aten.select.int, pairs, -1, part) for part in (0, 1)]
    tables = [arranged(builder, table, axes, rank) for table in tables]
    if not all(dtype(table).is_floating_point and shape(table)[1] == 1 for table in tables):
        raise NoMatch("RoPE's tables differ from head to head, or are not floats")
    return tables


def slice_of(node: fx.Node, dim: int) -> tuple[fx.Node, sympy.Expr] | None:
    """The tensor of which ``node`` is a run along ``dim``, and where that starts."""
    given = arguments(node) if known_op(node) == "slice" else None
    if not given or given["dim"] % len(shape(node)) != dim or given["step"] != 1:
        return None
    whole = source(node)
    # From the sizes, as an edge that is given may be negative or lie past the end.
    if given["start"] is None or expression(given["start"]) == 0:
        return whole, sympy.Integer(0)
    size, end = shape(whole)[dim], given["end"]
    if end is None or expression(end) in (size, sys.maxsize):
        return whole, sympy.expand(size - shape(node)[dim])
    return None
