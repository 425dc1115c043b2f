"""Matches the steps of a quant's producer, backwards from its result."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import fx

from fa_fused.common.checks import MODEL_DTYPES
from fa_fused.graph.nodes import (
    arguments,
    constant,
    dtype,
    is_float_cast,
    is_tensor,
    maker_of,
    shape,
    source,
)
from fa_fused.graph.vocabulary import known_op
from fa_fused.match.activations import activation_kind, only_input
from fa_kernels.quant.spec import PREFIX_STEP, Producer


@dataclasses.dataclass(frozen=True)
class Produced:
    """The operands are as in `Producer`. ``total`` is the node of the sum under a norm."""

    producer: Producer
    x: fx.Node
    other: fx.Node | None = None
    weight: fx.Node | None = None
    total: fx.Node | None = None
    gate: fx.Node | None = None
    shift: fx.Node | None = None
    prefix: fx.Node | None = None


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


def match_modulated_norm(result: fx.Node) -> Produced | None:
    """An RMS norm or a LayerNorm, whose weight and shift may differ from sample to sample."""
    node = _before_casts(result)
    for shift, scaled in [(None, node), *_operands(node, "add")]:
        scaled = _before_casts(scaled)
        for weight, normed in [(None, scaled), *_operands(scaled, "mul")]:
            normed = _before_casts(normed)
            rms, layer = _unweighted_norm(normed), _unweighted_layer_norm(normed)
            if not (found := rms or layer) or shape(found[0]) != shape(result):
                continue
            weight, offset = weight_and_offset(weight)
            shift = before_widening(shift) if is_tensor(shift) else shift
            if all(x is None or _is_by_run(x, result) for x in (weight, shift)):
                producer = Producer("rms_norm" if rms else "layer_norm", found[1], offset)
                return Produced(producer, found[0], weight=weight, shift=shift)
    return None


def _is_by_run(operand: Any, x: fx.Node) -> bool:
    """Whether it has a row of channels for each run of rows of ``x``, as for each sample."""
    if not is_tensor(operand) or dtype(operand) not in MODEL_DTYPES:
        return False
    *own, width = (1,) * (len(shape(x)) - len(shape(operand))) + shape(operand)
    while own and own[-1] == 1:
        own.pop()
    return (*own, width) == (*shape(x)[: len(own)], shape(x)[-1])


def _unweighted_layer_norm(node: Any) -> tuple[fx.Node, float] | None:
    for centred, root in _operands(node, "mul"):
        if known_op(centred) != "sub" or known_op(root) != "rsqrt":
            continue
        wide, mean = centred.args
        for variance, eps in _operands(source(root), "add"):
            if (eps := constant(eps)) is not None and _are_moments(variance, mean, wide):
                return before_widening(wide), float(eps)
    return None


def _are_moments(variance: Any, mean: Any, x: Any) -> bool:
    if not all(is_tensor(each) for each in (variance, mean, x)):
        return False
    both = maker_of(mean, 1)
    if both is None or known_op(both) != "var_mean" or maker_of(variance, 0) is not both:
        return False
    given = arguments(both)
    is_of_x = before_widening(source(both)) is before_widening(x)
    return is_of_x and given["correction"] == 0 and _is_over_rows(given, x)


def _is_over_rows(given: dict[str, Any], x: fx.Node) -> bool:
    return bool(given.get("keepdim")) and list(given["dim"] or ()) in ([-1], [len(shape(x)) - 1])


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
    if not _is_over_rows(given, x):
        return False
    is_power = known_op(square) == "pow" and constant(square.args[1]) == 2
    factors = square.args[:1] if is_power else square.args if known_op(square) == "mul" else [None]
    return all(is_tensor(factor) and before_widening(factor) is x for factor in factors)


def with_residual(norm: Produced) -> Produced:
    """The same norm, with the sum that it is taken of, if that is one. One term may be gated."""
    total = norm.x

    def like_total(x: Any) -> fx.Node | None:
        x = x if not is_tensor(x) or dtype(x) == dtype(total) else before_widening(x)
        return x if is_tensor(x) and (shape(x), dtype(x)) == (shape(total), dtype(total)) else None

    # The sum may be taken in a wider dtype, and then rounded once.
    is_narrowed = is_float_cast(total) and dtype(source(total)) == torch.float32
    pairs = _operands(source(total) if is_narrowed else total, "add")
    for a, b in pairs:
        for other, gate in _operands(b, "mul"):
            x, other = like_total(a), like_total(other)
            if x and other and _is_by_run(gate, total):
                gate = before_widening(gate)
                return dataclasses.replace(norm, x=x, other=other, gate=gate, total=total)
    for a, b in pairs[:1]:
        if (x := like_total(a)) and (other := like_total(b)):
            return dataclasses.replace(norm, x=x, other=other, total=total)
    return norm


def match_concat(result: fx.Node) -> Produced | None:
    """Some channels as they are, and then an activation's."""
    if known_op(result) != "cat":
        return None
    given, rank = arguments(result), len(shape(result))
    if len(given["tensors"]) != 2 or given["dim"] % rank != rank - 1:
        return None
    prefix, activated = given["tensors"]
    made = match_activation(activated)
    if not made or {dtype(x) for x in (prefix, activated, made.x)} != {dtype(result)}:
        return None
    is_whole = len(shape(prefix)) == len(shape(activated)) == rank  # cat skips an empty 1-D tensor
    width = shape(prefix)[-1]
    fits = is_whole and width.is_Integer and width > 0 and width % PREFIX_STEP == 0
    return dataclasses.replace(made, prefix=prefix) if fits else None


def match_activation(result: fx.Node) -> Produced | None:
    """SiLU, GELU or a sigmoid, alone or times another tensor."""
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
