"""Moves a residual add into the linear before it, where that saves a launch or a pass."""

from __future__ import annotations

import contextlib
import dataclasses
import math

import torch
from torch import fx

from fa_fused.common.report import LinearSite
from fa_fused.graph import fusability
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import (
    NoMatch,
    aten,
    dtype,
    is_float_cast,
    is_tensor,
    maker_of,
    shape,
    source,
    value,
)
from fa_fused.match.linear import behind_reshapes
from fa_fused.match.producers import Produced, with_residual
from fa_fused.passes.linears import SITES
from fa_kernels.linear.cuda import gemm
from fa_kernels.linear.op import LINEAR
from fa_kernels.linear.spec import LinearInputs, Weight, describe
from fa_kernels.quant.spec import Producer

LEAST_LARGE_BYTES = 32 << 20  # a smaller product stays in the L2 cache until it is added


def fuse_linear_residuals(builder: Builder, sites: list[LinearSite]) -> list[LinearSite]:
    """For the adds that no quant has taken, and that would be launches of their own."""
    sites = list(sites)
    for add in builder.graph.find_nodes(op="call_function", target=aten.add.Tensor):
        for product, residual in (add.args, add.args[::-1]) if _is_lone_add(add) else ():
            with contextlib.suppress(NoMatch):
                _fuse(builder, sites, add, _own_result(product), residual)
                break
    return sites


def fuse_large_residuals(builder: Builder, sites: list[LinearSite]) -> list[LinearSite]:
    """Before the quants take their adds: a large product is then never written or read."""
    sites = list(sites)
    for add in builder.graph.find_nodes(op="call_function", target=aten.add.Tensor):
        user = next(iter(add.users), add)
        is_narrowed = len(add.users) == 1 and is_float_cast(user) and dtype(add) == torch.float32
        total = user if is_narrowed else add
        terms = with_residual(Produced(Producer("rms_norm"), total))
        if terms.other is None:
            continue
        pair = terms.other, terms.x  # only the first can be gated
        for product, residual in [pair] if terms.gate else [pair, pair[::-1]]:
            with contextlib.suppress(NoMatch):
                result = _own_result(product)
                between = fusability.between([product], total, []) - {total} | {product}
                is_own = all(len(node.users) == 1 for node in between)
                if is_own and _is_large(source(result)) and fusability.is_in_memory(residual):
                    _fuse(builder, sites, total, result, residual, terms.gate)
                    break
    return sites


def _is_large(linear: fx.Node) -> bool:
    (result,) = value(linear)
    if linear.kwargs["backend"] != "cuda" or linear.kwargs["activation"]:
        return False
    inputs = LinearInputs.from_flat(*fx.map_arg(linear.args, value))
    if not all(isinstance(size, int) for size in (*inputs.x.shape, *result.shape)):
        return False
    options = {name: linear.kwargs[name] for name in ("dtype", "by_block", "fast_accum")}
    return gemm.takes(describe(inputs, **options)) and result.nbytes >= LEAST_LARGE_BYTES


def _is_lone_add(add: fx.Node) -> bool:
    """Of two tensors like itself, which Inductor could fuse with nothing."""
    if len(add.args) != 2 or add.kwargs.get("alpha", 1) != 1 or not all(map(is_tensor, add.args)):
        return False
    kinds = {(shape(x), dtype(x), value(x).device) for x in (add, *add.all_input_nodes)}
    is_stored = all(map(fusability.is_in_memory, add.all_input_nodes))
    return len(kinds) == 1 and is_stored and fusability.is_read_from_memory(add)


def _own_result(product: fx.Node) -> fx.Node:
    """The one result of a linear node, if ``product`` is that and its only use."""
    result = behind_reshapes(product)
    if (linear := maker_of(result, 0)) is None:
        raise NoMatch
    if len(linear.meta.get(SITES, ())) != 1 or linear.kwargs["backend"] == "triton":
        raise NoMatch
    path = fusability.between([result], product, []) | {result}
    if any(len(node.users) != 1 for node in path) or len(value(linear)) != 1:
        raise NoMatch
    return result


def _fuse(
    builder: Builder,
    sites: list[LinearSite],
    add: fx.Node,
    result: fx.Node,
    residual: fx.Node,
    gate: fx.Node | None = None,
) -> None:
    """The residual has to exist already, so that the linear stays where it is."""
    linear = source(result)
    if linear.args[-1] is not None or not fusability.origin(residual) < linear:
        raise NoMatch
    if not value(residual).is_contiguous() or not value(add).is_contiguous():
        raise NoMatch
    builder.anchor, inputs = linear, LinearInputs.from_flat(*linear.args)
    if gate:
        inputs = inputs._replace(weights=(_gated(builder, inputs.weights[0], gate),))
    inputs = inputs._replace(residual=builder.reshape(residual, shape(result)))
    fused = builder.call_anew(LINEAR, *inputs.flat(), **linear.kwargs)
    fused.meta[SITES] = linear.meta[SITES]
    builder.replace({add: builder.reshape(builder.item(fused, 0), shape(add))})
    (index,) = fused.meta[SITES]
    fused_with = (*sites[index].fused_with, "gated residual add" if gate else "residual add")
    sites[index] = dataclasses.replace(sites[index], fused_with=fused_with)


def _gated(builder: Builder, weight: Weight, gate: fx.Node) -> Weight:
    """A gate that all rows share is a factor of each channel's scale and bias."""
    width = shape(weight.codes)[0]
    is_shared = math.prod(shape(gate)) == shape(gate)[-1] == width
    if not is_shared or not fusability.origin(gate) < builder.anchor:
        raise NoMatch
    row = builder.reshape(builder.cast(gate, torch.float32), [width])
    scale = builder.call(aten.mul.Tensor, weight.scale, builder.reshape(row, [width, 1]))
    bias = weight.bias and builder.call(aten.mul.Tensor, row, weight.bias)
    return Weight(weight.codes, scale, bias)
