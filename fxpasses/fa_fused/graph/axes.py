"""Follows whole dimensions through views that only reorder them, or add or drop those of size 1."""

from __future__ import annotations

from torch import fx

from fa_fused.graph.builder import Builder
from fa_fused.graph.layout import ONE
from fa_fused.graph.nodes import arguments, aten, keeps_order, shape, source

# For each dimension of some wanted order, which dimension of a tensor it is. None has size 1.
Axes = tuple[int | None, ...]


def behind_axis_views(node: fx.Node, axes: Axes) -> tuple[fx.Node, Axes]:
    """The first tensor that ``node`` is such a view of, with the last dimension still last."""
    while node.target is aten.permute.default or keeps_order(node):
        outer, inner = shape(node), shape(source(node))
        moved: dict[int | None, int]
        if node.target is aten.permute.default:
            moved = {axis: dim % len(inner) for axis, dim in enumerate(arguments(node)["dims"])}
        else:
            kept = ([axis for axis, size in enumerate(s) if size != 1] for s in (outer, inner))
            moved = dict(zip(*kept, strict=False))
            if [size for size in outer if size != 1] != [size for size in inner if size != 1]:
                break
        if moved.get(len(outer) - 1) != len(inner) - 1:
            break
        node, axes = source(node), tuple(moved.get(axis) for axis in axes)
    return node, axes


def arranged(builder: Builder, node: fx.Node, axes: Axes, rank: int) -> fx.Node:
    """``node``, which broadcasts to a tensor of this rank, with its dimensions in that order.

    Where those of size 1 come from makes no difference, so Q and a K of one head get equal tables.
    """
    sizes = (ONE,) * (rank - len(shape(node))) + shape(node)
    order = [axis for axis in axes if axis is not None and sizes[axis] != 1]
    if order != sorted(order):
        order += [axis for axis in range(rank) if axis not in order]
        node = builder.permute(builder.reshape(node, sizes), order)
    return builder.reshape(node, [ONE if axis is None else sizes[axis] for axis in axes])
