"""Follows where elements go through a chain of views.

A `Layout` says which element of some base tensor sits at each index. Every dimension is a list of
axes, outermost first, and each axis steps through the base's elements, numbered in row-major
order. Unlike real strides this survives the copies inside reshapes, so two tensors of the same
shape can still be told apart. Sizes may be symbolic.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sympy
from torch import fx

from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import aten, is_float_cast, keeps_order, shape, typical

ZERO, ONE = sympy.Integer(0), sympy.Integer(1)


class Axis(NamedTuple):
    size: sympy.Expr
    step: sympy.Expr  # 0 repeats an element


Dim = tuple[Axis, ...]
Layout = tuple[Dim, ...]


def exact_quotient(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
    """``a / b`` if that is whole for every value of the symbols."""
    if a.is_Integer and b.is_Integer:
        return a / b if b != 0 and a % b == 0 else None
    quotient = sympy.cancel(a / b)
    return quotient if sympy.denom(quotient) == 1 else None


def size_of(axes: Iterable[Axis]) -> sympy.Expr:
    return sympy.expand(sympy.prod([axis.size for axis in axes], start=ONE))


def merged(axes: Iterable[Axis]) -> Dim:
    """The shortest list of axes that visits the same elements in the same order."""
    result: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if result and sympy.expand(result[-1].step - axis.size * axis.step) == 0:
            axis = Axis(sympy.expand(result.pop().size * axis.size), axis.step)
        result.append(axis)
    return tuple(result)


def row_major(sizes: Sequence[sympy.Expr]) -> Layout:
    dims, step = [], ONE
    for size in reversed(sizes):
        dims.append(merged([Axis(size, step)]))
        step = sympy.expand(step * size)
    return tuple(reversed(dims))


def reshaped(layout: Layout, sizes: Sequence[sympy.Expr]) -> Layout | None:
    """None if a new dimension would start in the middle of an axis, at no whole multiple."""
    remaining = list(merged(axis for dim in layout for axis in dim))
    dims = []
    for size in reversed(sizes):
        axes: list[Axis] = []
        while size != 1:
            if not remaining:
                return None
            axis = remaining.pop()
            if (rest := exact_quotient(size, axis.size)) is not None:
                axes.insert(0, axis)
                size = rest
            elif (outer := exact_quotient(axis.size, size)) is not None:
                axes.insert(0, Axis(size, axis.step))
                remaining.append(Axis(outer, sympy.expand(axis.step * size)))
                size = ONE
            else:
                return None
        dims.append(tuple(axes))
    return None if remaining else tuple(reversed(dims))


def broadcast(layout: Layout, sizes: Sequence[sympy.Expr]) -> Layout:
    padded = ((),) * (len(sizes) - len(layout)) + layout
    return tuple(dim or merged([Axis(size, ZERO)]) for dim, size in zip(padded, sizes, strict=True))


def after(node: fx.Node, layout: Layout) -> Layout | None:
    """The layout of a view or a float cast, from that of its input. None for any other node."""
    if node.target is aten.permute.default:
        return tuple(layout[dim] for dim in node.args[1])  # type: ignore[index, union-attr]
    if node.target is aten.expand.default:
        return broadcast(layout, shape(node))
    if keeps_order(node):
        return reshaped(layout, shape(node))
    return layout if is_float_cast(node) else None


def repeats(layout: Layout) -> bool:
    return any(axis.step == 0 for dim in layout for axis in dim)


def are_apart(axes: Iterable[Axis]) -> bool:
    """Whether real sizes and strides give each element memory of its own, at all sizes."""
    remaining, end = [axis for axis in axes if axis.size != 1], ONE
    while remaining:
        fitting = [axis for axis in remaining if sympy.expand(axis.step - end).is_nonnegative]
        if not fitting:
            return False
        axis = min(fitting, key=lambda axis: typical(axis.step))
        remaining.remove(axis)
        end = axis.size * axis.step
    return True


def arrange(builder: Builder, base: fx.Node, layout: Layout) -> fx.Node:
    """Views ``base`` as ``layout``, which must hold each of its elements once."""
    axes = [axis for dim in layout for axis in dim]
    order: list[Axis] = []
    while len(order) < len(axes):
        step = size_of(order)
        order.insert(0, next(axis for axis in axes if sympy.expand(axis.step - step) == 0))
    sizes = [size_of(dim) for dim in layout]
    if order != axes:
        split = builder.reshape(base, [axis.size for axis in order])
        base = builder.permute(split, [order.index(axis) for axis in axes])
    return builder.reshape(base, sizes)


def arrange_repeating(builder: Builder, base: fx.Node, layout: Layout) -> fx.Node:
    """As `arrange`, but ``layout`` may repeat elements."""
    if not repeats(layout):
        return arrange(builder, base, layout)
    axes = [axis for dim in layout for axis in dim]
    once = arrange(builder, base, tuple((axis,) if axis.step != 0 else () for axis in axes))
    repeated = builder.expand(once, [axis.size for axis in axes])
    return builder.reshape(repeated, [size_of(dim) for dim in layout])
