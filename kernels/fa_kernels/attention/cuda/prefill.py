"""Launches prefill.cu: dense 8-bit prefill on Hopper."""

from __future__ import annotations

from typing import Any

from fa_kernels.attention.cuda.tiles import Tiles, quantized_tiles
from fa_kernels.attention.epilogue import quantized_output
from fa_kernels.attention.schedule import (
    HOPPER_ROWS,
    ceil_div,
    cuda_prefill_tiling,
    has_half_scores,
    heads_in_l2,
    padded_dim,
    prefill_tiling,
    scales_masked_keys,
)
from fa_kernels.attention.spec import (
    AttentionCall,
    AttentionInputs,
    AttentionOutputs,
    empty_outputs,
)
from fa_kernels.attention.triton.mask_summary import summary_strides
from fa_kernels.attention.triton.merge import scheme_within_head
from fa_kernels.common.strides import broadcast_strides, head_stride, vectorizable
from fa_kernels.quant.cuda.steps import as_float32, quant_constants
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.cuda_launch import launch

_BOOKKEEPING_BYTES = 11 << 10  # the items, steps and barriers of a `Stream`
QUANT_GROUPS = (16, 32, 64, 128)  # those that the epilogue can finish


def consumer_constants(call: AttentionCall, quant: QuantScheme | None) -> dict[str, Any]:
    """What prefill_stream.cuh and prefill_consumer.cuh need, for either kind of cache."""
    padded, v_tile = padded_dim(call.head_dim), min(padded_dim(call.value_dim), 128)
    tiling = cuda_prefill_tiling(call)
    stages = tiling.stages
    rows_of_128 = 2 * padded + stages * (padded + v_tile + 8) + (2 * padded if call.paging else 0)
    rows_of_128 += 4 * stages * scales_masked_keys(call)
    return {
        **quant_constants(quant, call.dtype),
        "THREADS": 32 * tiling.warps,
        "Code": call.query_dtype,
        "KV_HEADS": call.kv_heads,
        "GROUP": call.group,
        "DIM": call.head_dim,
        "V_DIM": call.value_dim,
        "PADDED": padded,
        "V_TILE": v_tile,
        "STAGES": stages,
        "SHARED_BYTES": 128 * rows_of_128 + _BOOKKEEPING_BYTES,
        "ROTATES": call.paging is None,
        "HALF_SCORES": has_half_scores(call),
        "SCALES_MASKED_KEYS": scales_masked_keys(call),
        "DENSE_MASK": call.mask_kind == "bool",
        "SOFTCAP": call.softcap is not None,
        "SINKS": call.has_sinks,
    }


def attention(call: AttentionCall, inputs: AttentionInputs, heads_first: bool) -> AttentionOutputs:
    q, k, v = map(vectorizable, inputs[:3])
    inputs = inputs._replace(q=q, k=k, v=v)
    fused = scheme_within_head(call, QUANT_GROUPS)
    outputs = empty_outputs(q, call.value_dim, fused, heads_first)
    prefill(call, inputs, outputs, fused, quantized_tiles(call, inputs))
    if call.output_quant and not fused:
        return quantized_output(outputs.out, call.output_quant, inputs.out_scale)
    return outputs


def prefill(
    call: AttentionCall,
    inputs: AttentionInputs,
    outputs: AttentionOutputs,
    quant: QuantScheme | None,
    tiles: Tiles,
) -> None:
    assert call.target is not None
    batch, heads, q_len, _ = inputs.q.shape
    listed, v_padded = prefill_tiling(call), padded_dim(call.value_dim)
    constants = consumer_constants(call, quant) | {
        "V_PADDED": v_padded,
        "CAUSAL": call.causal,
        "SUMMARY_ROWS": listed.rows,
    }
    items = batch * heads * ceil_div(q_len, HOPPER_ROWS) * v_padded // constants["V_TILE"]
    launch(
        "prefill",
        constants,
        min(items, call.target.multiprocessors),
        constants["THREADS"],
        constants["SHARED_BYTES"],
        overlaps=True,
        q=inputs.q,
        **tiles._asdict(),
        bounds=inputs.bounds,
        mask=inputs.mask,
        summary=inputs.tiles,
        seen=inputs.seen,
        sinks=inputs.sinks,
        static_scale=as_float32(inputs.out_scale),
        out=outputs.out,
        out_scales=outputs.scales,
        q_strides=broadcast_strides(inputs.q, 4)[:3],
        bounds_strides=broadcast_strides(inputs.bounds, 3),
        mask_strides=broadcast_strides(inputs.mask, 4),
        summary_strides=summary_strides(inputs.mask, listed.rows, listed.keys),
        seen_stride=broadcast_strides(inputs.seen, 2)[0],
        out_strides=broadcast_strides(outputs.out, 4)[:3],
        sinks_stride=head_stride(inputs.sinks),
        q_len=q_len,
        kv_len=inputs.k.shape[2],
        flat_kv_heads=batch * call.kv_heads,
        section=heads_in_l2(call),
        scale=call.scale,
        softcap=call.softcap or 0.0,
    )
