"""Launches the kernels made of decode.cuh, and runs the one for a packed cache."""

from __future__ import annotations

from typing import Any

import torch

from fa_kernels.attention.epilogue import quantized_output
from fa_kernels.attention.schedule import DecodePlan, cuda_plan, prefill_tiling
from fa_kernels.attention.spec import (
    AttentionCall,
    AttentionInputs,
    AttentionOutputs,
    empty_outputs,
)
from fa_kernels.attention.triton.mask_summary import summary_strides
from fa_kernels.attention.triton.merge import (
    Partials,
    empty_partials,
    fused_scheme,
    merge,
    scheme_within_head,
)
from fa_kernels.common.strides import broadcast_strides, vectorizable
from fa_kernels.quant.cuda.steps import as_float32, quant_constants
from fa_kernels.runtime.cuda_launch import launch
from fa_kernels.runtime.nvrtc import Constants

QUANT_GROUPS = (8, 16, 32, 64, 128, 256)
_PADDING_FLOATS = 6  # beside each row of a warp's sums: 4 against bank conflicts, and 2 statistics


def launch_decode(
    name: str,
    call: AttentionCall,
    plan: DecodePlan,
    partials: Partials | None,
    own_constants: Constants,
    **params: Any,
) -> None:
    tiling = plan.tiling
    constants = {
        # Unused when the keys are split, but then one binary serves both cases.
        **quant_constants(scheme_within_head(call, QUANT_GROUPS), call.dtype),
        **own_constants,
        "KV_HEADS": call.kv_heads,
        "GROUP": call.group,
        "DIM": call.head_dim,
        "ROWS": tiling.rows,
        "CHUNKS": tiling.keys // 16,
        "WARPS": tiling.warps,
        "BLOCKS": tiling.blocks,
        "FP8_QUERY": call.quantizes_query,
        "SOFTCAP": call.softcap is not None,
    }
    sums, stats = partials or (None, None)
    launch(
        name,
        constants,
        plan.row_tiles * call.kv_heads * plan.splits,
        32 * tiling.warps,
        tiling.warps * min(call.group, tiling.rows) * (call.head_dim + _PADDING_FLOATS) * 4,
        overlaps=True,
        partial_sums=sums,
        partial_stats=stats,
        splits=plan.splits,
        **params,
    )


def packed_attention(
    call: AttentionCall, inputs: AttentionInputs, heads_first: bool
) -> AttentionOutputs:
    q, plan, listed = vectorizable(inputs.q), cuda_plan(call), prefill_tiling(call)
    k, v, k_scales, v_scales = map(_dense, inputs[1:5])
    assert inputs.k_centre is not None
    centres = vectorizable(inputs.k_centre)
    is_split = plan.splits > 1
    fused = fused_scheme(call, plan.splits) if is_split else scheme_within_head(call, QUANT_GROUPS)
    outputs = empty_outputs(q, call.value_dim, fused, heads_first)
    partials = empty_partials(q, call.value_dim, plan.splits) if is_split else None
    launch_decode(
        "packed_decode",
        call,
        plan,
        partials,
        {"SUMMARY_KEYS": listed.keys},
        q=q,
        k=k,
        v=v,
        k_scales=k_scales,
        v_scales=v_scales,
        centres=centres,
        bounds=inputs.bounds,
        summary=inputs.tiles,
        seen=inputs.seen,
        static_scale=as_float32(inputs.out_scale),
        out=outputs.out,
        out_scales=outputs.scales,
        q_strides=q.stride()[:2],
        centre_strides=broadcast_strides(centres, 4)[:3],
        bounds_strides=broadcast_strides(inputs.bounds, 3)[::2],
        summary_stride=summary_strides(inputs.mask, listed.rows, listed.keys)[0],
        seen_stride=broadcast_strides(inputs.seen, 2)[0],
        kv_len=k.shape[2],
        end=1 if call.causal else k.shape[2],
        scale=call.scale,
        softcap=0.0,
    )
    if partials:
        merge(call, partials, outputs, fused, inputs.out_scale)
    if call.output_quant and not fused:
        return quantized_output(outputs.out, call.output_quant, inputs.out_scale)
    return outputs


def _dense(x: Any) -> torch.Tensor:
    is_dense = x.is_contiguous() and x.data_ptr() % 16 == 0
    return x if is_dense else x.clone(memory_format=torch.contiguous_format)
