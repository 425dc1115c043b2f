"""Launches tiles.cu: dense K and V, in 8 bits, as prefill.cu reads them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from fa_kernels.attention.numerics import (
    STEADY_RANGE,
    has_half_scores,
    mean_step,
    scales_masked_keys,
)
from fa_kernels.attention.schedule import CUDA_KEYS, MOST_STATISTICS_CHUNKS, statistics_chunks
from fa_kernels.attention.spec import AttentionSpec, DenseInputs
from fa_kernels.attention.triton.centres import key_centres, used_keys
from fa_kernels.common.layout import broadcast_strides, ceil_div, padded_dim, vectorizable
from fa_kernels.common.pdl import starts_early
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.cuda_launch import launch
from fa_kernels.runtime.plan import Plan

_THREADS = 256


class Tiles(NamedTuple):
    k: Buffer
    v: Buffer
    k_scales: Buffer
    v_scales: Buffer
    item_counter: Buffer  # of prefill_queue.cuh. Zeroing it here saves a launch
    masked_k: Buffer | None = None  # this and its scales exist only if `scales_masked_keys`
    masked_scales: Buffer | None = None
    centres: Buffer | None = None


def quantized_tiles(plan: Plan, spec: AttentionSpec, inputs: DenseInputs) -> Tiles:
    k, v = vectorizable(plan, inputs.k), vectorizable(plan, inputs.v)
    batch, kv_heads, kv_len, _ = k.shape
    heads, tiles, chunks = batch * kv_heads, ceil_div(kv_len, CUDA_KEYS), statistics_chunks(spec)
    padded, v_padded = padded_dim(spec.head_dim), padded_dim(spec.value_dim)
    statistics = plan.empty((heads, chunks, padded + v_padded + 1), torch.float32)
    result = Tiles(
        plan.empty((heads, tiles, CUDA_KEYS, padded), spec.query_dtype),
        plan.empty((heads, tiles, v_padded, CUDA_KEYS), torch.float8_e4m3fn),
        plan.empty((heads, tiles), torch.float32),
        plan.empty((heads, v_padded), torch.float32),
        plan.empty((1,), torch.int32),
    )
    if scales_masked_keys(spec):
        result = result._replace(
            masked_k=plan.empty(result.k.shape, spec.query_dtype),
            masked_scales=plan.empty(result.k.shape[:3], torch.float32),
        )
    constants: dict[str, Any] = {
        "Model": spec.dtype,
        "Code": spec.query_dtype,
        "KV_HEADS": kv_heads,
        "DIM": spec.head_dim,
        "V_DIM": spec.value_dim,
        "PADDED": padded,
        "V_PADDED": v_padded,
        "CENTRES": spec.centres_keys,
        "HAS_GROUPS": inputs.key_groups is not None,
        "SCALES_MASKED_KEYS": scales_masked_keys(spec),
        "STEADY_RANGE": STEADY_RANGE if has_half_scores(spec) else 0,
        "MOST_CHUNKS": MOST_STATISTICS_CHUNKS,
    }

    def run(finds_statistics: bool, per_head: int, centres: Buffer | None) -> None:
        launch(
            plan,
            "attention/cuda/tiles.cu",
            constants | {"FINDS_STATISTICS": finds_statistics},
            2 * heads * per_head,
            _THREADS,
            pdl=not finds_statistics or starts_early(k, v),
            k=k,
            v=v,
            **used_keys(spec, inputs)._asdict(),
            statistics=statistics,
            centres=centres,
            groups=inputs.key_groups,
            k_codes=result.k,
            v_codes=result.v,
            k_scales=result.k_scales,
            v_scales=result.v_scales,
            masked_codes=result.masked_k,
            masked_scales=result.masked_scales,
            item_counter=result.item_counter,
            k_strides=broadcast_strides(k, 4)[:3],
            v_strides=broadcast_strides(v, 4)[:3],
            groups_stride=broadcast_strides(inputs.key_groups, 2)[0],
            chunks=chunks,
            tiles=tiles,
            mean_step=mean_step(spec),
            slots=0 if centres is None else centres.shape[1],
        )

    run(True, chunks, None)
    centres = key_centres(plan, spec, inputs._replace(k=k), statistics)
    run(False, tiles, centres)
    return result._replace(centres=centres)
