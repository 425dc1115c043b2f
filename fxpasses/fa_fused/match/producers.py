"""Matches an RMS norm or a gated activation, backwards from its result."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import fx

from fa_fused.graph.nodes import arguments, constant, dtype, is_float_cast, is_tensor, shape, source
from fa_fused.graph.vocabulary import known_op
from fa_fused.match.activations import activation_kind, only_input
from fa_kernels.quant.spec import Producer


@dataclasses.dataclass(frozen=True)
class Produced:
    """The operands are as in `Producer`. ``total`` is the node of a norm's ``x + other``."""

    producer: Producer
    x: fx.Node
    other: fx.Node | None = None
    weight: fx.Node | None = None
    total: fx.Node | None = None


def before_widening(node: Any) -> fx.Node:
    while is_float_cast(node) and dtype(node).itemsize > dtype(source(node)).itemsize:
        node = source(node)
    return node


def _before_casts(node: Any) -> Any:
    while is_tensor(node) and is_float_cast(node):
        node = source(node)
    return node


def _operands(node: Any, name: str) -> list[tuple[Any, Any]]:
    """Both orders of the operands, if ``node`` is that commutative op."""
    return [node.args, node.args[::-1]] if known_op(node) == name else []


def match_norm(result: fx.Node) -> Produced | None:
    """An RMS norm over the last dimension, with or without a weight."""
    node = _before_casts(result)
    candidates: list[tuple[Any, Any]] = [(None, node), *_operands(node, "mul")]
    for weight, normed in candidates:
        if not (found := _unweighted_norm(_before_casts(normed))):
            continue
        x, eps = found
        weight, offset = weight_and_offset(weight)
        is_by_channel = is_tensor(weight) and shape(weight) == shape(x)[-1:]
        is_by_channel = is_by_channel and dtype(weight).is_floating_point
        if shape(x) == shape(result) and (is_by_channel or normed is node):
            return Produced(Producer("rms_norm", eps, offset), x, weight=weight)
    return None


def weight_and_offset(node: Any) -> tuple[Any, float]:
    """Gemma adds 1 to its weight."""
    if not is_tensor(node):
        return node, 0.0
    node = before_widening(node)
    for weight, number in _operands(node, "add"):
        if (offset := constant(number)) is not None and is_tensor(weight):
            return before_widening(weight), float(offset)
    return node, 0.0


def _unweighted_norm(node: Any) -> tuple[fx.Node, float] | None:
    quotients = [(*pair, "rsqrt") for pair in _operands(node, "mul")]
    quotients += [(*pair, "sqrt") for pair in _operands(node, "div")[:1]]
    for x, root, name in quotients:
        root = _before_casts(root)
        if not (is_tensor(x) and is_tensor(root) and known_op(root) == name):
            continue
        x = before_widening(x)
        for mean, eps in _operands(source(root), "add"):
            if (eps := constant(eps)) is not None and _is_mean_square(_before_casts(mean), x):
                return x, float(eps)
    return None


def _is_mean_square(mean: Any, x: fx.Node) -> bool:
    if known_op(mean) != "mean":
        return False
    given, square = arguments(mean), _before_casts(source(mean))
    if not given.get("keepdim") or list(given["dim"] or ()) not in ([-1], [len(shape(x)) - 1]):
        return False
    is_power = known_op(square) == "pow" and constant(square.args[1]) == 2
    factors = square.args[:1] if is_power else square.args if known_op(square) == "mul" else [None]
    return all(is_tensor(factor) and before_widening(factor) is x for factor in factors)


def with_residual(norm: Produced) -> Produced:
    """The same norm, with the sum that it is taken of, if that is one."""
    total = norm.x
    for a, b in _operands(total, "add")[:1]:
        if all(
            is_tensor(x) and (shape(x), dtype(x)) == (shape(total), dtype(total)) for x in (a, b)
        ):
            return dataclasses.replace(norm, x=a, other=b, total=total)
    return norm


def match_activation(result: fx.Node) -> Produced | None:
    """SiLU or GELU, alone or times another tensor."""
    node = _before_casts(result)
    for gated, other in [(node, None), *_operands(node, "mul")]:
        x = only_input(gated) if is_tensor(gated) else None
        if x is None or shape(x) != shape(result) or not (kind := activation_kind(gated, x)):
            continue
        if other is None:
            return Produced(Producer(kind), x)
        other = before_widening(other) if is_tensor(other) else None
        if other is not None and (shape(other), dtype(other)) == (shape(x), dtype(x)):
            return Produced(Producer(kind), x, other)
    return None
