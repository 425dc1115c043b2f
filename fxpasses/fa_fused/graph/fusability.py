"""Whether taking some ops away from Inductor would split one of its kernels."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable

from torch import fx

from fa_fused.graph.nodes import aten, is_view, op_name, source

_OPAQUE_OPS = ("mm", "bmm", "addmm", "baddbmm", "_scaled_mm", "_scaled_mm_v2", "convolution")
_PARTS = ("slice", "select", "split", "split_with_sizes", "unbind", "as_strided")


def is_free(node: fx.Node) -> bool:
    """Whether it only gives another look at its first input."""
    is_part = op_name(node) in _PARTS or node.target in (operator.getitem, aten.view.dtype)
    return is_part or is_view(node)


def _is_opaque(node: fx.Node) -> bool:
    """Whether Inductor can fuse nothing into it."""
    return not op_name(node) or op_name(node) in _OPAQUE_OPS


def origin(node: fx.Node) -> fx.Node:
    """What computes the memory that ``node`` is a view of."""
    while is_free(node):
        node = source(node)
    return node


def is_in_memory(node: fx.Node) -> bool:
    return _is_opaque(origin(node))


def is_stored_anyway(node: fx.Node, readers: Collection[fx.Node]) -> bool:
    """Whether ``node`` reaches memory even if only others than ``readers`` use it."""
    return is_in_memory(node) or any(user not in readers for user in node.users)


def is_read_from_memory(node: fx.Node) -> bool:
    """Whether no user of ``node`` could be fused with it."""
    return all(
        is_read_from_memory(user) if is_free(user) else _is_opaque(user) for user in node.users
    )


def is_returned(node: fx.Node) -> bool:
    return any(user.op == "output" or (is_free(user) and is_returned(user)) for user in node.users)


def between(
    inputs: Collection[fx.Node], result: fx.Node, others: Collection[object]
) -> set[fx.Node]:
    """The nodes that lead from ``inputs`` to ``result``, whose other operands are ``others``."""
    earliest, pending, earlier = min(inputs), [result], set()
    while pending:
        node = pending.pop()
        if node > earliest and not (node in earlier or node in inputs or node in others):
            earlier.add(node)
            pending += node.all_input_nodes
    return computed_from(inputs, sorted(earlier))


def computed_from(inputs: Collection[fx.Node], nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """Those of ``nodes``, which are in the graph's order, that ``inputs`` lead to."""
    found: set[fx.Node] = set()
    for node in nodes:
        if any(arg in found or arg in inputs for arg in node.all_input_nodes):
            found.add(node)
    return found


def is_closed(nodes: set[fx.Node], result: fx.Node) -> bool:
    """Whether only ``result`` is used outside ``nodes``."""
    return all(user in nodes for node in nodes - {result} for user in node.users)
