"""Matches a rotary embedding, backwards from its result.

Each channel of the result is traced to a sum of terms, through slices, concatenations and
reshapes of the last dimension. So one rule covers every spelling.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from typing import NamedTuple

import torch
from torch import fx

from fa_fused.graph.nodes import (
    NoMatch,
    arguments,
    dtype,
    is_float_cast,
    is_tensor,
    keeps_order,
    shape,
    source,
)
from fa_fused.graph.vocabulary import known_op
from fa_fused.match.linear import behind_reshapes
from fa_fused.match.producers import before_widening
from fa_fused.match.rope_tables import is_same_table
from fa_kernels.kv_cache.spec import Rotation


class Rope(NamedTuple):
    rotation: Rotation
    x: fx.Node
    cos: fx.Node  # if complex, both are the same table
    sin: fx.Node


class _Term(NamedTuple):
    """``sign * x[channel]``, times ``table[entry]`` if there is a table."""

    x: fx.Node
    channel: int
    sign: int = 1
    table: fx.Node | None = None
    entry: int = 0


def match_rope(result: fx.Node) -> Rope | None:
    """Its ``x`` may be wider than ``result``: Inductor drops a rounding that is widened again."""
    return _complex_product(result) or _real_terms(result, False) or _real_terms(result, True)


def _complex_product(result: fx.Node) -> Rope | None:
    """Neighbouring channels as complex numbers, times a table."""
    *leading, dim = shape(result)
    pairs = behind_reshapes(source(result) if is_float_cast(result) else result)
    if known_op(pairs) != "view_as_real" or known_op(product := source(pairs)) != "mul":
        return None
    if not dim.is_Integer or shape(product) != (*leading, dim / 2):
        return None
    for data, table in itertools.permutations(product.all_input_nodes, 2):
        is_table = dtype(table) == torch.complex64 and _spans_channels(table, product)
        if is_table and known_op(data) == "view_as_complex" and shape(data) == shape(product):
            chain = [source(data)]
            while keeps_order(chain[-1]) or before_widening(chain[-1]) is not chain[-1]:
                chain.append(source(chain[-1]))
            for x in reversed(chain):
                if shape(x) == shape(result):
                    return Rope(Rotation(int(dim) // 2, True, True), x, table, table)
    return None


def _spans_channels(table: fx.Node, product: fx.Node) -> bool:
    """A symbolic size is never 1, so it cannot be broadcast."""
    return any(size == shape(product)[-1] or not size.is_Integer for size in shape(table)[-1:])


def _real_terms(result: fx.Node, tables_first: bool) -> Rope | None:
    """``tables_first`` tells the factors of a product apart, where both have its shape."""
    try:
        tracer = _Tracer(result, tables_first)
        own = {term.channel == 0: term for term in tracer.terms(result, (0,), False)}
        if len(own) != 2:
            return None
        channels = [
            collections.Counter(tracer.terms(result, (c,), False)) for c in range(tracer.dim)
        ]
    except NoMatch:
        return None
    x, cos, sin = own[True].x, own[True].table, own[False].table
    if cos is None or sin is None:
        return None
    rotated = sum(len(terms) == 2 for terms in channels)
    for compact in (False, True):
        rotation = Rotation(rotated // 2, interleaved=own[False].channel == 1, compact=compact)
        if channels == _channels_of(Rope(rotation, x, cos, sin), tracer.dim):
            return Rope(rotation, x, cos, sin)
    return None


def _channels_of(rope: Rope, dim: int) -> list[collections.Counter[_Term]]:
    """Counted, because a term that is added twice is another formula."""
    rotation, x, cos, sin = rope
    channels = [{_Term(x, channel)} for channel in range(dim)]
    for pair in range(rotation.pairs):
        a, b = (2 * pair, 2 * pair + 1) if rotation.interleaved else (pair, pair + rotation.pairs)
        for own, other, sign in ((a, b, -1), (b, a, 1)):
            entry = pair if rotation.compact else own
            channels[own] = {_Term(x, own, 1, cos, entry), _Term(x, other, sign, sin, entry)}
    return [collections.Counter(terms) for terms in channels]


class _Tracer:
    """An index covers the dimensions after the result's leading ones, which no op may touch."""

    def __init__(self, result: fx.Node, tables_first: bool) -> None:
        *self._leading, dim = shape(result)
        if not dim.is_Integer:
            raise NoMatch
        self.dim, self._result, self._in_sum = int(dim), result, False
        self._last = (result, source(result)) if is_float_cast(result) else (result,)
        self._tables_first = tables_first
        self._tables: list[fx.Node] = []
        # Each channel asks the same questions of the same nodes.
        self._trailing = functools.cache(self._trailing_sizes)
        self._shape, self._name = functools.cache(shape), functools.cache(known_op)
        self._arguments, self._narrow = functools.cache(arguments), functools.cache(before_widening)
        self._keeps_order = functools.cache(keeps_order)
        self._is_cast = functools.cache(is_float_cast)
        self._spans_channels = functools.cache(_spans_channels)
        self._table = functools.cache(self._first_equal_table)

    def _first_equal_table(self, table: fx.Node) -> fx.Node:
        self._tables.append(table := before_widening(table))
        return next(earlier for earlier in self._tables if is_same_table(earlier, table))

    def _trailing_sizes(self, node: fx.Node) -> tuple[int, ...] | None:
        leading, trailing = shape(node)[: len(self._leading)], shape(node)[len(self._leading) :]
        fits = list(leading) == self._leading and all(size.is_Integer for size in trailing)
        return tuple(map(int, trailing)) if fits and trailing else None

    def terms(self, node: fx.Node, index: tuple[int, ...], in_product: bool) -> list[_Term]:
        sizes, name = self._trailing(node), self._name(node)
        if sizes is None:
            raise NoMatch
        is_whole = sizes == (self.dim,)
        is_below = in_product or not is_whole or node in self._last  # x is not yet reached
        if name in ("add", "sub", "mul") and not in_product:
            return self._arithmetic(node, index)
        if name == "neg":
            return _negated(self.terms(source(node), index, in_product))
        if name == "cat" and not self._joins_tokens(node):
            return self._concatenated(node, index, in_product)
        if name == "slice_scatter" and not in_product:
            return self._scattered(node, index)
        if name == "copy" and not in_product and dtype(node) == dtype(self._result):
            (copied,) = node.args[1:2]
            if is_tensor(copied) and self._shape(copied) == self._shape(node):  # type: ignore[arg-type]
                return self.terms(copied, index, False)  # type: ignore[arg-type]
        if name in ("slice", "select") and not is_whole:
            return self._part(node, index)
        if self._is_cast(node) and (self._narrow(node) is not node or node is self._result):
            return self.terms(source(node), index, in_product)
        if self._keeps_order(node) and is_below and (inner := self._trailing(source(node))):
            return self.terms(source(node), _reshaped(index, sizes, inner), in_product)
        if is_whole:
            return [_Term(node, index[0])]
        if node.target is operator.getitem and self._name(split := source(node)) in (
            "split",
            "split_with_sizes",
            "unbind",
        ):
            return self._piece(split, node.args[1], index)  # type: ignore[arg-type]
        raise NoMatch

    def _joins_tokens(self, cat: fx.Node) -> bool:
        return bool(self._arguments(cat)["dim"] % len(self._shape(cat)) < len(self._leading))

    def _axis(self, node: fx.Node, dim: int) -> int:
        axis = dim % len(self._shape(node)) - len(self._leading)
        if axis < 0:
            raise NoMatch
        return axis

    def _arithmetic(self, node: fx.Node, index: tuple[int, ...]) -> list[_Term]:
        if not all(map(is_tensor, node.args)):
            raise NoMatch
        a, b = node.all_input_nodes * (3 - len(node.all_input_nodes))
        if self._name(node) != "mul":
            # A rotation has two terms, and sums of sums could reach back through the whole model.
            if self._in_sum or self._trailing(a) != self._trailing(b):
                raise NoMatch
            self._in_sum = True
            first, second = self.terms(a, index, False), self.terms(b, index, False)
            self._in_sum = False
            return first + (_negated(second) if self._name(node) == "sub" else second)
        a, b = (b, a) if self._tables_first else (a, b)
        data, table = (a, b) if self._shape(a) == self._shape(node) else (b, a)
        if (
            len(index) != 1
            or self._shape(data) != self._shape(node)
            or not self._spans_channels(table, node)
        ):
            raise NoMatch
        terms = self.terms(data, index, True)
        return [term._replace(table=self._table(table), entry=index[0]) for term in terms]

    def _concatenated(self, node: fx.Node, index: tuple[int, ...], in_product: bool) -> list[_Term]:
        given = self._arguments(node)
        axis = self._axis(node, given["dim"])
        position = index[axis]
        for piece in given["tensors"]:
            if (sizes := self._trailing(piece)) is None:
                break
            if position < sizes[axis]:
                return self.terms(piece, _with(index, axis, position), in_product)
            position -= sizes[axis]
        raise NoMatch

    def _scattered(self, node: fx.Node, index: tuple[int, ...]) -> list[_Term]:
        """``whole[..., start:end:step] = piece``."""
        given = self._arguments(node)
        axis, edges = self._axis(node, given["dim"]), [given[x] for x in ("start", "end", "step")]
        if any(isinstance(edge, fx.Node) for edge in edges):
            raise NoMatch
        written = range(int(self._shape(node)[given["dim"]]))[slice(*edges)]
        if index[axis] not in written:
            return self.terms(source(node), index, False)
        return self.terms(given["src"], _with(index, axis, written.index(index[axis])), False)

    def _part(self, node: fx.Node, index: tuple[int, ...]) -> list[_Term]:
        given, whole = self._arguments(node), source(node)
        axis, sizes = self._axis(whole, given["dim"]), self._trailing(whole)
        edges = [given.get(name) for name in ("start", "end", "step", "index")]
        if sizes is None or any(isinstance(edge, fx.Node) for edge in edges):
            raise NoMatch
        positions = range(sizes[axis])
        if self._name(node) == "select":
            index = (*index[:axis], positions[given["index"]], *index[axis:])
        else:
            index = _with(index, axis, positions[slice(*edges[:3])][index[axis]])
        return self.terms(whole, index, True)

    def _piece(self, split: fx.Node, number: int, index: tuple[int, ...]) -> list[_Term]:
        axis = self._axis(source(split), self._arguments(split)["dim"])
        if self._name(split) == "unbind":
            return self.terms(source(split), (*index[:axis], number, *index[axis:]), True)
        earlier = split.meta["val"][:number]
        start = sum(int(piece.shape[len(self._leading) + axis]) for piece in earlier)
        return self.terms(source(split), _with(index, axis, start + index[axis]), True)


def _negated(terms: list[_Term]) -> list[_Term]:
    return [term._replace(sign=-term.sign) for term in terms]


def _with(index: tuple[int, ...], axis: int, position: int) -> tuple[int, ...]:
    return (*index[:axis], position, *index[axis + 1 :])


def _reshaped(
    index: tuple[int, ...], old: tuple[int, ...], new: tuple[int, ...]
) -> tuple[int, ...]:
    flat = 0
    for position, size in zip(index, old, strict=True):
        flat = flat * size + position
    positions = []
    for size in reversed(new):
        flat, position = divmod(flat, size)
        positions.append(position)
    return tuple(reversed(positions))
