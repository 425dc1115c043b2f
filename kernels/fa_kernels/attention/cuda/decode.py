"""Launches the kernels made of decode.cuh, and plans the one for an FP8 cache."""

from __future__ import annotations

import math
from typing import Any

from fa_kernels.attention.epilogue import Destination
from fa_kernels.attention.schedule import Schedule, piece_count, prefill_tiling
from fa_kernels.attention.spec import AttentionSpec, DenseInputs, Outputs
from fa_kernels.attention.triton.mask_summary import summary_strides
from fa_kernels.common.layout import as_float32, broadcast_strides, ceil_div, vectorizable
from fa_kernels.quant.cuda.steps import quant_constants
from fa_kernels.runtime.cuda_launch import launch
from fa_kernels.runtime.nvrtc import Constants
from fa_kernels.runtime.plan import Plan

QUANT_GROUPS = (0, 8, 16, 32, 64, 128, 256)  # that the kernel can finish; 0 is a static scale
_PADDING_FLOATS = 6  # beside each row of a warp's sums: 4 against bank conflicts, and 2 statistics
_MOST_PREFETCHED_BYTES = 2 << 20  # of K. Its empty part is read too.
# Under PDL the kernel inherits the small L1 of a matmul before it, and then reads a fifth slower.
_MOST_BYTES_UNDER_PDL = 16 << 20


def launch_decode(
    plan: Plan,
    source: str,
    spec: AttentionSpec,
    schedule: Schedule,
    to: Destination,
    own_constants: Constants,
    **params: Any,
) -> Outputs:
    tiling, splits = schedule[:2]
    constants = {
        # The quant is compiled in even if the keys are split, so that one binary serves both cases.
        **quant_constants(to.quant, spec.dtype),
        **own_constants,
        "KV_HEADS": spec.kv_heads,
        "GROUP": spec.group,
        "DIM": spec.head_dim,
        "ROWS": tiling.rows,
        "CHUNKS": tiling.keys // 16,
        "WARPS": tiling.warps,
        "BLOCKS": tiling.blocks,
        "FP8_QUERY": spec.quantizes_query,
        "SOFTCAP": spec.softcap is not None,
    }
    sums, stats, spans = to.partials or (None, None, None)
    pieces = piece_count(spec.batch, splits, schedule.by_length)
    launch(
        plan,
        source,
        constants,
        ceil_div(spec.group, tiling.rows) * spec.kv_heads * pieces,
        32 * tiling.warps,
        tiling.warps * min(spec.group, tiling.rows) * (spec.head_dim + _PADDING_FLOATS) * 4,
        partial_sums=sums,
        partial_stats=stats,
        spans=spans,
        batch=spec.batch,
        splits=splits,
        pieces=pieces,
        **params,
    )
    return to.finish()


def attend(plan: Plan, spec: AttentionSpec, inputs: DenseInputs, schedule: Schedule) -> Outputs:
    q, listed, centres = inputs.q, prefill_tiling(spec), vectorizable(plan, inputs.k_centre)
    k, v, k_scales, v_scales = (
        x if x.is_contiguous() and not x.misalignment else plan.copy(x) for x in inputs[1:5]
    )
    to = Destination(plan, spec, inputs, QUANT_GROUPS, schedule.splits)
    return launch_decode(
        plan,
        "attention/cuda/fp8_cache_decode.cu",
        spec,
        schedule,
        to,
        {"SUMMARY_KEYS": listed.keys},
        pdl=k.numel() <= _MOST_BYTES_UNDER_PDL,
        q=q,
        k=k,
        v=v,
        k_scales=k_scales,
        v_scales=v_scales,
        centres=centres,
        bounds=inputs.bounds,
        summary=inputs.tiles,
        key_mask=inputs.key_mask,
        static_scale=as_float32(plan, inputs.out_scale),
        out=to.outputs.out,
        out_scales=to.outputs.scales,
        q_strides=q.stride()[:2],
        centre_strides=broadcast_strides(centres, 4)[:3],
        bounds_strides=broadcast_strides(inputs.bounds, 3)[::2],
        summary_stride=summary_strides(inputs.mask, listed.rows, listed.keys)[0],
        key_mask_stride=broadcast_strides(inputs.key_mask, 2)[0],
        kv_len=k.shape[2],
        end=1 if spec.mask.causal else k.shape[2],
        prefetched_keys=math.prod(k.shape[:3]) if k.numel() <= _MOST_PREFETCHED_BYTES else 0,
        scale=spec.scale,
        softcap=0.0,
    )
