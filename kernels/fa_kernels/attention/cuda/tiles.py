"""Launches tiles.cu: dense K and V, in 8 bits, as prefill.cu reads them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_kernels.attention.schedule import (
    HOPPER_KEYS,
    MOST_STATISTICS_CHUNKS,
    ceil_div,
    padded_dim,
    scales_masked_keys,
    statistics_chunks,
)
from fa_kernels.attention.spec import AttentionCall, AttentionInputs
from fa_kernels.attention.triton.centres import key_centres
from fa_kernels.common.strides import broadcast_strides, used_keys
from fa_kernels.runtime.cuda_launch import launch

_THREADS = 256


class Tiles(NamedTuple):
    k: Tensor
    v: Tensor
    k_scales: Tensor
    v_scales: Tensor
    masked_k: Tensor | None = None  # these two if `scales_masked_keys`
    masked_scales: Tensor | None = None


def quantized_tiles(call: AttentionCall, inputs: AttentionInputs) -> Tiles:
    """K and V are `vectorizable`."""
    k, v = inputs.k, inputs.v
    batch, kv_heads, kv_len, _ = k.shape
    heads, tiles, chunks = batch * kv_heads, ceil_div(kv_len, HOPPER_KEYS), statistics_chunks(call)
    padded, v_padded = padded_dim(call.head_dim), padded_dim(call.value_dim)
    statistics = k.new_empty((heads, chunks, padded + v_padded + 1), dtype=torch.float32)
    result = Tiles(
        k.new_empty((heads, tiles, HOPPER_KEYS, padded), dtype=call.query_dtype),
        k.new_empty((heads, tiles, v_padded, HOPPER_KEYS), dtype=torch.float8_e4m3fn),
        k.new_empty((heads, tiles), dtype=torch.float32),
        k.new_empty((heads, v_padded), dtype=torch.float32),
    )
    if scales_masked_keys(call):
        result = result._replace(
            masked_k=k.new_empty(result.k.shape, dtype=call.query_dtype),
            masked_scales=k.new_empty(result.k.shape[:3], dtype=torch.float32),
        )
    constants: dict[str, Any] = {
        "Model": call.dtype,
        "Code": call.query_dtype,
        "KV_HEADS": kv_heads,
        "DIM": call.head_dim,
        "V_DIM": call.value_dim,
        "PADDED": padded,
        "V_PADDED": v_padded,
        "CENTRES": call.centres_keys,
        "HAS_GROUPS": inputs.key_groups is not None,
        "SCALES_MASKED_KEYS": scales_masked_keys(call),
        "MOST_CHUNKS": MOST_STATISTICS_CHUNKS,
    }

    def run(finds_statistics: bool, per_head: int, centres: Tensor | None) -> None:
        launch(
            "tiles",
            constants | {"FINDS_STATISTICS": finds_statistics},
            2 * heads * per_head,
            _THREADS,
            overlaps=True,
            k=k,
            v=v,
            **used_keys(call, inputs)._asdict(),
            statistics=statistics,
            centres=centres,
            groups=inputs.key_groups,
            k_codes=result.k,
            v_codes=result.v,
            k_scales=result.k_scales,
            v_scales=result.v_scales,
            masked_codes=result.masked_k,
            masked_scales=result.masked_scales,
            k_strides=broadcast_strides(k, 4)[:3],
            v_strides=broadcast_strides(v, 4)[:3],
            groups_stride=broadcast_strides(inputs.key_groups, 2)[0],
            chunks=chunks,
            tiles=tiles,
            slots=0 if centres is None else centres.shape[1],
        )

    run(True, chunks, None)
    run(False, tiles, key_centres(call, inputs, statistics))
    return result
