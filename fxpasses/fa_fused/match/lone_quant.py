"""Matches an FP8 quant that follows no attention, backwards from its codes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import sympy
from torch import fx

from fa_fused.common import torch_private
from fa_fused.common.checks import MODEL_DTYPES
from fa_fused.graph import layout as layouts
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import (
    NoMatch,
    arguments,
    dtype,
    is_float_cast,
    is_tensor,
    is_view,
    keeps_order,
    shape,
    source,
    value,
)
from fa_fused.graph.vocabulary import known_op
from fa_fused.match.producers import before_widening
from fa_fused.match.quant import Unfusable, match_quant
from fa_fused.match.quant_results import quant_results, static_scale
from fa_fused.match.scale_formula import clamp_bounds
from fa_kernels.quant.op import QUANTIZE
from fa_kernels.quant.scheme import QuantScheme


class LoneQuant(NamedTuple):
    """Quantizes ``x`` as ``[rows, width]``."""

    x: fx.Node
    width: int
    scheme: QuantScheme
    scale_or_bound: fx.Node | None
    is_only_use: bool  # of x
    # From a quant node's codes and scales: what takes the place of each node that others read.
    results: Callable[[fx.Node, fx.Node], dict[fx.Node, fx.Node]]
    codes: fx.Node | None = None  # None for a call of `quantize_fp8`, which Inductor cannot fuse
    backend: str = "auto"


def match_lone_quant(builder: Builder, node: fx.Node, may_guard: bool) -> LoneQuant | None:
    """None for a cast that scales nothing. ``may_guard``: a symbolic width may be made static."""
    if node.target is QUANTIZE:
        return _called(node)
    x = _scaled_tensor(node)
    if x is None:
        return None
    x = behind_views(x)[-1]
    if dtype(x) not in MODEL_DTYPES or 0 in shape(x):
        raise NoMatch("its input is empty, or not bfloat16, float16 or float32")
    if may_guard:
        torch_private.specialize(value(x).shape[-1])
    layout, miss = (
        layouts.row_major(shape(x)),
        NoMatch("its width is dynamic; mark that dimension as static"),
    )
    for width in _widths(x):
        try:
            quant = match_quant(x, layout, width, node)
        except Unfusable as error:
            miss = error
            continue
        if quant is None:
            break
        results = functools.partial(quant_results, builder, quant)
        scale = static_scale(builder, quant)
        return LoneQuant(x, width, quant.scheme, scale, quant.is_only_use, results, node)
    raise miss


def _called(node: fx.Node) -> LoneQuant:
    given = arguments(node)
    if given["producer"] or not shape(given["x"])[1].is_Integer:
        raise NoMatch
    chain = behind_views(given["x"])

    def results(*outputs: fx.Node) -> dict[fx.Node, fx.Node]:
        return {item: outputs[item.args[1]] for item in node.users if item.args[1] != 2}  # type: ignore[index]

    width, scheme = int(shape(given["x"])[1]), QuantScheme.parse(given["scheme"])
    if width == 0 or not node.users:
        raise NoMatch
    is_only_use = all(len(each.users) == 1 for each in chain)
    return LoneQuant(
        chain[-1], width, scheme, given["given"], is_only_use, results, backend=given["backend"]
    )


def _scaled_tensor(codes: fx.Node) -> fx.Node | None:
    node = source(codes)
    while known_op(node) not in ("mul", "div"):
        clamped = [x for x in node.all_input_nodes if clamp_bounds(node, x)]
        if not (clamped or is_view(node) or is_float_cast(node)):
            return None
        node = clamped[0] if clamped else source(node)
    operands = node.args[: 2 if known_op(node) == "mul" else 1]
    whole = [x for x in operands if is_tensor(x) and shape(x) == shape(node)]  # type: ignore[arg-type]
    return whole[0] if whole and shape(node) else None  # type: ignore[return-value]


def behind_views(node: fx.Node) -> list[fx.Node]:
    """``node``, and each tensor before it that holds the same values in the same order."""
    chain = [node]
    while keeps_order(node) or before_widening(node) is not node:
        chain.append(node := source(node))
    return chain


def _widths(x: fx.Node) -> Iterator[int]:
    """A token is the last dimension, or several of the last."""
    sizes = shape(x)
    for count in range(1, len(sizes) + 1):
        if (width := sympy.prod(sizes[-count:])).is_Integer:
            yield int(width)
