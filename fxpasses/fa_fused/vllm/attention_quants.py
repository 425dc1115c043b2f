"""Moves a dynamic FP8 quant into the vLLM attention op before it, where a graph holds both."""

from __future__ import annotations

from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from fa_fused.common.config import Settings
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import (
    NoMatch,
    arguments,
    aten,
    dtype,
    keeps_order,
    results_of,
    shape,
    value,
)
from fa_fused.vllm.nodes import name_of
from fa_fused.vllm.schemes import FLOOR, token_shape_of
from fa_kernels.quant.op import QUANTIZE
from fa_kernels.quant.scheme import QuantScheme

_ATTENTION = "vllm.unified_attention_with_output.default"


class _Quant(NamedTuple):
    x: fx.Node
    scheme: QuantScheme
    codes: list[fx.Node]
    scales: list[fx.Node]


def fuse_attention_quants(builder: Builder, settings: Settings) -> list[str]:
    outcomes = []
    for node in [node for node in builder.graph.nodes if name_of(node) == _ATTENTION]:
        try:
            outcomes.append(f"attention + {_fuse(builder, node, settings)} quant")
        except NoMatch as miss:
            outcomes.append(f"attention without its quant, as {miss}")
    return outcomes


def _fuse(builder: Builder, node: fx.Node, settings: Settings) -> str:
    given: dict[str, Any] = dict(node.kwargs)
    if given.get("output_scale") or given.get("output_block_scale"):
        return "static"  # by vLLM's own pass
    if not settings.fuse_output_quant:
        raise NoMatch("fuse_output_quant is off")
    quant, out = _quant_after(node), given["output"]
    tokens, heads, dim = shape(out)
    if shape(quant.x) != (tokens, heads * dim) or not (heads * dim).is_Integer:
        raise NoMatch("the quant is not over a token's heads")
    if (of_token := token_shape_of(quant.scheme, int(heads * dim))) is None:
        raise NoMatch("its scheme is not vLLM's by token or by group")

    def empty(sizes: Any, kind: torch.dtype) -> fx.Node:
        sizes, device = builder.sizes(sizes), value(out).device
        return builder.call_anew(aten.empty.memory_format, sizes, dtype=kind, device=device)

    builder.anchor = node
    given["output"] = empty(shape(out), quant.scheme.dtype)
    given["output_block_scale"] = empty([tokens, *map(sympy.Integer, of_token)], torch.float32)
    fused = builder.call_anew(node.target, *node.args, **given)  # type: ignore[arg-type]
    builder.replace(
        {
            old: builder.with_strides_of(builder.reshape(builder.item(fused, n), shape(old)), old)
            for n, results in ((1, quant.codes), (2, quant.scales))
            for old in results
        }
    )
    return quant.scheme.granularity


def _quant_after(attention: fx.Node) -> _Quant:
    users = results_of(attention, 1)
    while len(users) == 1 and (keeps_order(users[0]) or attention in users[0].args):
        users = list((last := users[0]).users)
    quant = _as_quant(users[0]) if len(users) == 1 else None
    if quant is None or quant.x is not last:
        raise NoMatch("its only use is not an FP8 quant that we know")
    if {dtype(x) for x in quant.codes} != {quant.scheme.dtype}:
        raise NoMatch("its codes are not e4m3")
    return quant


def _as_quant(node: fx.Node) -> _Quant | None:
    """Of our quant node, or of one of vLLM's quant kernels."""
    given: Any = node.kwargs
    if node.target is QUANTIZE and not (given := arguments(node))["producer"]:
        scheme = QuantScheme.parse(given["scheme"])
        results = results_of(node, 0), results_of(node, 1)
        return None if given["given"] else _Quant(given["x"], scheme, *results)
    if name_of(node) == "_C.dynamic_per_token_scaled_fp8_quant.default" and not given["scale_ub"]:
        scheme = QuantScheme("token", scale_min=FLOOR)
    elif name_of(node) == "_C.per_token_group_fp8_quant.default" and _is_plain(given):
        scheme = QuantScheme("group", group_size=given["group_size"], scale_min=given["eps"] / 448)
    else:
        return None
    return _Quant(given["input"], scheme, results_of(node, 1), results_of(node, 2))


def _is_plain(given: dict[str, Any]) -> bool:
    """DeepGEMM's scales are powers of two, or have padded columns."""
    is_whole_range = (given["fp8_min"], given["fp8_max"]) == (-448, 448)
    return is_whole_range and not (given["scale_ue8m0"] or given["dummy_is_tma_aligned"])
