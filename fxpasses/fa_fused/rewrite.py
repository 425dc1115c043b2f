"""Builds the attention node for a routed site, and what takes the place of each old result."""

from __future__ import annotations

import dataclasses

import torch
from torch import fx

from fa_fused.graph import layout as layouts
from fa_fused.graph.builder import Builder, significant_strides
from fa_fused.graph.nodes import aten, dtype, shape, value
from fa_fused.mask_inputs import MaskInputs
from fa_fused.match.key_value import Fp8Cache
from fa_fused.match.quant import Quant
from fa_kernels.ops import ATTENTION, SUMMARIZE_MASK
from fa_kernels.plan import prefill_tiling
from fa_kernels.selection import Route


@dataclasses.dataclass(frozen=True)
class CanonicalSite:
    """One attention in the one form that the rest of the pipeline sees."""

    out: fx.Node
    q: fx.Node
    k: fx.Node  # each head once, in the model dtype
    v: fx.Node
    mask: MaskInputs
    cache: tuple[Fp8Cache, Fp8Cache] | None  # what k and v were dequantized from
    quant: Quant | None


def replacements(
    builder: Builder, site: CanonicalSite, route: Route, emulate: str | None, strict: bool
) -> dict[fx.Node, fx.Node]:
    """Only adds nodes: until the caller swaps them in, the graph computes what it did."""
    call = route.call
    quant = site.quant if call.output_quant else None
    k, k_scale, v, v_scale = site.k, None, site.v, None
    if site.cache and call.has_fp8_cache:
        (k, k_scale), (v, v_scale) = site.cache
    tiles = seen = None
    if site.mask.dense is not None:
        tiling = prefill_tiling(call)
        summary = builder.call(SUMMARIZE_MASK, site.mask.dense, tiling.rows, tiling.keys)
        tiles, seen = builder.item(summary, 0), builder.item(summary, 1)

    node = builder.call(
        ATTENTION,
        *(site.q, k, v, k_scale, v_scale),
        *(site.mask.bounds, site.mask.span, site.mask.dense, tiles, seen),
        _static_scale(builder, quant, value(site.q).device),
        scale=call.scale,
        backend=route.backend,
        query_dtype=call.query_dtype,
        causal=call.causal,
        output_quant=str(quant.scheme) if quant else None,
        heads_first=quant is None and _is_heads_first(site.out),
        emulate=emulate,
        strict=strict,
    )
    out = builder.item(node, 0)
    if quant is None:
        return {site.out: builder.with_strides_of(out, site.out)}

    codes = layouts.arrange(builder, builder.permute(out, [0, 2, 1, 3]), quant.codes_layout)
    results = {quant.codes: codes}
    for holder, (formula, layout) in quant.scales.items():
        scales = layouts.arrange(builder, builder.item(node, 1), layout)
        if formula.inverse:
            scales = builder.call(aten.reciprocal.default, scales)
        results[holder] = builder.cast(scales, dtype(holder))
        # The scale is fp32 already: a trip through 16 bits and back would cost a launch.
        for user in holder.users:
            if user.target is torch.ops.prims.convert_element_type.default:
                results[user] = builder.cast(scales, dtype(user))
    return {old: builder.with_strides_of(new, old) for old, new in results.items()}


def _is_heads_first(out: fx.Node) -> bool:
    sizes = shape(out)
    dense = [dim[0].step for dim in layouts.row_major(sizes) if dim]
    return 1 not in sizes[1:3] and significant_strides(out) == dense


def _static_scale(builder: Builder, quant: Quant | None, device: torch.device) -> fx.Node | None:
    scale = quant.static_scale if quant else None
    if scale is None or (isinstance(scale, fx.Node) and value(scale).device == device):
        return scale
    if isinstance(scale, fx.Node):  # a CPU scalar, which Inductor passes to a kernel by value
        return builder.call(aten.mul.Tensor, builder.full([1], 1.0, torch.float32, device), scale)
    return builder.full([1], float(scale), torch.float32, device)
