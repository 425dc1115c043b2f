"""Moves the quant of a few rows, with its residual add and norm, into the linear that reads it."""

from __future__ import annotations

import contextlib
import dataclasses

import torch
from torch import fx

from fa_fused.common.report import LinearSite
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import NoMatch, arguments, keeps_order, maker_of, results_of, shape, value
from fa_fused.match.linear import behind_reshapes
from fa_fused.passes.linears import SITES
from fa_fused.passes.lowering import is_plain_quant
from fa_kernels.linear.op import LINEAR
from fa_kernels.linear.profit import gains_by_quantizing
from fa_kernels.linear.spec import BLOCK, LinearInputs
from fa_kernels.quant.op import QUANTIZE
from fa_kernels.quant.scheme import QuantScheme

QUANT_OPTIONS = ("scheme", "producer", "eps", "weight_offset", "rounds")


def fuse_linear_quants(builder: Builder, sites: list[LinearSite]) -> list[LinearSite]:
    sites = list(sites)
    for node in [node for node in builder.graph.nodes if SITES in node.meta]:
        with contextlib.suppress(NoMatch):
            name = _fuse(builder, node, _own_quant(node))
            for index in node.meta[SITES]:
                fused_with = (name, *sites[index].fused_with)
                sites[index] = dataclasses.replace(sites[index], fused_with=fused_with)
    return sites


def _own_quant(node: fx.Node) -> fx.Node:
    """The quant node whose codes and scales only ``node`` reads, if it can take its work."""
    inputs, by_block = LinearInputs.from_flat(*node.args), node.kwargs["by_block"]
    codes = behind_reshapes(inputs.x)
    quant = maker_of(codes, 0)
    if node.kwargs["backend"] != "cuda" or quant is None or quant.target is not QUANTIZE:
        raise NoMatch
    given, (rows, depth) = arguments(quant), shape(inputs.x)
    if given["backend"] != "cuda" or given["producer"] not in (None, "rms_norm"):
        raise NoMatch
    if not is_plain_quant(quant):
        raise NoMatch
    if shape(codes) != (rows, depth) or not (rows.is_Integer and depth.is_Integer):
        raise NoMatch
    scheme, scales = QuantScheme.parse(given["scheme"]), behind_reshapes(inputs.x_scale)
    fits = {
        "static": not by_block,
        "tensor": not by_block and rows == 1,
        "token": not by_block,
        "group": by_block and scheme.group_size == BLOCK,
    }
    has_scales = scheme.is_static or maker_of(scales, 1) is quant
    is_own = all(maker_of(item, 2) or only_feeds(item, node) for item in quant.users)
    if not (
        fits[scheme.granularity] and has_scales and is_own and scheme.dtype == torch.float8_e4m3fn
    ):
        raise NoMatch
    if not gains_by_quantizing(int(rows), int(depth)):
        raise NoMatch
    return quant


def only_feeds(node: fx.Node, linear: fx.Node) -> bool:
    """And only as its input, or as that input's scale."""
    return node not in linear.args[2:] and all(
        user is linear or (keeps_order(user) and only_feeds(user, linear)) for user in node.users
    )


def _fuse(builder: Builder, node: fx.Node, quant: fx.Node) -> str:
    given, inputs = arguments(quant), LinearInputs.from_flat(*node.args)
    x_scale = inputs.x_scale if QuantScheme.parse(given["scheme"]).is_static else None
    inputs = LinearInputs(given["x"], x_scale, inputs.weights, *quant.args[1:4])
    builder.anchor = node
    options = {name: given[name] for name in QUANT_OPTIONS}
    fused = builder.call_anew(LINEAR, *inputs.flat(), **node.kwargs, **options)
    fused.meta[SITES] = node.meta[SITES]
    results = {item: builder.item(fused, item.args[1]) for item in node.users}  # type: ignore[arg-type]
    if given["other"]:
        results |= dict.fromkeys(results_of(quant, 2), builder.item(fused, len(value(node))))
    builder.replace(results)
    steps = ["add"] * bool(given["other"]) + [given["producer"]] * bool(given["producer"])
    return " + ".join([*steps, "quant"])
