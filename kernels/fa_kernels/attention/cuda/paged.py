"""Launches paged_decode.cu, or paged_prefill.cu and the kernels that prepare for it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fa_kernels.attention import schedule as plan
from fa_kernels.attention.cuda import decode, prefill
from fa_kernels.attention.spec import AttentionCall, AttentionOutputs, PagedInputs
from fa_kernels.attention.triton.merge import PagedResults
from fa_kernels.common.strides import head_stride, vectorizable
from fa_kernels.quant.cuda.steps import as_float32
from fa_kernels.runtime.cuda_launch import launch
from fa_kernels.runtime.tensor_map import TensorMap

_LAYOUT_CONSTANTS = (
    "KV_HEADS",
    "GROUP",
    "PAGE",
    "DIM",
    "PADDED",
    "V_TILE",
    "STAGES",
    "SCALES_MASKED_KEYS",
    "LEAST_SLOTS",
)


def paged_attention(
    call: AttentionCall, inputs: PagedInputs, launch_plan: plan.DecodePlan
) -> AttentionOutputs:
    inputs = inputs._replace(q=vectorizable(inputs.q))
    return (_decode if call.q_len == 1 else _prefill)(call, inputs, launch_plan)


def _decode(
    call: AttentionCall, inputs: PagedInputs, launch_plan: plan.DecodePlan
) -> AttentionOutputs:
    assert call.paging is not None
    results = PagedResults(call, inputs, launch_plan.splits, decode.QUANT_GROUPS)
    decode.launch_decode(
        "paged_decode",
        call,
        launch_plan,
        results.partials,
        {"PAGE": call.paging.page_size},
        **_length_params(call, inputs),
        **_table_params(inputs),
        **_cache_params(inputs),
        **_attention_params(call, inputs, results.outputs),
    )
    return results.finish()


def _prefill(
    call: AttentionCall, inputs: PagedInputs, launch_plan: plan.DecodePlan
) -> AttentionOutputs:
    assert call.paging and call.target
    results = PagedResults(call, inputs, 1, prefill.QUANT_GROUPS)
    run = math.gcd(call.paging.page_size, 32)
    constants = prefill.consumer_constants(call, results.fused) | {
        "PAGE": call.paging.page_size,
        "RUN": run,
        "GATHERS": plan.can_gather(call),
        "LEAST_SLOTS": plan.least_slots(),
    }
    layout = {name: constants[name] for name in _LAYOUT_CONSTANTS}
    order = _sorted_row_tiles(call, inputs, layout)
    slots = _gathered_tiles(call, inputs, layout)
    launch(
        "paged_prefill",
        constants,
        min(launch_plan.row_tiles * call.kv_heads, call.target.multiprocessors),
        constants["THREADS"],
        constants["SHARED_BYTES"],
        overlaps=True,
        **_item_params(call, inputs),
        **_table_params(inputs),
        **_attention_params(call, inputs, results.outputs),
        order=order,
        slots=slots,
        k=TensorMap(inputs.k_cache, run),
        v=TensorMap(inputs.v_cache, run),
    )
    return results.finish()


def _sorted_row_tiles(
    call: AttentionCall, inputs: PagedInputs, layout: dict[str, Any]
) -> Tensor | None:
    if not plan.sorts_row_tiles(call):
        return None
    items, threads = _item_params(call, inputs), plan.MOST_SORTED_ROW_TILES
    order = inputs.q.new_empty(items["row_tiles"], dtype=torch.int32)
    blocks = plan.ceil_div(32 * items["row_tiles"], threads)
    launch(
        "paged_order",
        layout | {"THREADS": threads},
        blocks,
        threads,
        overlaps=True,
        **items,
        order=order,
    )
    return order


def _gathered_tiles(
    call: AttentionCall, inputs: PagedInputs, layout: dict[str, Any]
) -> Tensor | None:
    count, slot_bytes = plan.gathered_shape(call)
    if not count:
        return None
    items = _item_params(call, inputs)
    slots = inputs.q.new_empty((count, slot_bytes), dtype=torch.uint8)
    launch(
        "paged_gather",
        layout | {"SLOT_BYTES": slot_bytes},
        items["row_tiles"] * call.kv_heads,
        plan.HOPPER_KEYS,
        overlaps=True,
        **items,
        **_table_params(inputs),
        **_cache_params(inputs),
        slots=slots,
    )
    return slots


def _item_params(call: AttentionCall, inputs: PagedInputs) -> dict[str, Any]:
    assert call.paging is not None and inputs.cu_seqlens_q is not None
    unit = inputs.cu_seqlens_q.element_size()
    return _length_params(call, inputs) | {
        "cu_seqlens": inputs.cu_seqlens_q,
        "cu_stride": inputs.cu_seqlens_q.stride(0) * unit,
        "cu_unit": unit,
        "batch": call.batch,
        "tokens": call.paging.tokens,
        "row_tiles": plan.paged_row_tiles(call, plan.HOPPER_ROWS),
    }


def _length_params(call: AttentionCall, inputs: PagedInputs) -> dict[str, Any]:
    assert call.paging is not None and call.kv_len is not None
    unit = inputs.seq_lens.element_size()
    return {
        "seq_lens": inputs.seq_lens,
        "lens_stride": inputs.seq_lens.stride(0) * unit,
        "lens_unit": unit,
        "capacity": call.kv_len,
        "window": min(call.paging.window or call.kv_len, call.kv_len),
    }


def _table_params(inputs: PagedInputs) -> dict[str, Any]:
    unit = inputs.block_tables.element_size()
    return {
        "tables": inputs.block_tables,
        "table_strides": [stride * unit for stride in inputs.block_tables.stride()],
        "table_unit": unit,
        "pages": inputs.k_cache.shape[0],
    }


def _cache_params(inputs: PagedInputs) -> dict[str, Any]:
    return {"k": inputs.k_cache, "v": inputs.v_cache, "cache_strides": inputs.k_cache.stride()[:3]}


def _attention_params(
    call: AttentionCall, inputs: PagedInputs, outputs: AttentionOutputs
) -> dict[str, Any]:
    names = "q_scale", "k_scale", "v_scale", "sinks"
    by_head = {name: as_float32(getattr(inputs, name)) for name in names}
    return {
        "q": inputs.q,
        **by_head,
        "static_scale": as_float32(inputs.out_scale),
        "out": outputs.out,
        "out_scales": outputs.scales,
        "q_strides": inputs.q.stride()[:2],
        "head_strides": [head_stride(tensor) for tensor in by_head.values()],
        "scale": call.scale,
        "softcap": call.softcap or 0.0,
    }
