"""Launches paged_decode.cu and paged_prefill.cu."""

from __future__ import annotations

import math
from typing import Any

from fa_kernels.call import AttentionCall, AttentionOutputs, PagedInputs
from fa_kernels.cuda import prefill
from fa_kernels.cuda.launch import launch
from fa_kernels.cuda.quant_steps import as_float32, quant_constants
from fa_kernels.cuda.tensor_map import TensorMap
from fa_kernels.plan import DecodePlan
from fa_kernels.triton.arguments import head_stride, vectorizable
from fa_kernels.triton.merge import PagedResults, scheme_within_head

_DECODE_QUANT_GROUPS = (8, 16, 32, 64, 128, 256)
_PADDING_FLOATS = 6  # beside each row of a warp's sums: 4 against bank conflicts, and 2 statistics


def paged_attention(call: AttentionCall, inputs: PagedInputs, plan: DecodePlan) -> AttentionOutputs:
    inputs = inputs._replace(q=vectorizable(inputs.q))
    return (_decode if call.q_len == 1 else _prefill)(call, inputs, plan)


def _decode(call: AttentionCall, inputs: PagedInputs, plan: DecodePlan) -> AttentionOutputs:
    assert call.paging is not None
    tiling = plan.tiling
    results = PagedResults(call, inputs, plan.splits, _DECODE_QUANT_GROUPS)
    constants = {
        # Unused when the keys are split, but then one binary serves both cases.
        **quant_constants(scheme_within_head(call, _DECODE_QUANT_GROUPS), call.dtype),
        "KV_HEADS": call.kv_heads,
        "GROUP": call.group,
        "DIM": call.head_dim,
        "PAGE": call.paging.page_size,
        "ROWS": tiling.rows,
        "CHUNKS": tiling.keys // 16,
        "WARPS": tiling.warps,
        "BLOCKS": tiling.blocks,
        "FP8_QUERY": call.quantizes_query,
        "SOFTCAP": call.softcap is not None,
    }
    sums, stats = results.partials or (None, None)
    launch(
        "paged_decode",
        constants,
        plan.row_tiles * call.kv_heads * plan.splits,
        32 * tiling.warps,
        tiling.warps * min(call.group, tiling.rows) * (call.head_dim + _PADDING_FLOATS) * 4,
        overlaps=True,
        **_shared_params(call, inputs, results.outputs),
        k=inputs.k_cache,
        v=inputs.v_cache,
        cache_strides=inputs.k_cache.stride()[:3],
        partial_sums=sums,
        partial_stats=stats,
        splits=plan.splits,
    )
    return results.finish()


def _prefill(call: AttentionCall, inputs: PagedInputs, plan: DecodePlan) -> AttentionOutputs:
    assert call.paging and call.target and inputs.cu_seqlens_q is not None
    results = PagedResults(call, inputs, 1, prefill.QUANT_GROUPS)
    run = math.gcd(call.paging.page_size, 32)
    constants = prefill.consumer_constants(call, results.fused)
    constants |= {"PAGE": call.paging.page_size, "RUN": run}
    unit = inputs.cu_seqlens_q.element_size()
    launch(
        "paged_prefill",
        constants,
        min(plan.row_tiles * call.kv_heads, call.target.multiprocessors),
        prefill.THREADS,
        constants["SHARED_BYTES"],
        **_shared_params(call, inputs, results.outputs),
        k=TensorMap(inputs.k_cache, run),
        v=TensorMap(inputs.v_cache, run),
        cu_seqlens=inputs.cu_seqlens_q,
        cu_stride=inputs.cu_seqlens_q.stride(0) * unit,
        cu_unit=unit,
        batch=call.batch,
        tokens=call.paging.tokens,
        row_tiles=plan.row_tiles,
    )
    return results.finish()


def _shared_params(
    call: AttentionCall, inputs: PagedInputs, outputs: AttentionOutputs
) -> dict[str, Any]:
    assert call.paging is not None and call.kv_len is not None
    q, k, _, tables, seq_lens = inputs[:5]
    names = "q_scale", "k_scale", "v_scale", "sinks"
    by_head = {name: as_float32(getattr(inputs, name)) for name in names}
    return {
        "q": q,
        "tables": tables,
        "seq_lens": seq_lens,
        **by_head,
        "static_scale": as_float32(inputs.out_scale),
        "out": outputs.out,
        "out_scales": outputs.scales,
        "q_strides": q.stride()[:2],
        "table_strides": [stride * tables.element_size() for stride in tables.stride()],
        "lens_stride": seq_lens.stride(0) * seq_lens.element_size(),
        "head_strides": [head_stride(tensor) for tensor in by_head.values()],
        "table_unit": tables.element_size(),
        "lens_unit": seq_lens.element_size(),
        "pages": k.shape[0],
        "capacity": call.kv_len,
        "window": min(call.paging.window or call.kv_len, call.kv_len),
        "scale": call.scale,
        "softcap": call.softcap or 0.0,
    }
