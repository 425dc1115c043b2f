"""Traces one channel of a tensor to a sum of terms, each a channel of its input times a table.

It follows slices, concatenations, assignments and reshapes of the last dimension.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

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
from fa_fused.match.producers import before_widening
from fa_fused.match.rope_tables import Table, is_same_table, spans_channels


class Term(NamedTuple):
    """``sign * x[channel]``, times ``table[entry]`` if there is a table."""

    x: fx.Node
    channel: int
    sign: int = 1
    table: Table | None = None
    entry: int = 0


class Tracer:
    """An index covers the dimensions after the result's leading ones, which no op may touch."""

    def __init__(self, result: fx.Node, tables_first: bool) -> None:
        *self._leading, dim = shape(result)
        if not dim.is_Integer:
            raise NoMatch
        self.dim, self._result, self._in_sum = int(dim), result, False
        self._last = (result, source(result)) if is_float_cast(result) else (result,)
        self._tables_first = tables_first
        self._x: fx.Node | None = None  # the first product's, which all others have to share
        self._tables: list[fx.Node] = []
        # Each channel asks the same questions of the same nodes.
        self._trailing = functools.cache(self._trailing_sizes)
        self._shape, self._name = functools.cache(shape), functools.cache(known_op)
        self._arguments, self._narrow = functools.cache(arguments), functools.cache(before_widening)
        self._keeps_order = functools.cache(keeps_order)
        self._is_cast = functools.cache(is_float_cast)
        self._spans_channels = functools.cache(spans_channels)
        self._table = functools.cache(self._first_equal_table)
        self._unsigned = functools.cache(_unsigned)

    def _first_equal_table(self, table: fx.Node) -> fx.Node:
        self._tables.append(table)
        return next(earlier for earlier in self._tables if is_same_table(earlier, table))

    def _trailing_sizes(self, node: fx.Node) -> tuple[int, ...] | None:
        leading, trailing = shape(node)[: len(self._leading)], shape(node)[len(self._leading) :]
        fits = list(leading) == self._leading and all(size.is_Integer for size in trailing)
        return tuple(map(int, trailing)) if fits and trailing else None

    def terms(self, node: fx.Node, index: tuple[int, ...], in_product: bool) -> list[Term]:
        sizes, name = self._trailing(node), self._name(node)
        if sizes is None:
            raise NoMatch
        is_whole = sizes == (self.dim,)
        is_below = in_product or not is_whole or node in self._last  # x is not yet reached
        if (unsigned := self._unsigned(node))[0] is not node:
            return _times(unsigned[1], self.terms(unsigned[0], index, in_product))
        if name in ("add", "sub", "mul", "addcmul", "fma") and not in_product:
            return self._arithmetic(node, index)
        if name == "cat" and not self._joins_tokens(node):
            return self._concatenated(node, index, in_product)
        if name == "slice_scatter" and not in_product:
            return self._scattered(node, index)
        if name == "select_scatter" and not in_product:
            return self._scattered_at_index(node, index)
        if name == "copy" and not in_product:
            copied: Any = node.args[1]
            is_alike = is_tensor(copied) and self._shape(copied) == self._shape(node)
            if is_alike and dtype(node) in (dtype(self._result), dtype(copied)):
                return self.terms(copied, index, False)
        # A part is of x, unless it is a term of the sum, which must still have its table.
        is_of_x = in_product or not self._in_sum
        if name in ("slice", "select") and not is_whole:
            return self._part(node, index, is_of_x)
        is_rounded_early = not (is_whole or in_product) and dtype(node) == dtype(self._result)
        is_last_rounding = is_rounded_early or node is self._result
        if self._is_cast(node) and (self._narrow(node) is not node or is_last_rounding):
            return self.terms(source(node), index, in_product)
        if self._keeps_order(node) and is_below and (inner := self._trailing(source(node))):
            return self.terms(source(node), _reshaped(index, sizes, inner), in_product)
        if is_whole:
            return [Term(node, index[0])]
        if node.target is operator.getitem and self._name(split := source(node)) in (
            "split",
            "split_with_sizes",
            "unbind",
        ):
            return self._piece(split, node.args[1], index, is_of_x)  # type: ignore[arg-type]
        raise NoMatch

    def _joins_tokens(self, cat: fx.Node) -> bool:
        return bool(self._arguments(cat)["dim"] % len(self._shape(cat)) < len(self._leading))

    def _axis(self, node: fx.Node, dim: int) -> int:
        axis = dim % len(self._shape(node)) - len(self._leading)
        if axis < 0:
            raise NoMatch
        return axis

    def _arithmetic(self, node: fx.Node, index: tuple[int, ...]) -> list[Term]:
        if self._name(node) == "mul":
            return self._summand(node, node.args, index)
        # A rotation has two terms, and sums of sums could reach back through the whole model.
        first, sign, factors = _as_sum(node)
        if self._in_sum or sign not in (1, -1):
            raise NoMatch
        self._in_sum = True
        terms = self._summand(node, [first], index), self._summand(node, factors, index)
        self._in_sum = False
        return terms[0] + _times(int(sign), terms[1])

    def _summand(self, node: fx.Node, factors: Sequence[Any], index: tuple[int, ...]) -> list[Term]:
        """One tensor of the shape of ``node``, or two whose product has that shape."""
        if not all(map(is_tensor, factors)):
            raise NoMatch
        if len(factors) == 1:
            if self._trailing(factors[0]) != self._trailing(node):
                raise NoMatch
            return self.terms(factors[0], index, False)
        for data, table in itertools.permutations(factors[:: -1 if self._tables_first else 1]):
            with contextlib.suppress(NoMatch):
                return self._product(node, data, table, index)
        raise NoMatch

    def _product(
        self, node: fx.Node, data: fx.Node, table: fx.Node, index: tuple[int, ...]
    ) -> list[Term]:
        sizes = self._trailing(data) or ()
        if len(sizes) != len(index) or not self._spans_channels(table, node):
            raise NoMatch
        own = tuple(at if size > 1 else 0 for at, size in zip(index, sizes, strict=True))
        (term,) = self.terms(data, own, True)
        self._x = self._x or term.x
        if term.x is not self._x:
            raise NoMatch
        entry = self._entry(table, node, index)
        table, sign = self._unsigned(self._narrow(table))
        found = Table(self._table(self._narrow(table)), len(index))
        return [Term(term.x, term.channel, sign * term.sign, found, entry)]

    def _entry(self, table: fx.Node, product: fx.Node, index: tuple[int, ...]) -> int:
        """Among those of the table's dimensions that the index covers, and that are not 1."""
        entry, step = 0, 1
        backwards = (each[::-1] for each in (index, self._shape(product), self._shape(table)))
        for position, size, own in zip(*backwards, strict=False):
            if own != 1:
                entry, step = entry + position * step, step * int(size)
        return entry

    def _concatenated(self, node: fx.Node, index: tuple[int, ...], in_product: bool) -> list[Term]:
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

    def _scattered(self, node: fx.Node, index: tuple[int, ...]) -> list[Term]:
        """``whole[..., start:end:step] = piece``."""
        given = self._arguments(node)
        axis, edges = self._axis(node, given["dim"]), [given[x] for x in ("start", "end", "step")]
        if any(isinstance(edge, fx.Node) for edge in edges):
            raise NoMatch
        written = range(int(self._shape(node)[given["dim"]]))[slice(*edges)]
        if index[axis] not in written:
            return self.terms(source(node), index, False)
        return self.terms(given["src"], _with(index, axis, written.index(index[axis])), False)

    def _scattered_at_index(self, node: fx.Node, index: tuple[int, ...]) -> list[Term]:
        """``whole[..., position] = piece``."""
        given = self._arguments(node)
        axis = self._axis(node, given["dim"])
        if isinstance(given["index"], fx.Node):
            raise NoMatch
        if index[axis] != given["index"] % int(self._shape(node)[given["dim"]]):
            return self.terms(source(node), index, False)
        return self.terms(given["src"], (*index[:axis], *index[axis + 1 :]), False)

    def _part(self, node: fx.Node, index: tuple[int, ...], in_product: bool) -> list[Term]:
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
        return self.terms(whole, index, in_product)

    def _piece(
        self, split: fx.Node, number: int, index: tuple[int, ...], in_product: bool
    ) -> list[Term]:
        axis = self._axis(source(split), self._arguments(split)["dim"])
        if self._name(split) == "unbind":
            return self.terms(source(split), (*index[:axis], number, *index[axis:]), in_product)
        earlier = split.meta["val"][:number]
        start = sum(int(piece.shape[len(self._leading) + axis]) for piece in earlier)
        return self.terms(source(split), _with(index, axis, start + index[axis]), in_product)


def _as_sum(node: fx.Node) -> tuple[Any, Any, Sequence[Any]]:
    """As ``first + number * product``, with the product's one or two factors."""
    name = known_op(node)
    if name == "addcmul":
        given = arguments(node)
        return given["self"], given["value"], (given["tensor1"], given["tensor2"])
    if name == "fma":  # which Dynamo makes of ``addcmul_`` with a value
        return node.args[2], node.args[1], node.args[:1]
    return node.args[0], 1 if name == "add" else -1, node.args[1:]


def _unsigned(node: Any) -> tuple[fx.Node, int]:
    """The tensor of which ``node`` is 1 or -1 times, and that sign. ``addcmul`` leaves a 1."""
    sign = 1
    while (name := known_op(node)) in ("neg", "mul"):
        factor = -1 if name == "neg" else node.args[1]
        if factor not in (1, -1) or dtype(source(node)) != dtype(node):
            break
        node, sign = source(node), sign * int(factor)
    return node, sign


def _times(sign: int, terms: list[Term]) -> list[Term]:
    return [term._replace(sign=sign * term.sign) for term in terms]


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
