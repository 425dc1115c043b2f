"""Brings Q, K and V to 8 bits for the Triton attention kernels.

Layouts, all dense, with lengths padded to whole tiles and head sizes to a power of two:

- Q: ``[batch, heads, queries, dim]``, one scale a row.
- K: ``[batch, kv_heads, keys, dim]``, one scale a tile. K loses a centre first, if that leaves
  softmax as it is, which spends the 8 bits on what differs between keys. If `scales_masked_keys`,
  a second copy has one scale a key.
- V: ``[batch, kv_heads, tiles, dim, keys of a tile]``, one scale a channel. An 8-bit MMA wants
  the summed index innermost, and `mma_key_order` saves the shuffles between the two MMAs.

Q and K are both multiplied by a Hadamard matrix, which keeps q . k and spreads outlier channels.
Keys that no query sees become zeros, and count towards no mean or scale.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fa_kernels.attention.numerics import mean_step, scales_masked_keys
from fa_kernels.attention.schedule import MOST_STATISTICS_CHUNKS, prefill_tiling, statistics_chunks
from fa_kernels.attention.spec import AttentionSpec, DenseInputs
from fa_kernels.attention.triton.centres import key_centres, used_keys
from fa_kernels.attention.triton.steps import key_is_used, key_span
from fa_kernels.common.hadamard import ROTATION_BLOCK
from fa_kernels.common.layout import broadcast_strides, ceil_div, padded_dim
from fa_kernels.common.triton.hadamard import hadamard, rotated
from fa_kernels.common.triton.pdl import wait_for_earlier_kernels
from fa_kernels.quant.triton.steps import finite_or_zero
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.triton_launch import launch


class Quantized(NamedTuple):
    codes: Buffer
    scales: Buffer


class KeysAndValues(NamedTuple):
    keys: Quantized
    values: Any  # a Quantized if ``spec.quantizes_values``, or else None
    masked_keys: Quantized | None
    centres: Buffer | None


@triton.jit
def mma_key_order(x):
    """Reorders the last axis so that an MMA's accumulator is already the next one's operand.

    In each 16 columns, a thread holds columns 2t, 2t+1, 2t+8, 2t+9 of an accumulator, and
    columns 4t..4t+3 of an 8-bit operand. Reordering P and V alike leaves their product as it is.
    """
    x = tl.reshape(x, (x.shape[0], x.shape[1] // 16, 2, 4, 2))
    return tl.reshape(tl.permute(x, (0, 1, 3, 2, 4)), (x.shape[0], x.shape[1] * 16))


@triton.jit
def _scale_for(amax, DTYPE: tl.constexpr):
    LIMIT: tl.constexpr = 127.0 if tl.int8 == DTYPE else 448.0
    return tl.maximum(amax * (1.0 / LIMIT), tl.full(amax.shape, 2.0**-126, tl.float32))


@triton.jit
def _codes(x, scale, DTYPE: tl.constexpr):
    y = x * (1.0 / scale)
    if tl.int8 == DTYPE:
        # Adding 1.5 * 2**23 leaves the nearest integer in the low bits.
        return (y + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        # The cast would saturate an infinity into a plausible number: make it NaN.
        return tl.fma(x, 0.0, y).to(DTYPE)


@triton.jit
def quantized_rows(x, DTYPE: tl.constexpr):
    """8-bit codes and a scale for each row of fp32 ``x``. A row with NaN gets that as its scale."""
    scale = _scale_for(tl.max(tl.abs(x), 1), DTYPE)
    codes = _codes(x, scale[:, None], DTYPE)
    if tl.int8 == DTYPE:
        scale += tl.sum(x * 0.0, 1)
    return codes, scale


@triton.jit
def load_rows(head, stride, first_row, valid_rows, DIM: tl.constexpr, PADDED: tl.constexpr):
    """A tile of one head, with zeros for the rows that are not valid and the padding channels."""
    channels = tl.arange(0, PADDED)[None, :]
    rows = tl.arange(0, valid_rows.shape[0])[:, None]
    pointers = head + tl.cast(first_row, tl.int64) * stride + (rows * stride + channels)
    return tl.load(pointers, mask=valid_rows[:, None] & (channels < DIM), other=0.0)


@triton.jit(do_not_specialize=["q_len", "block_count"])
def query_kernel(
    q, strides, codes, scales, q_len, block_count,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
):  # fmt: skip
    """A program takes many blocks of rows, so that it builds the matrix once."""
    matrix = hadamard(PADDED, q.dtype.element_ty)
    per_head = tl.cdiv(q_len, TILE_ROWS) * (TILE_ROWS // ROWS)
    for block in range(tl.program_id(0), block_count, tl.num_programs(0)):
        head, first_row = tl.cast(block // per_head, tl.int64), block % per_head * ROWS
        source = q + head // HEADS * strides[0] + head % HEADS * strides[1]
        valid_rows = first_row + tl.arange(0, ROWS) < q_len
        x = load_rows(source, strides[2], first_row, valid_rows, DIM, PADDED)
        x8, scale = quantized_rows(rotated(x, matrix), codes.dtype.element_ty)
        first = tl.cast(block, tl.int64) * ROWS
        within = tl.arange(0, ROWS)[:, None] * PADDED + tl.arange(0, PADDED)[None, :]
        tl.store(codes + first * PADDED + within, x8)
        tl.store(scales + first + tl.arange(0, ROWS), scale)


@triton.jit(do_not_specialize=["key_limit", "key_mask_stride", "chunks", "step"])
def statistics_kernel(
    k, k_strides, v, v_strides, span, span_strides, key_mask, key_mask_stride, key_limit,
    stats, chunks, step,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, V_DIM: tl.constexpr,
    V_PADDED: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """For one chunk of one head's keys: the amax of V, and the sum and count of K at that step."""
    wait_for_earlier_kernels(PDL)
    program = tl.program_id(0).to(tl.int64)
    batch, head = program // chunks // KV_HEADS, program // chunks % KV_HEADS
    first, end = key_span(span, span_strides, batch, key_limit)
    if key_mask is not None:
        key_mask += batch * key_mask_stride
    k_sum = tl.zeros((KEYS, PADDED), tl.float32)
    v_amax = tl.zeros((KEYS, V_PADDED), tl.float32)
    count = tl.zeros((KEYS,), tl.float32)
    start = first + tl.program_id(0) % chunks * KEYS
    for row in tl.range(start, end, chunks * KEYS, num_stages=4):
        keys = row + tl.arange(0, KEYS)
        used = key_is_used(keys, first, end, key_mask)
        counts = used & (keys % step == 0)
        count += counts.to(tl.float32)
        k_head = k + batch * k_strides[0] + head * k_strides[1]
        k_tile = load_rows(k_head, k_strides[2], row, counts, DIM, PADDED)
        k_sum += finite_or_zero(k_tile.to(tl.float32))
        if v is not None:
            v_head = v + batch * v_strides[0] + head * v_strides[1]
            v_tile = load_rows(v_head, v_strides[2], row, used, V_DIM, V_PADDED)
            v_amax = tl.maximum(v_amax, tl.abs(finite_or_zero(v_tile.to(tl.float32))))
    stats += program * (PADDED + V_PADDED + 16)
    tl.store(stats + tl.arange(0, PADDED), tl.sum(k_sum, 0))
    tl.store(stats + PADDED + tl.arange(0, V_PADDED), tl.max(v_amax, 0))
    tl.store(stats + PADDED + V_PADDED, tl.sum(count, 0))


@triton.jit
def _store_tile(codes, x):
    rows, columns = tl.arange(0, x.shape[0])[:, None], tl.arange(0, x.shape[1])[None, :]
    tl.store(codes + rows * x.shape[1] + columns, x)


@triton.jit
def _centred(x, used, centres, key_groups):
    channels = tl.arange(0, x.shape[1])[None, :]
    if key_groups is not None:
        centres += tl.load(key_groups, mask=used, other=0).to(tl.int64)[:, None] * x.shape[1]
    return tl.where(used[:, None], x.to(tl.float32) - tl.load(centres + channels), 0.0)


@triton.jit
def _store_key_tile(x, tile, codes, scales, masked_codes, masked_scales):
    KEYS: tl.constexpr = x.shape[0]
    PADDED: tl.constexpr = x.shape[1]
    DTYPE: tl.constexpr = codes.dtype.element_ty
    x = rotated(x.to(tl.bfloat16), hadamard(PADDED, tl.bfloat16))
    scale = _scale_for(tl.max(tl.abs(finite_or_zero(x))), DTYPE)
    _store_tile(codes + tile * (KEYS * PADDED), _codes(x, scale, DTYPE))
    if tl.int8 == DTYPE:
        scale += tl.sum(x * 0.0)  # INT8 has no NaN, so the scale carries it
    tl.store(scales + tile, scale)
    if masked_codes is not None:
        by_key, key_scales = quantized_rows(x, DTYPE)
        _store_tile(masked_codes + tile * (KEYS * PADDED), by_key)
        tl.store(masked_scales + tile * KEYS + tl.arange(0, KEYS), key_scales)


@triton.jit
def _store_value_tile(x, maxima, has_chunk, codes, scales, writes_scales):
    channels = tl.arange(0, x.shape[1])
    amax = tl.max(tl.load(maxima + channels[None, :], mask=has_chunk, other=0.0), 0)
    scale = _scale_for(amax, tl.float8e4nv)
    tl.store(scales + channels, scale, mask=writes_scales)
    x8 = _codes(x.to(tl.float32), scale[None, :], tl.float8e4nv)
    _store_tile(codes, mma_key_order(tl.trans(x8)))


@triton.jit(
    do_not_specialize=["key_limit", "key_mask_stride", "chunks", "slots", "groups_stride", "tiles"]
)
def key_value_kernel(
    k, k_strides, v, v_strides, span, span_strides, key_mask, key_mask_stride, key_limit,
    stats, chunks, centres, slots, groups, groups_stride,
    k_codes, k_scales, v_codes, v_scales, masked_codes, masked_scales, tiles,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, V_DIM: tl.constexpr,
    V_PADDED: tl.constexpr, KEYS: tl.constexpr, CHUNKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One tile of K, or in the grid's second row one of V."""
    wait_for_earlier_kernels(PDL)
    program = tl.program_id(0).to(tl.int64)
    flat_head, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    batch, head = flat_head // KV_HEADS, flat_head % KV_HEADS
    first, end = key_span(span, span_strides, batch, key_limit)
    if key_mask is not None:
        key_mask += batch * key_mask_stride
    # Attention reads no tile outside the span. The first tile also writes V's scales.
    if (tile == 0) | ((tile * KEYS < end) & ((tile + 1) * KEYS > first)):
        keys = tile * KEYS + tl.arange(0, KEYS)
        used = key_is_used(keys, first, end, key_mask)
        if tl.program_id(1) == 0:
            k_head = k + batch * k_strides[0] + head * k_strides[1]
            x = load_rows(k_head, k_strides[2], tile * KEYS, used, DIM, PADDED)
            if centres is not None:
                key_groups = None if groups is None else groups + batch * groups_stride + keys
                centred = _centred(x, used, centres + flat_head * slots * PADDED, key_groups)
                x = centred.to(tl.bfloat16)
            _store_key_tile(x, program, k_codes, k_scales, masked_codes, masked_scales)
        elif v is not None:
            v_head = v + batch * v_strides[0] + head * v_strides[1]
            chunk = tl.arange(0, CHUNKS)[:, None]
            parts = stats + (flat_head * chunks + chunk) * (PADDED + V_PADDED + 16)
            _store_value_tile(
                load_rows(v_head, v_strides[2], tile * KEYS, used, V_DIM, V_PADDED),
                parts + PADDED, chunk < chunks,
                v_codes + program * (KEYS * V_PADDED), v_scales + flat_head * V_PADDED, tile == 0,
            )  # fmt: skip


def quantize_queries(plan: Plan, spec: AttentionSpec, q: Buffer, tile_rows: int) -> Quantized:
    batch, heads, q_len, dim = q.shape
    shape = (batch, heads, ceil_div(q_len, tile_rows) * tile_rows, padded_dim(dim))
    result = Quantized(plan.empty(shape, spec.query_dtype), plan.empty(shape[:3], torch.float32))
    rows = 32 if dim > ROTATION_BLOCK else 64
    blocks = result.scales.numel() // rows
    launch(
        plan, query_kernel, (min(blocks, 2 * spec.gpu.multiprocessors),),
        q, broadcast_strides(q, 4)[:3], *result, q_len, blocks,
        HEADS=heads, DIM=dim, PADDED=shape[3], ROWS=rows, TILE_ROWS=tile_rows, num_stages=3,
    )  # fmt: skip
    return result


def quantize_keys_and_values(plan: Plan, spec: AttentionSpec, inputs: DenseInputs) -> KeysAndValues:
    k, v = inputs.k, inputs.v if spec.quantizes_values else None
    batch, kv_heads, kv_len, _ = k.shape
    keys = prefill_tiling(spec).keys
    tiles = ceil_div(kv_len, keys)
    padded, v_padded = padded_dim(spec.head_dim), padded_dim(spec.value_dim)
    chunks = statistics_chunks(spec)
    stats = plan.empty((batch, kv_heads, chunks, padded + v_padded + 16), torch.float32)
    source = (
        k, broadcast_strides(k, 4)[:3], v, broadcast_strides(v, 4)[:3],
        *used_keys(spec, inputs), stats, chunks,
    )  # fmt: skip
    shape = {
        "KV_HEADS": kv_heads, "DIM": spec.head_dim, "PADDED": padded, "V_DIM": spec.value_dim,
        "V_PADDED": v_padded,
    }  # fmt: skip
    rows = min(128, 4096 // max(padded, v_padded))
    grid = (batch * kv_heads * chunks,)
    launch(plan, statistics_kernel, grid, *source, mean_step(spec), KEYS=rows, **shape)
    centres = key_centres(plan, spec, inputs, stats)

    k8 = Quantized(
        plan.empty((batch, kv_heads, tiles * keys, padded), spec.query_dtype),
        plan.empty((batch, kv_heads, tiles), torch.float32),
    )
    v8 = masked = None
    if scales_masked_keys(spec):
        masked = Quantized(
            plan.empty(k8.codes.shape, spec.query_dtype),
            plan.empty(k8.codes.shape[:3], torch.float32),
        )
    if v is not None:
        v8 = Quantized(
            plan.empty((batch, kv_heads, tiles, v_padded, keys), torch.float8_e4m3fn),
            plan.empty((batch, kv_heads, v_padded), torch.float32),
        )
    launch(
        plan, key_value_kernel, (batch * kv_heads * tiles, 1 if v is None else 2),
        *source, centres, 0 if centres is None else centres.shape[1],
        inputs.key_groups, broadcast_strides(inputs.key_groups, 2)[0],
        *k8, *(v8 or (None, None)), *(masked or (None, None)), tiles,
        KEYS=keys, CHUNKS=MOST_STATISTICS_CHUNKS,
        num_warps=4 if max(padded, v_padded) <= 128 else 8, **shape,
    )  # fmt: skip
    return KeysAndValues(k8, v8, masked, centres)
