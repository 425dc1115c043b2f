"""Matches an FP8 matmul, and the gated activation of two."""

from __future__ import annotations

from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from fa_fused.common import torch_private
from fa_fused.common.checks import MODEL_DTYPES
from fa_fused.graph import fusability
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import (
    NoMatch,
    arguments,
    aten,
    dtype,
    expression,
    is_float_cast,
    keeps_order,
    known_size,
    shape,
    source,
    value,
)
from fa_fused.match.producers import match_activation
from fa_kernels.linear.spec import BLOCK, Weight
from fa_kernels.quant.scheme import FP8_DTYPES

# By torch's `ScalingType`, of the input and of the weight.
_RECIPES = {(0, 0): "tensor", (1, 1): "row", (4, 5): "block"}
_OTHER_SCALES = "its scales are not fp32 ones by tensor, by row, or by 1 x 128 and 128 x 128"


class Matmul(NamedTuple):
    """The operands are as in `LinearInputs`."""

    result: fx.Node
    x: fx.Node
    x_scale: fx.Node
    weight: Weight
    by_block: bool
    fast_accum: bool


def match_matmul(builder: Builder, node: fx.Node, may_guard: bool) -> Matmul:
    """``node`` is one of `SCALED_MMS`. ``may_guard``: a symbolic weight may be made static."""
    given = arguments(node)
    x, codes, bias = given["self"], given["mat2"], given["bias"]
    if dtype(x) not in FP8_DTYPES or dtype(codes) not in FP8_DTYPES:
        raise NoMatch("its operands are not e4m3 or e5m2")
    if dtype(node) not in MODEL_DTYPES or given.get("scale_result"):
        raise NoMatch("its result is scaled, or not bfloat16, float16 or float32")
    if given.get("contraction_dim"):
        raise NoMatch("it names the dimensions to contract")
    for size in value(codes).shape if may_guard else ():
        torch_private.specialize(size)
    if 0 in shape(codes) or not _has_dense_rows(codes := _transposed(builder, codes)):
        raise NoMatch("its weight is empty, or not stored by output channel")
    if bias and (dtype(bias) not in MODEL_DTYPES or _count(bias) != shape(codes)[0]):
        raise NoMatch("its bias is not one number for each output channel")
    x_scale, scale, form = _scales(given, shape(x)[0], *shape(codes))
    if any(value(each).device != value(x).device for each in (codes, x_scale, scale, bias or x)):
        raise NoMatch("its tensors are on several devices")
    result, x, x_scale = _without_padding(node, x, x_scale)
    x_scale, scale = _before_copies(x_scale), _before_copies(scale)
    if form != "block":
        x_scale, scale = _as_matrix(builder, x_scale), _as_matrix(builder, scale)
    weight = Weight(
        codes, _transposed(builder, scale), bias and builder.reshape(bias, [_count(bias)])
    )
    return Matmul(result, x, x_scale, weight, form == "block", bool(given["use_fast_accum"]))


def _scales(
    given: dict[str, Any], rows: sympy.Expr, width: sympy.Expr, depth: sympy.Expr
) -> tuple[fx.Node, fx.Node, str]:
    a, b, forms = given["scale_a"], given["scale_b"], list(_RECIPES.values())
    if "recipe_a" in given:
        recipes = (*given["recipe_a"], *given["recipe_b"])
        if len(a) != 1 or len(b) != 1 or any([*given["swizzle_a"], *given["swizzle_b"]]):
            raise NoMatch(_OTHER_SCALES)
        a, b, forms = a[0], b[0], [_RECIPES[recipes]] if recipes in _RECIPES else []
    pieces, blocks = (sympy.ceiling(size / BLOCK) for size in (depth, width))
    fits = {
        "tensor": _count(a) == _count(b) == 1,
        "row": (shape(a), shape(b)) == ((rows, 1), (1, width)),
        "block": shape(a)[:-1] == (rows,)
        and known_size(shape(a)[-1]) in (pieces, None)  # torch has checked a symbolic one
        and shape(b) in ((pieces, blocks), (sympy.ceiling(pieces / 4) * 4, blocks)),
    }
    form = next((form for form in forms if fits[form]), None)
    if form is None and not (width.is_Integer and depth.is_Integer):
        raise NoMatch("its weight has block scales and a dynamic size; mark that as static")
    if form is None or not dtype(a) == dtype(b) == torch.float32:
        raise NoMatch(_OTHER_SCALES)
    return a, b, form


def _count(node: fx.Node) -> sympy.Expr:
    return sympy.prod(shape(node), sympy.Integer(1))


def _has_dense_rows(node: fx.Node) -> bool:
    return bool(expression(value(node).stride(1)) == 1)


def _is_transpose(node: fx.Node) -> bool:
    return node.target is aten.permute.default and list(arguments(node)["dims"]) == [1, 0]


def _transposed(builder: Builder, node: fx.Node) -> fx.Node:
    if _is_transpose(node):
        return source(node)
    return node if shape(node) == (1, 1) else builder.permute(node, [1, 0])


def _as_matrix(builder: Builder, scale: fx.Node) -> fx.Node:
    """One number stands for all, also where torch wanted it repeated."""
    if scale.target is aten.expand.default and _count(source(scale)) == 1:
        scale = source(scale)
    return builder.reshape(scale, [sympy.Integer(1)] * 2) if _count(scale) == 1 else scale


def _without_padding(node: fx.Node, x: fx.Node, x_scale: fx.Node) -> tuple[fx.Node, ...]:
    """cuBLAS takes block scales only for multiples of 4 rows, so callers add some and drop them."""
    kept = node
    if len(node.users) == 1 and (user := next(iter(node.users))).target is aten.slice.Tensor:
        given = arguments(user)
        kept = user if (given["dim"], given["start"] or 0, given["step"]) == (0, 0, 1) else node
    rows = shape(kept)[0]
    codes, scales = _before_copies(x, rows), _before_copies(x_scale, rows)
    is_whole = shape(codes)[0] == rows and shape(scales)[:1] == (rows,) and _has_dense_rows(codes)
    return (kept, codes, scales) if is_whole else (node, x, x_scale)


def _before_copies(node: fx.Node, rows: sympy.Expr | None = None) -> fx.Node:
    """The earliest tensor that holds the same matrix, or the first ``rows`` of it."""
    found, is_transposed = node, False
    while True:
        if _is_transpose(node):
            is_transposed = not is_transposed
        elif node.target is aten.constant_pad_nd.default:
            adds_rows = list(arguments(node)["pad"][:-1]) == [0, 0, 0] and not is_transposed
            if not adds_rows or shape(source(node))[0] != rows:
                return found
        elif node.target not in (aten.clone.default, aten.view.dtype):
            return found
        if dtype(source(node)).itemsize != dtype(node).itemsize:
            return found
        node = source(node)
        if not is_transposed and dtype(node) == dtype(found):
            found = node


class Gate(NamedTuple):
    """``result`` is ``activation(gate) * up``."""

    result: fx.Node
    activation: str
    gate: Matmul
    up: Matmul


def match_gate(gate: Matmul, up: Matmul) -> Gate | None:
    """Only if nothing else uses the two."""
    result = up.result
    while len(result.users) == 1:
        result = next(iter(result.users))
        if not (keeps_order(result) or is_float_cast(result)):
            break
    if len(result.users) == 1 and is_float_cast(cast := next(iter(result.users))):
        result = result if dtype(result) == dtype(up.result) else cast
    made = match_activation(result) if result.op == "call_function" else None
    if not made or not made.other or not dtype(result) == dtype(made.x) == dtype(up.result):
        return None
    both = [gate.result, up.result]
    if [behind_reshapes(made.x), behind_reshapes(made.other)] != [*map(behind_reshapes, both)]:
        return None
    if shape(gate.result) != shape(up.result):
        return None
    if not fusability.is_closed(fusability.between(both, result, []) | {*both}, result):
        return None
    return Gate(result, made.producer.kind, gate, up)


def behind_reshapes(node: fx.Node) -> fx.Node:
    while keeps_order(node):
        node = source(node)
    return node
