"""Gives our quant nodes the work of vLLM's that comes just before them."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

import torch
from torch import fx

from fa_fused.common.config import Settings
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import (
    arguments,
    aten,
    dtype,
    keeps_order,
    maker_of,
    results_of,
    shape,
    source,
)
from fa_fused.match.linear import behind_reshapes
from fa_fused.match.producers import weight_and_offset
from fa_fused.passes.lowering import lower_quants
from fa_fused.vllm.nodes import name_of
from fa_kernels.quant.op import QUANTIZE
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.quant.spec import LANE_GROUPS, WIDEST_ROW

_NORMS = "vllm_ir.rms_norm.default", "vllm_ir.fused_add_rms_norm.default"
_TENSORS = "x", "given", "other", "weight", "gate", "shift", "prefix"


def lower_quants_and_norms(builder: Builder, settings: Settings) -> list[str]:
    sites = lower_quants(builder, settings)
    if builder.has_added:
        builder.finish()
    for node in builder.graph.find_nodes(op="call_function", target=QUANTIZE):
        builder.anchor, given = node, arguments(node)
        _undo_reciprocal(builder, given)
        _take_rows_of_use(builder, node, given)
        results = {item: item.args[1] for item in node.users}
        results |= dict.fromkeys(_take_norm(builder, given), 2)
        fused = builder.call_anew(QUANTIZE, *[given.pop(name) for name in _TENSORS], **given)
        builder.replace(
            {old: builder.reshape(builder.item(fused, n), shape(old)) for old, n in results.items()}  # type: ignore[arg-type]
        )
    return [f"quant left to Inductor, as {x.reason}" for x in sites if x.backend == "inductor"]


def _undo_reciprocal(builder: Builder, given: dict[str, Any]) -> None:
    """vLLM multiplies by the reciprocal of a static scale, which would take a launch of its own."""
    scheme = QuantScheme.parse(given["scheme"])
    if (
        scheme.inverse
        and (scale := behind_reshapes(given["given"])).target is aten.reciprocal.default
    ):
        given["given"] = builder.cast(source(scale), torch.float32)
        given["scheme"] = str(dataclasses.replace(scheme, inverse=False))


def _take_rows_of_use(builder: Builder, quant: fx.Node, given: dict[str, Any]) -> None:
    """One scale for all fits any shape, so attention's output was matched by head, not by token."""
    if given["producer"] or QuantScheme.parse(given["scheme"]).granularity in ("token", "group"):
        return
    users = results_of(quant, 0)
    while len(users) == 1 and (users[0].target is operator.getitem or keeps_order(users[0])):
        if len(shape(codes := users[0])) == 2:
            given["x"] = builder.reshape(given["x"], shape(codes))
        users = list(codes.users)


def _take_norm(builder: Builder, given: dict[str, Any]) -> list[fx.Node]:
    """vLLM's norms are still ops of their own here. Returns the nodes of their residual sum."""
    normed, rows = given["x"], shape(given["x"])
    while keeps_order(normed) and len(normed.users) == 1:
        normed = source(normed)
    norm = maker_of(normed, 0) or normed
    if name_of(norm) not in _NORMS or len(normed.users) != 1 or given["producer"]:
        return []
    of_norm = arguments(norm)
    x, other = of_norm["x"], of_norm.get("x_residual")
    weight, offset = weight_and_offset(of_norm["weight"])
    if not (
        of_norm["variance_size"] is None
        and shape(x)[-1] == rows[1] <= WIDEST_ROW
        and QuantScheme.parse(given["scheme"]).group_size in (0, *LANE_GROUPS)
        and (other is None or (shape(other), dtype(other)) == (shape(x), dtype(x)))
        and (weight is None or shape(weight) == rows[1:])
    ):
        return []
    given |= {"x": builder.reshape(x, rows), "other": other and builder.reshape(other, rows)}
    given |= {"weight": weight, "weight_offset": offset}
    given |= {"producer": "rms_norm", "eps": of_norm["epsilon"]}
    return results_of(norm, 1) if other else []
