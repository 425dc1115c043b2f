"""Connects an attention node that quantizes its output to the users of the quant it replaces."""

from __future__ import annotations

import torch
from torch import fx

from fa_fused.graph.builder import Builder
from fa_fused.graph.layout import arrange
from fa_fused.graph.nodes import CONVERT, aten, dtype, value
from fa_fused.match.quant import Quant


def static_scale(builder: Builder, quant: Quant) -> fx.Node | None:
    scale, device = quant.static_scale, value(quant.codes).device
    if scale is None:
        return None
    if isinstance(scale, fx.Node) and value(scale).device == device:
        return builder.cast(scale, torch.float32)
    if isinstance(scale, fx.Node):  # a CPU scalar, which Inductor passes to a kernel by value
        return builder.call(aten.mul.Tensor, builder.full([1], 1.0, torch.float32, device), scale)
    return builder.full([1], float(scale), torch.float32, device)


def quant_results(
    builder: Builder, quant: Quant, codes: fx.Node, scales: fx.Node
) -> dict[fx.Node, fx.Node]:
    """For each node of the old quant that others read, what takes its place."""
    results = {quant.codes: arrange(builder, codes, quant.codes_layout)}
    for holder, (formula, layout) in quant.scales.items():
        held = arrange(builder, scales, layout)
        if formula.inverse:
            held = builder.call(aten.reciprocal.default, held)
        for node in scale_holders(holder):
            results[node] = builder.cast(held, dtype(node))
    return results


def scale_holders(first: fx.Node) -> list[fx.Node]:
    """With its casts: our scale is fp32, and a trip through 16 bits and back costs a launch."""
    return [first, *(user for user in first.users if user.target is CONVERT)]
