"""Matches a tensor that is split into runs of tokens, whose quants are together one quant of it.

The tensor is numbered as in `match_quant`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import sympy
from torch import fx

from fa_fused.graph import layout as layouts
from fa_fused.graph.layout import ZERO, Axis, Layout
from fa_fused.graph.nodes import NoMatch, arguments, expression, shape, value
from fa_fused.graph.vocabulary import known_op
from fa_fused.match.lone_quant import behind_views
from fa_fused.match.quant import Quant, match_quant, views_of
from fa_fused.match.streams import slice_of

_OTHER_OP = "a gate, a concat or another op lies before its quant, which runs apart"
_OTHER_CUT = "its output is not split into plain runs of tokens, so the quants run apart"


class Run(NamedTuple):
    """``[:, start : start + length]`` of the tensor as ``[outer, size, step]``."""

    outer: sympy.Expr
    size: sympy.Expr
    step: sympy.Expr  # whole tokens
    start: sympy.Expr
    length: sympy.Expr


@dataclasses.dataclass(frozen=True)
class Part:
    run: Run
    quant: Quant  # which numbers the run's elements alone
    width: int  # of a token


def match_parts(tensor: fx.Node, layout: Layout, width: int) -> list[Part]:
    """There is at least one, and ``tensor`` has no other use. Tokens may be left out."""
    views, parts = views_of(tensor, layout), []
    uses = [(user, view) for view in views for user in view.users if user not in views]
    for user, view in uses:
        for piece, dim, start in _pieces(user):
            run, own_layout = _run(views[view], dim, start, shape(piece)[dim], width)
            if not (quant := match_quant(piece, own_layout, width)):
                raise NoMatch(_OTHER_OP)
            parts.append(Part(run, quant, width))
    if not parts:
        raise NoMatch(_OTHER_OP)
    _check_commutes([part.quant for part in parts])
    return parts


def _pieces(cut: fx.Node) -> Iterator[tuple[fx.Node, int, sympy.Expr]]:
    """Each result that is used, with the dimension that is cut and where the result starts."""
    name = known_op(cut)
    if name not in ("slice", "split", "split_with_sizes"):
        raise NoMatch(_OTHER_CUT if name in ("select", "unbind") else _OTHER_OP)
    given = arguments(cut)
    dim = given["dim"] % len(shape(given["self"]))
    if name != "slice":
        counts = [expression(each.shape[dim]) for each in value(cut)]
        for item in (item for item in cut.users if item.users):
            yield item, dim, sum(counts[: item.args[1]], ZERO)  # type: ignore[index]
    elif found := slice_of(cut, dim):
        yield cut, dim, found[1]
    elif given["step"] == 1 and (start := expression(given["start"])).is_nonnegative:
        yield cut, dim, start
    else:
        raise NoMatch(_OTHER_CUT)


def _run(
    layout: Layout, dim: int, start: sympy.Expr, count: sympy.Expr, width: int
) -> tuple[Run, Layout]:
    """With the piece's layout, once the elements outside it have lost their numbers."""
    axes = layouts.merged(layout[dim])
    if (
        len(axes) != 1
        or count == 0
        or not layouts.exact_quotient(axes[0].step, width * layouts.ONE)
    ):
        raise NoMatch(_OTHER_CUT)
    ((size, step),), outer, dims = axes, layouts.ONE, []
    for index, others in enumerate(layout):
        kept = [Axis(count, step)] if index == dim else list(others)
        for place, axis in enumerate(kept):
            if index != dim and (runs := layouts.exact_quotient(axis.step, size * step)):
                kept[place] = Axis(axis.size, sympy.expand(runs * count * step))
                outer *= axis.size
        dims.append(layouts.merged(kept))
    return Run(outer, size, step, start, count), tuple(dims)


def _check_commutes(quants: list[Quant]) -> None:
    if any(quant.scheme.granularity == "tensor" for quant in quants):
        raise NoMatch(
            "each part of its output has a scale from its own amax, and is quantized apart"
        )
    if len({quant.scheme for quant in quants}) > 1:
        raise NoMatch("the parts of its output have different schemes, so their quants run apart")
    scales = [quant.static_scale for quant in quants]
    if len({behind_views(x)[-1] if isinstance(x, fx.Node) else x for x in scales}) > 1:
        raise NoMatch(
            "the parts of its output have different static scales, and attention's kernels take"
            " one, so their quants run apart"
        )
