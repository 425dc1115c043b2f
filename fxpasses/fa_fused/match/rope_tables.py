"""Compares RoPE's tables, and views them as the kernel takes them."""

from __future__ import annotations

from typing import Any

from torch import fx

from fa_fused.graph import fusability
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import NoMatch, aten, dtype, op_name, value

_TABLE_OPS = {"cat", "convert_element_type", "cos", "sin", "index", "repeat"}
_TABLE_OPS |= {"full", "polar", "view_as_real"}


def is_same_table(a: fx.Node, b: fx.Node) -> bool:
    """Each use of a table may prepare it anew, in the same way."""
    pairs = [(a, b)]
    for a, b in pairs:
        if a is b:
            continue
        is_preparation = fusability.is_free(a) or op_name(a) in _TABLE_OPS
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


def real_tables(builder: Builder, cos: fx.Node, sin: fx.Node) -> list[fx.Node]:
    """Cosines and sines. If ``cos`` is complex, it holds both."""
    if dtype(cos).is_complex:
        if value(cos).is_conj():
            raise NoMatch("RoPE's table is conjugated")
        pairs = builder.call(aten.view_as_real.default, cos)
        return [builder.call(aten.select.int, pairs, -1, part) for part in (0, 1)]
    if not (dtype(cos).is_floating_point and dtype(sin).is_floating_point):
        raise NoMatch("RoPE's tables are not floats")
    return [cos, sin]
