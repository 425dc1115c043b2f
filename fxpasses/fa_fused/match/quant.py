"""Matches the FP8 quantization of a tensor, forwards along its dataflow.

The tensor is numbered as ``[*tokens, width]`` in row-major order, whatever views lie between it
and the quant. Every reduction and broadcast is checked in that numbering, never by shape alone.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from fa_fused.graph import layout as layouts
from fa_fused.graph.layout import Axis, Layout
from fa_fused.graph.nodes import (
    NoMatch,
    arguments,
    constant,
    dtype,
    in_users_words,
    is_fp8_cast,
    is_tensor,
    shape,
    value,
)
from fa_fused.graph.vocabulary import known_op
from fa_fused.match.scale_formula import Formula, clamp_bounds, replaces_zero
from fa_kernels.quant.scheme import QuantScheme


class Unfusable(NoMatch):
    """The tensor is quantized and has no other use, but not by a scheme that we have."""


class Scale(NamedTuple):
    """A node that holds a function of the amax; ``layout`` numbers the amax's groups."""

    formula: Formula
    layout: Layout


@dataclasses.dataclass(frozen=True)
class Quant:
    scheme: QuantScheme
    codes: fx.Node
    codes_layout: Layout
    static_scale: fx.Node | float | None = None
    # The first nodes to hold the dynamic scale or its reciprocal. All other uses follow from them.
    scales: dict[fx.Node, Scale] = dataclasses.field(default_factory=dict)
    is_only_use: bool = True  # of the tensor


class _Path(NamedTuple):
    """From the scaling op, through clamps and views, to the cast."""

    nodes: list[fx.Node]
    scale: Any
    multiplies: bool
    scaled_layout: Layout
    codes_layout: Layout
    low: float
    high: float


def match_quant(
    tensor: fx.Node, layout: Layout, width: int, codes: fx.Node | None = None
) -> Quant | None:
    """None if ``tensor`` is not quantized at all. Raises `NoMatch` if its quant cannot fuse.

    Given the ``codes`` to look for, the tensor may have other uses.
    """
    views = views_of(tensor, layout)
    uses = [(user, node) for node in views for user in node.users if user not in views]
    paths = [path for user, node in uses if (path := _path_to_cast(user, node, views[node]))]
    path = next((path for path in paths if codes in (None, path.nodes[-1])), None)
    if path is None:
        return None
    others = [(user, node) for user, node in uses if user is not path.nodes[0]]
    if codes is not None:
        own = [(user, node) for user, node in others if _leads_to(user, path.scale)]
        quant = _quant_along(path, own, views, width)
        return dataclasses.replace(quant, is_only_use=own == others)
    for user, _ in others:
        if known_op(user) != "abs":
            use = "returned" if user.op == "output" else f"used by {in_users_words(user)}"
            raise NoMatch(f"the output is also {use}; use only its FP8 codes to fuse the quant")
    return _quant_along(path, others, views, width)


def _leads_to(magnitude: fx.Node, scale: Any) -> bool:
    """Whether ``scale`` is computed from this ``abs``, by ops of one tensor each."""
    while isinstance(scale, fx.Node) and scale is not magnitude:
        scale = next((x for x in scale.all_input_nodes if _varies(x)), None)
    return scale is magnitude and known_op(magnitude) == "abs"


def _varies(node: fx.Node) -> bool:
    return constant(node) is None and isinstance(value(node), torch.Tensor | tuple | list)


def _quant_along(
    path: _Path, others: list[tuple[fx.Node, fx.Node]], views: dict[fx.Node, Layout], width: int
) -> Quant:
    """``others`` holds each ``abs`` of the tensor, with the view that it takes."""
    codes = path.nodes[-1]
    limit = torch.finfo(dtype(codes)).max
    scheme = QuantScheme(
        "static",
        dtype(codes),
        low=path.low if path.low > -limit else -math.inf,
        high=path.high if path.high < limit else math.inf,
    )
    if others:
        if len(others) > 1:
            raise Unfusable("the output's magnitude is taken more than once")
        magnitude, node = others[0]
        return _dynamic_quant(scheme, path, views_of(magnitude, views[node]), width)
    scale = constant(path.scale)
    if scale is None:
        if not is_tensor(path.scale) or any(size != 1 for size in shape(path.scale)):
            raise Unfusable("the static scale is not one number")
        scale = path.scale
    scheme = dataclasses.replace(scheme, inverse=path.multiplies)
    return Quant(scheme, codes, path.codes_layout, static_scale=scale)


def views_of(root: fx.Node, layout: Layout) -> dict[fx.Node, Layout]:
    """``root`` and all its views and float casts that hold each element once."""
    views, pending = {root: layout}, [root]
    while pending:
        node = pending.pop()
        for user in node.users:
            result = layouts.after(user, views[node])
            if result is not None and not layouts.repeats(result):
                views[user] = result
                pending.append(user)
    return views


def _path_to_cast(first: fx.Node, operand: fx.Node, layout: Layout) -> _Path | None:
    nodes: list[fx.Node] = []
    scale: Any = 1.0
    name, node = known_op(first), operand
    if name == "mul" or (name == "div" and first.args[0] is operand):
        scale, node = first.args[first.args[0] is operand], first
        nodes.append(first)
    low, high = -math.inf, math.inf
    scaled = current = layouts.broadcast(layout, shape(node))
    while not (nodes and is_fp8_cast(node)):
        if nodes and len(node.users) != 1:
            return None
        user = next(iter(node.users)) if nodes else first
        if (bounds := clamp_bounds(user, node)) and shape(user) == shape(node):
            low, high = (min(max(edge, bounds[0]), bounds[1]) for edge in (low, high))
        elif not is_fp8_cast(user):
            following = layouts.after(user, current)
            if following is None:
                return None
            current = following
        nodes.append(node := user)
    if layouts.repeats(current):
        return None
    return _Path(nodes, scale, name == "mul", scaled, current, low, high)


def _dynamic_quant(
    scheme: QuantScheme, path: _Path, magnitudes: dict[fx.Node, Layout], width: int
) -> Quant:
    uses = [(user, node) for node in magnitudes for user in node.users if user not in magnitudes]
    if len(uses) != 1 or known_op(uses[0][0]) not in ("amax", "max"):
        raise Unfusable("the scale is not taken from one amax")
    amax, amax_layout, group = _reduction(uses[0][0], magnitudes[uses[0][1]])
    tree = _scale_tree(amax, amax_layout)

    used = tree.get(path.scale) if isinstance(path.scale, fx.Node) else None
    if used is None or used.formula.inverse != path.multiplies:
        raise Unfusable("the scale is not a clamped multiple of the amax")
    applied = layouts.broadcast(used.layout, [layouts.size_of(dim) for dim in path.scaled_layout])
    if tuple(map(layouts.merged, applied)) != _group_numbers(path.scaled_layout, group):
        raise Unfusable("the scales are applied to other elements than they were taken from")

    total = layouts.size_of(axis for dim in path.scaled_layout for axis in dim)
    if group == width:
        scheme = dataclasses.replace(scheme, granularity="token")
    elif group == total:
        scheme = dataclasses.replace(scheme, granularity="tensor")
    elif group.is_Integer and width % int(group) == 0:
        scheme = dataclasses.replace(scheme, granularity="group", group_size=int(group))
    else:
        raise Unfusable("a scale spans several tokens, but not all")
    formula = used.formula
    scheme = dataclasses.replace(
        scheme,
        divisor=float(f"{formula.divisor:.12g}"),  # 1 / (1 / 448) is not quite 448
        scale_offset=formula.offset,
        scale_min=formula.low,
        scale_max=formula.high,
        scale_dtype=torch.float32 if formula.inverse else formula.rounding,
    )
    scales = dict(_first_holders(amax, tree, formula))
    return Quant(scheme, path.nodes[-1], path.codes_layout, scales=scales)


def _reduction(node: fx.Node, layout: Layout) -> tuple[fx.Node, Layout, sympy.Expr]:
    """The amax's node, its layout over the groups, and how many neighbours a group holds."""
    given = arguments(node)
    dims = given.get("dim")
    if isinstance(dims, int):  # max.dim also returns indices
        items = [user for user in node.users if user.users]
        if len(items) != 1 or items[0].target is not operator.getitem or items[0].args[1] != 0:
            raise Unfusable("the position of the amax is used")
        node, dims = items[0], [dims]
    reduced = {dim % len(layout) for dim in dims or range(len(layout))}
    axes = [axis for dim in reduced for axis in layout[dim]]
    group = layouts.size_of(axes)
    # Axes hold each element once, so these are the innermost if all others step over a group.
    kept = [() if dim in reduced else layout[dim] for dim in range(len(layout))]
    if any(layouts.exact_quotient(axis.step, group) is None for dim in kept for axis in dim):
        raise Unfusable("the amax is not over a token, a group of neighbours, or the tensor")
    if not given.get("keepdim"):
        kept = [axes for dim, axes in enumerate(kept) if dim not in reduced]  # type: ignore[misc]
    numbers = _group_numbers(tuple(kept), group)
    assert numbers is not None
    return node, numbers, group


def _group_numbers(layout: Layout, group: sympy.Expr) -> Layout | None:
    """The layout that gives, for each element, the number of its group."""
    dims = []
    for dim in layout:
        axes = []
        for size, step in dim:
            if (steps := layouts.exact_quotient(step, group)) is not None:
                axes.append(Axis(size, steps))
            elif layouts.exact_quotient(group, size * step) is not None:
                axes.append(Axis(size, layouts.ZERO))
            else:
                inside = layouts.exact_quotient(group, step)
                outside = inside and layouts.exact_quotient(size, inside)
                if not outside:
                    return None
                axes += [Axis(outside, layouts.ONE), Axis(inside, layouts.ZERO)]
        dims.append(layouts.merged(axes))
    return tuple(dims)


def _scale_tree(amax: fx.Node, layout: Layout) -> dict[fx.Node, Scale]:
    tree, pending = {amax: Scale(Formula(), layout)}, [amax]
    while pending:
        node = pending.pop()
        for user in node.users:
            formula = tree[node].formula.through(user, node)
            if formula is None:
                continue
            result = layouts.after(user, tree[node].layout)
            if result is None and shape(user) == shape(node):
                result = tree[node].layout
            if result is not None:
                tree[user] = Scale(formula, result)
                pending.append(user)
    return tree


def _first_holders(
    node: fx.Node, tree: dict[fx.Node, Scale], formula: Formula
) -> Iterator[tuple[fx.Node, Scale]]:
    if tree[node].formula.same_scale(formula) and not layouts.repeats(tree[node].layout):
        yield node, tree[node]
        return
    for user in node.users:
        if user.users and all(x in tree and replaces_zero(x, node) for x in user.users):
            continue  # the test for zero
        if user not in tree:
            raise Unfusable("the amax has another use than the scale")
        yield from _first_holders(user, tree, formula)
