"""Launches prefill.cu: dense 8-bit prefill on Hopper."""

from __future__ import annotations

from typing import Any

from fa_kernels.attention.cuda.tiles import Tiles, quantized_tiles
from fa_kernels.attention.epilogue import Destination
from fa_kernels.attention.numerics import has_half_scores, scales_masked_keys
from fa_kernels.attention.schedule import CUDA_ROWS, Schedule, Tiling, heads_in_l2, prefill_tiling
from fa_kernels.attention.spec import AttentionSpec, DenseInputs, Outputs
from fa_kernels.attention.triton.lse import with_centres_restored
from fa_kernels.attention.triton.mask_summary import summary_strides
from fa_kernels.common.layout import (
    as_float32,
    broadcast_strides,
    ceil_div,
    head_stride,
    padded_dim,
)
from fa_kernels.quant.cuda.steps import quant_constants
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.cuda_launch import launch
from fa_kernels.runtime.plan import Plan

_ITEM_BYTES, _OTHER_BYTES = 4624, 2 << 10  # of a `Stream`: an item; its steps, barriers and padding
QUANT_GROUPS = (0, 16, 32, 64, 128)  # that the kernel can finish; 0 is a static scale


def consumer_constants(
    spec: AttentionSpec, tiling: Tiling, quant: QuantScheme | None
) -> dict[str, Any]:
    """What prefill_stream.cuh and prefill_consumer.cuh need, for either kind of cache."""
    padded, v_tile = padded_dim(spec.head_dim), min(padded_dim(spec.value_dim), 128)
    stages = tiling.stages
    # For paged values, or for dense queries. Wider ones have no room.
    staging = 2 * padded if padded <= 128 else 0
    rows_of_128 = 2 * padded + stages * (padded + v_tile + 8) + staging
    rows_of_128 += 4 * stages * scales_masked_keys(spec)
    # An item is in use until a step into the next one. With fp16 scores, that one's queries are in
    # registers by then, so their two slots serve three items. Paged producers would spill for it.
    items = 3 if has_half_scores(spec) and not spec.is_paged else 2
    return {
        **quant_constants(quant, spec.dtype),
        "THREADS": 32 * tiling.warps,
        "Code": spec.query_dtype,
        "KV_HEADS": spec.kv_heads,
        "GROUP": spec.group,
        "DIM": spec.head_dim,
        "V_DIM": spec.value_dim,
        "PADDED": padded,
        "V_TILE": v_tile,
        "STAGES": stages,
        "ITEMS": items,
        "SHARED_BYTES": 128 * rows_of_128 + items * _ITEM_BYTES + _OTHER_BYTES,
        "STAGES_QUERIES": bool(staging) and not spec.is_paged,
        "ROTATES": not spec.is_paged,
        "HALF_SCORES": has_half_scores(spec),
        "SCALES_MASKED_KEYS": scales_masked_keys(spec),
        "DENSE_MASK": spec.mask.kind == "bool",
        "BLOCK_MASK": spec.mask.has_blocks,
        "RETURNS_LSE": spec.epilogue.returns_lse,
        "SOFTCAP": spec.softcap is not None,
        "SINKS": spec.has_sinks,
    }


def attend(plan: Plan, spec: AttentionSpec, inputs: DenseInputs, schedule: Schedule) -> Outputs:
    return attend_to_tiles(plan, spec, inputs, schedule, quantized_tiles(plan, spec, inputs))


def attend_to_tiles(
    plan: Plan, spec: AttentionSpec, inputs: DenseInputs, schedule: Schedule, tiles: Tiles
) -> Outputs:
    to = Destination(plan, spec, inputs, QUANT_GROUPS)
    batch, heads, q_len, _ = inputs.q.shape
    listed, v_padded = prefill_tiling(spec), padded_dim(spec.value_dim)
    constants = consumer_constants(spec, schedule.tiling, to.quant) | {
        "V_PADDED": v_padded,
        "CAUSAL": spec.mask.causal,
        "SUMMARY_ROWS": listed.rows,
    }
    items = batch * heads * ceil_div(q_len, CUDA_ROWS) * v_padded // constants["V_TILE"]
    launch(
        plan,
        "attention/cuda/prefill.cu",
        constants,
        min(items, spec.gpu.multiprocessors),
        constants["THREADS"],
        constants["SHARED_BYTES"],
        q=inputs.q,
        k=tiles.k,
        v=tiles.v,
        k_scales=tiles.k_scales,
        v_scales=tiles.v_scales,
        masked_k=tiles.masked_k,
        masked_scales=tiles.masked_scales,
        bounds=inputs.bounds,
        block_states=inputs.blocks,
        block_bounds=inputs.block_bounds,
        mask=inputs.mask,
        summary=inputs.tiles,
        key_mask=inputs.key_mask,
        sinks=inputs.sinks,
        static_scale=as_float32(plan, inputs.out_scale),
        out=to.outputs.out,
        out_scales=to.outputs.scales,
        lse=to.outputs.lse,
        item_counter=tiles.item_counter,
        q_strides=broadcast_strides(inputs.q, 4)[:3],
        bounds_strides=broadcast_strides(inputs.bounds, 3),
        blocks_strides=broadcast_strides(inputs.blocks, 4),
        block_bounds_strides=broadcast_strides(inputs.block_bounds, 3),
        mask_strides=broadcast_strides(inputs.mask, 4),
        summary_strides=summary_strides(inputs.mask, listed.rows, listed.keys),
        key_mask_stride=broadcast_strides(inputs.key_mask, 2)[0],
        out_strides=broadcast_strides(to.outputs.out, 4)[:3],
        sinks_stride=head_stride(inputs.sinks),
        q_len=q_len,
        kv_len=inputs.k.shape[2],
        flat_kv_heads=batch * spec.kv_heads,
        section=heads_in_l2(spec),
        scale=spec.scale,
        softcap=spec.softcap or 0.0,
    )
    return with_centres_restored(plan, spec, inputs, tiles.centres, to.finish())
