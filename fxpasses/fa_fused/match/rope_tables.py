"""Compares RoPE's tables, and brings them into the form that the kernel takes."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import sympy
import torch
from torch import fx

from fa_fused.graph import fusability
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import NoMatch, aten, dtype, is_view, op_name, shape, source, value
from fa_fused.graph.vocabulary import known_op

_TABLE_OPS = {"convert_element_type", "cos", "sin", "index", "repeat", "full", "polar"}


class Table(NamedTuple):
    """``sign * node``, whose last ``dims`` dimensions hold a token's entries."""

    node: fx.Node
    dims: int = 1
    sign: int = 1


class Tables(NamedTuple):
    """Cosines and sines, one complex table twice, or the columns of each pair's 2 x 2 matrix."""

    form: Literal["real", "complex", "matrix"]
    first: Table
    second: Table

    @property
    def nodes(self) -> tuple[fx.Node, fx.Node]:
        return self.first.node, self.second.node


def is_same_table(a: fx.Node, b: fx.Node) -> bool:
    """Each use of a table may prepare it anew, in the same way."""
    pairs = [(a, b)]
    for a, b in pairs:
        if a is b:
            continue
        is_preparation = fusability.is_free(a) or known_op(a) or op_name(a) in _TABLE_OPS
        (a_form, a_inputs), (b_form, b_inputs) = _form(a), _form(b)
        if not is_preparation or a_form != b_form:
            return False
        pairs += [
            pair
            for pair in dict.fromkeys(zip(a_inputs, b_inputs, strict=True))
            if pair not in pairs
        ]
    return True


def _form(node: fx.Node) -> tuple[Any, list[fx.Node]]:
    """The op with all its arguments but the nodes, and those nodes."""
    inputs: list[fx.Node] = []
    return (node.target, fx.map_arg((node.args, node.kwargs), inputs.append)), inputs


def spans_channels(table: fx.Node, product: fx.Node) -> bool:
    """A symbolic size is never 1, so it cannot be broadcast."""
    return any(size == shape(product)[-1] or not size.is_Integer for size in shape(table)[-1:])


def real_tables(builder: Builder, tables: Tables) -> list[fx.Node]:
    """Cosines and sines, with the entries in their last dimension."""
    form, first, second = tables
    if form == "complex":
        if value(first.node).is_conj():
            raise NoMatch("RoPE's table is conjugated")
        pairs = _at_most_fp32(builder, builder.call(aten.view_as_real.default, first.node))
        return [builder.call(aten.select.int, pairs, -1, part) for part in (0, 1)]
    if not all(dtype(node).is_floating_point for node in tables.nodes):
        raise NoMatch("RoPE's tables are not floats")
    if form == "real":
        return [_entries(builder, first), _entries(builder, second)]
    # The kernel reads an entry for each channel, so the four of a matrix may be any numbers.
    a, b = (builder.cast(_entries(builder, each), torch.float32) for each in (first, second))
    channels = builder.arange(builder.size(shape(a)[-1]), torch.int32, value(a).device)
    is_even = builder.call(aten.eq.Scalar, builder.call(aten.bitwise_and.Scalar, channels, 1), 0)
    negated = builder.call(aten.neg.default, b)
    return [builder.where(is_even, a, b), builder.where(is_even, negated, a)]


def _entries(builder: Builder, table: Table) -> fx.Node:
    node, sizes = table.node, shape(table.node)
    if (table.dims, table.sign) != (1, 1):
        flat = *sizes[: -table.dims], sympy.prod(sizes[-table.dims :])
        node = builder.reshape(_viewed_once(builder, node), flat)
    node = _at_most_fp32(builder, node)
    return node if table.sign == 1 else builder.call(aten.neg.default, node)


def _at_most_fp32(builder: Builder, node: fx.Node) -> fx.Node:
    """The kernel computes in fp32, and all heads read the table."""
    is_wider = dtype(node) == torch.float64
    return builder.cast(_viewed_once(builder, node), torch.float32) if is_wider else node


def _viewed_once(builder: Builder, node: fx.Node) -> fx.Node:
    """One node for equal views of a tensor, so that Q and K share what is computed from it."""
    if not (is_view(node) or op_name(node) in ("select", "slice", "view_as_real")):
        return node
    viewed = _viewed_once(builder, source(node))
    return builder.call(node.target, viewed, *node.args[1:], **node.kwargs)  # type: ignore[arg-type]
