"""Launches paged_decode.cu, or paged_prefill.cu and the kernels that prepare for it."""

from __future__ import annotations

import math
from typing import Any

import torch

from fa_kernels.attention.cuda import decode, prefill
from fa_kernels.attention.cuda.schedule import MOST_SORTED_ROW_TILES, least_gathered_tiles
from fa_kernels.attention.epilogue import Destination
from fa_kernels.attention.numerics import has_half_scores
from fa_kernels.attention.schedule import CUDA_KEYS, CUDA_ROWS, Schedule, row_tiles
from fa_kernels.attention.spec import AttentionSpec, Outputs, PagedInputs
from fa_kernels.common.layout import as_float32, ceil_div, head_stride
from fa_kernels.runtime.cuda_launch import launch
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.tensor_map import TensorMap

# The constants that the kernels ahead of paged_prefill.cu share with it.
_LAYOUT = (
    "KV_HEADS",
    "GROUP",
    "PAGE",
    "DIM",
    "PADDED",
    "V_TILE",
    "STAGES",
    "ITEMS",
    "STAGES_QUERIES",
    "SCALES_MASKED_KEYS",
)
_SLOT_HEADER_BYTES = 128  # of a gathered tile, as in paged_items.cuh


def attend(plan: Plan, spec: AttentionSpec, inputs: PagedInputs, schedule: Schedule) -> Outputs:
    if spec.is_ragged:
        return _prefill(plan, spec, inputs, schedule)
    to = Destination(plan, spec, inputs, decode.QUANT_GROUPS, schedule.splits, schedule.by_length)
    params = _length_params(spec, inputs) | _table_params(inputs) | _cache_params(inputs)
    params |= _attention_params(plan, spec, inputs, to.outputs)
    source, constants = "attention/cuda/paged_decode.cu", {"PAGE": spec.kv.page_size}
    return decode.launch_decode(plan, source, spec, schedule, to, constants, **params)


def _prefill(plan: Plan, spec: AttentionSpec, inputs: PagedInputs, schedule: Schedule) -> Outputs:
    to, run = Destination(plan, spec, inputs, prefill.QUANT_GROUPS), math.gcd(spec.kv.page_size, 32)
    constants = prefill.consumer_constants(spec, schedule.tiling, to.quant) | {
        "PAGE": spec.kv.page_size,
        "RUN": run,
        "GATHERS": has_half_scores(spec),
        "LEAST_SLOTS": least_gathered_tiles(),
    }
    layout = {name: constants[name] for name in (*_LAYOUT, "LEAST_SLOTS")}
    items, tables, order, slots = _item_params(spec, inputs), _table_params(inputs), None, None
    item_count = items["row_tiles"] * spec.kv_heads
    params = _attention_params(plan, spec, inputs, to.outputs)
    if schedule.sorts:
        order, threads = plan.empty([items["row_tiles"]], torch.int32), MOST_SORTED_ROW_TILES
        launch(
            plan, "attention/cuda/paged_order.cu", layout | {"THREADS": threads},
            ceil_div(32 * items["row_tiles"], threads), threads, **items, order=order,
        )  # fmt: skip
    if schedule.gathered_tiles:
        slot_bytes = 2 * spec.head_dim * CUDA_KEYS + _SLOT_HEADER_BYTES
        slots = plan.empty((schedule.gathered_tiles, slot_bytes), torch.uint8)
        launch(
            plan, "attention/cuda/paged_gather.cu", layout | {"SLOT_BYTES": slot_bytes},
            item_count, CUDA_KEYS, **items, **tables, **_cache_params(inputs), slots=slots,
        )  # fmt: skip
    launch(
        plan, "attention/cuda/paged_prefill.cu", constants,
        min(item_count, spec.gpu.multiprocessors), constants["THREADS"], constants["SHARED_BYTES"],
        **items, **tables, **params, order=order, slots=slots,
        k=TensorMap(inputs.k_cache, run, spec.head_dim),
        v=TensorMap(inputs.v_cache, run, spec.head_dim),
    )  # fmt: skip
    return to.finish()


def _item_params(spec: AttentionSpec, inputs: PagedInputs) -> dict[str, Any]:
    unit = inputs.cu_seqlens_q.dtype.itemsize
    return _length_params(spec, inputs) | {
        "cu_seqlens": inputs.cu_seqlens_q,
        "cu_stride": inputs.cu_seqlens_q.strides[0] * unit,
        "cu_unit": unit,
        "batch": spec.batch,
        "tokens": spec.tokens,
        "row_tiles": row_tiles(spec, CUDA_ROWS),
    }


def _length_params(spec: AttentionSpec, inputs: PagedInputs) -> dict[str, Any]:
    unit = inputs.seq_lens.dtype.itemsize
    return {
        "seq_lens": inputs.seq_lens,
        "lens_stride": inputs.seq_lens.strides[0] * unit,
        "lens_unit": unit,
        "capacity": spec.kv.length,
        "window": spec.window,
    }


def _table_params(inputs: PagedInputs) -> dict[str, Any]:
    unit = inputs.block_tables.dtype.itemsize
    return {
        "tables": inputs.block_tables,
        "table_strides": [stride * unit for stride in inputs.block_tables.stride()],
        "table_unit": unit,
        "pages": inputs.k_cache.shape[0],
    }


def _cache_params(inputs: PagedInputs) -> dict[str, Any]:
    return {"k": inputs.k_cache, "v": inputs.v_cache, "cache_strides": inputs.k_cache.stride()[:3]}


def _attention_params(
    plan: Plan, spec: AttentionSpec, inputs: PagedInputs, outputs: Outputs
) -> dict[str, Any]:
    names = "q_scale", "k_scale", "v_scale", "sinks"
    by_head = {name: as_float32(plan, getattr(inputs, name)) for name in names}
    return {
        "q": inputs.q,
        **by_head,
        "static_scale": as_float32(plan, inputs.out_scale),
        "out": outputs.out,
        "out_scales": outputs.scales,
        "q_strides": inputs.q.stride()[:2],
        "head_strides": [head_stride(tensor) for tensor in by_head.values()],
        "scale": spec.scale,
        "softcap": spec.softcap or 0.0,
    }
