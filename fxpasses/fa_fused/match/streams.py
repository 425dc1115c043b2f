"""Takes Q or K apart into streams of tokens, each with its own norm and its own part of RoPE.

The steps may come in any order in which each stream is normed before it is rotated.
"""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

import sympy
from torch import fx

from fa_fused.graph import fusability
from fa_fused.graph.axes import Axes, arranged, behind_axis_views
from fa_fused.graph.builder import Builder
from fa_fused.graph.layout import ZERO
from fa_fused.graph.nodes import (
    NoMatch,
    arguments,
    aten,
    dtype,
    expression,
    in_users_words,
    is_float_cast,
    is_tensor,
    keeps_order,
    shape,
    source,
    value,
)
from fa_fused.graph.vocabulary import known_op
from fa_fused.match.producers import match_modulated_norm, match_norm
from fa_fused.match.rope import Rope, match_rope
from fa_fused.match.rope_tables import Table, Tables, real_tables
from fa_kernels.kv_cache.spec import Rotation


@dataclasses.dataclass(frozen=True)
class Stream:
    """All but the norm's weight and bias are ``[batch, heads, tokens, channels]``."""

    x: fx.Node
    weight: fx.Node | None = None
    bias: fx.Node | None = None
    cos: fx.Node | None = None
    sin: fx.Node | None = None
    rotation: Rotation = Rotation(0)  # noqa: RUF009

    @property
    def has_tables_by_head(self) -> bool:
        return any(table and shape(table)[1] != 1 for table in (self.cos, self.sin))


class StreamMatcher:
    """It notes the tensors that the streams start from, and their tables and weights."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self.inputs: list[fx.Node] = []
        self.constants: list[fx.Node | None] = []

    def streams(self, tensor: fx.Node, axes: Axes, may_rotate: bool = True) -> list[Stream]:
        node, axes = behind_axis_views(tensor, axes)
        if fusability.is_in_memory(node):
            return [self._unrotated(node, node, axes)]
        if may_rotate and (rope := match_rope(node)):
            return self._rotated(self.streams(rope.x, axes, False), rope, node, axes)
        if same := _same_values(node):
            return self.streams(same, axes, may_rotate)
        if may_rotate and (rope := _rope_over_token(node, axes)):
            return self._rotated_over_token(rope, node, axes)
        if may_rotate and (wide := _rotated_before_rounding(node)):
            return self.streams(wide, axes)
        given, tokens = arguments(node), axes[2]
        if known_op(node) == "cat" and given["dim"] % len(shape(node)) == tokens:
            parts = [x for x in given["tensors"] if len(shape(x)) == len(shape(node))]
            return [each for x in parts for each in self.streams(x, axes, may_rotate)]
        if tokens is not None and may_rotate and (streams := self._assigned(node, axes, tokens)):
            return streams
        found = None if tokens is None else slice_of(node, tokens)
        if found and (run := self._run(*found, shape(node)[tokens], axes)):  # type: ignore[index]
            return [run]
        return [self._unrotated(node, node, axes)]

    def _run(self, x: fx.Node, start: sympy.Expr, count: sympy.Expr, axes: Axes) -> Stream | None:
        """Some tokens of ``x``, if that is one stream and not yet rotated."""
        whole = self.streams(x, axes, may_rotate=False)
        if len(whole) != 1:
            return None
        return dataclasses.replace(whole[0], x=self._tokens(whole[0].x, start, count))

    def _assigned(self, node: fx.Node, axes: Axes, dim: int) -> list[Stream] | None:
        """``whole[start:] = piece`` or ``whole[:end] = piece``, along the tokens."""
        if known_op(node) != "slice_scatter":
            return None
        given = arguments(node)
        count = shape(given["src"])[dim]
        start = _start_of_run(given, shape(node), dim, count)
        if start is None or dtype(given["src"]) != dtype(node):
            return None
        others = sympy.expand(shape(node)[dim] - count)
        if not (kept := self._run(source(node), count if start == 0 else ZERO, others, axes)):
            return None
        written = self.streams(given["src"], axes)
        return [*written, kept] if start == 0 else [kept, *written]

    def _input(self, x: fx.Node, like: fx.Node, axes: Axes) -> fx.Node:
        self.inputs.append(x)
        return arranged(
            self._builder, self._builder.reshape(x, shape(like)), axes, len(shape(like))
        )

    def _unrotated(self, node: fx.Node, like: fx.Node, axes: Axes) -> Stream:
        """A projection or its norm. ``axes`` are those of ``like``, which it reshapes to."""
        if fusability.is_in_memory(node):
            return Stream(self._input(node, like, axes))
        normed = before_copies(_reshapes(node)[-1])
        norm = match_norm(normed) or match_modulated_norm(normed)
        if not norm:
            raise NoMatch(f"Q or K comes from {in_users_words(normed)}")
        width, dim = shape(normed)[-1], shape(like)[-1]
        if width != dim and width != _token_width(like, axes):
            raise NoMatch("a norm is over neither one head nor all")
        if not fusability.is_in_memory(norm.x):
            if match_rope(behind_axis_views(norm.x, ())[0]):
                raise NoMatch("a norm follows RoPE, and our kernel norms first")
            raise NoMatch(f"Inductor fuses a norm with {in_users_words(norm.x)}")
        self.constants += [norm.weight, norm.shift]
        weight, bias = (x and self._by_channel(x, width) for x in (norm.weight, norm.shift))
        rotation = Rotation(
            0,
            eps=norm.producer.eps,
            weight_offset=norm.producer.weight_offset,
            layer_norm=norm.producer.kind == "layer_norm",
            spans_heads=width != dim,
        )
        return Stream(self._input(norm.x, like, axes), weight, bias, rotation=rotation)

    def _by_channel(self, operand: fx.Node, width: sympy.Expr) -> fx.Node:
        if any(size != 1 for size in shape(operand)[:-1]):
            raise NoMatch("a norm's weight or bias differs from row to row")
        if not value(operand).is_contiguous():
            raise NoMatch("a norm's weight or bias is strided")
        return self._builder.reshape(operand, [width])

    def _rotated_over_token(self, rope: Rope, node: fx.Node, axes: Axes) -> list[Stream]:
        """Where no pair crosses heads, each head is rotated by its own part of the tables."""
        (heads, dim), rotation = shape(node)[-2:], rope.rotation
        if not rotation.interleaved or dim % 2:
            raise NoMatch("RoPE pairs channels of different heads")
        if 2 * rotation.pairs != heads * dim:
            raise NoMatch("RoPE rotates only a part of a token")
        by_head = heads, dim / 2 if rotation.compact else dim
        self.constants += rope.tables.nodes
        cos, sin = (
            Table(self._builder.reshape(table, [*shape(table)[:-1], *by_head]))
            for table in real_tables(self._builder, rope.tables)
        )
        rotation = dataclasses.replace(rotation, pairs=int(dim) // 2)
        rope = Rope(rotation, rope.x, Tables("real", cos, sin))
        return self._rotated([self._unrotated(rope.x, node, axes)], rope, node, axes)

    def _rotated(self, normed: list[Stream], rope: Rope, node: fx.Node, axes: Axes) -> list[Stream]:
        self.constants += rope.tables.nodes
        tables = real_tables(self._builder, rope.tables)
        tables = [arranged(self._builder, table, axes, len(shape(node))) for table in tables]
        streams, start, turn = [], ZERO, rope.rotation
        for each in normed:
            count = shape(each.x)[2]
            cos, sin = (x if shape(x)[2] == 1 else self._tokens(x, start, count) for x in tables)
            both = dataclasses.replace(
                each.rotation, pairs=turn.pairs, interleaved=turn.interleaved, compact=turn.compact
            )
            streams.append(dataclasses.replace(each, cos=cos, sin=sin, rotation=both))
            start += count
        return streams

    def _tokens(self, x: fx.Node, start: sympy.Expr, count: sympy.Expr) -> fx.Node:
        if shape(x)[2] == count:
            return x
        edges = self._builder.sizes([start, start + count])
        return self._builder.call(aten.slice.Tensor, x, 2, *edges)


def before_copies(normed: fx.Node) -> fx.Node:
    """torch's norm of a transposed tensor makes its result contiguous, and then rounds it."""
    is_copied = is_float_cast(normed) and source(normed).target is aten.clone.default
    return source(source(normed)) if is_copied else normed


def _reshapes(node: fx.Node) -> list[fx.Node]:
    """``node``, and back from it the tensors that hold its elements in the same order."""
    chain = [node]
    while keeps_order(chain[-1]):
        chain.append(source(chain[-1]))
    return chain


def _same_values(node: fx.Node) -> fx.Node | None:
    """An assignment leaves a copy behind, and to a view also reshapes there and back."""
    earlier: list[Any] = [node.args[1]] if known_op(node) == "copy" else _reshapes(node)[1:]
    alike = (x for x in earlier if is_tensor(x) and shape(x) == shape(node))
    return next((x for x in alike if dtype(x) == dtype(node)), None)


def _rotated_before_rounding(node: fx.Node) -> fx.Node | None:
    """A view of a rotation, which is ``node`` once it is rounded, perhaps in another shape."""
    cast = _reshapes(node)[-1]
    if not is_float_cast(cast) or dtype(source(cast)).itemsize <= dtype(cast).itemsize:
        return None
    wide = next((x for x in _reshapes(source(cast)) if shape(x) == shape(node)), None)
    return wide if wide and match_rope(behind_axis_views(wide, ())[0]) else None


def _token_width(node: fx.Node, axes: Axes) -> sympy.Expr | None:
    """The channels of all heads, if those are the last two dimensions."""
    return sympy.prod(shape(node)[-2:]) if axes[1] == len(shape(node)) - 2 else None


def _rope_over_token(node: fx.Node, axes: Axes) -> Rope | None:
    """A rotation of the tensor that ``node`` splits into heads."""
    sizes = *shape(node)[:-2], _token_width(node, axes)
    whole = [x for x in _reshapes(node) if shape(x) == sizes]
    return match_rope(whole[-1]) if whole else None


def slice_of(node: fx.Node, dim: int) -> tuple[fx.Node, sympy.Expr] | None:
    """The tensor of which ``node`` is a run along ``dim``, and where that starts."""
    if known_op(node) != "slice":
        return None
    start = _start_of_run(arguments(node), shape(source(node)), dim, shape(node)[dim])
    return None if start is None else (source(node), start)


def _start_of_run(
    given: dict[str, Any], sizes: tuple[sympy.Expr, ...], dim: int, count: sympy.Expr
) -> sympy.Expr | None:
    """From a slice's arguments, if it takes the first or the last ``count`` along ``dim``."""
    if given["dim"] % len(sizes) != dim or given["step"] != 1:
        return None
    # From the sizes, as an edge that is given may be negative or lie past the end.
    if given["start"] is None or expression(given["start"]) == 0:
        return ZERO
    if given["end"] is None or expression(given["end"]) in (sizes[dim], sys.maxsize):
        return sympy.expand(sizes[dim] - count)
    return None
