"""Launches paged_decode.cu and paged_prefill.cu."""

from __future__ import annotations

import math
from typing import Any

from fa_kernels.call import AttentionCall, AttentionOutputs, PagedInputs
from fa_kernels.cuda import decode, prefill
from fa_kernels.cuda.launch import launch
from fa_kernels.cuda.quant_steps import as_float32
from fa_kernels.cuda.tensor_map import TensorMap
from fa_kernels.plan import DecodePlan
from fa_kernels.triton.arguments import head_stride, vectorizable
from fa_kernels.triton.merge import PagedResults


def paged_attention(call: AttentionCall, inputs: PagedInputs, plan: DecodePlan) -> AttentionOutputs:
    inputs = inputs._replace(q=vectorizable(inputs.q))
    return (_decode if call.q_len == 1 else _prefill)(call, inputs, plan)


def _decode(call: AttentionCall, inputs: PagedInputs, plan: DecodePlan) -> AttentionOutputs:
    assert call.paging is not None
    results = PagedResults(call, inputs, plan.splits, decode.QUANT_GROUPS)
    decode.launch_decode(
        "paged_decode",
        call,
        plan,
        results.partials,
        {"PAGE": call.paging.page_size},
        **_shared_params(call, inputs, results.outputs),
        k=inputs.k_cache,
        v=inputs.v_cache,
        cache_strides=inputs.k_cache.stride()[:3],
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
        constants["THREADS"],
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
