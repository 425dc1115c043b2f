"""Split-KV attention for a few queries a sequence, over dense K and V.

The queries of all heads that share a KV head are the rows of one MMA, so K and V are
read once. The live key tiles, not the cache's capacity, are shared evenly among the splits. Each
split writes an fp32 partial sum, and `merge` combines them and quantizes the result.

K is in the model dtype, in FP8 already, or the 8-bit K of `operands`. P x V runs in 16 bits: FP8
would be no faster here, and has ten times the error. An FP8 cache has a scale for each key:
K's goes into the logit, with the key's centre, and V's into the weight.

The kernel takes no PDL: started early, a large batch runs up to 15% slower.
"""

from __future__ import annotations

import triton
import triton.language as tl

from fa_kernels.attention.epilogue import TRITON_GROUPS, Destination
from fa_kernels.attention.schedule import prefill_tiling, row_tiles, split_schedule
from fa_kernels.attention.spec import AttentionSpec, DenseInputs, Outputs
from fa_kernels.attention.triton.lse import with_centres_restored
from fa_kernels.attention.triton.mask_summary import summary_strides
from fa_kernels.attention.triton.merge import store_partials
from fa_kernels.attention.triton.operands import load_rows, quantize_keys_and_values, quantized_rows
from fa_kernels.attention.triton.steps import (
    LOG2E,
    add_values,
    before_any_key,
    key_is_used,
    key_ranges,
    listed_tile,
    log_sum_exp,
    masked_logits,
    normalized,
    soft_capped,
    softmax_step,
    summed_values,
    tile_schedule,
)
from fa_kernels.common.layout import broadcast_strides, head_stride, padded_dim
from fa_kernels.common.triton.hadamard import hadamard, rotated, rotated_by_butterflies
from fa_kernels.kv_cache.spec import cache_rotation
from fa_kernels.kv_cache.triton.fp8_cache import CENTRES, chosen_centres
from fa_kernels.quant.triton.steps import FLOAT_TYPES, quant_constant, store_output
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.triton_launch import launch


@triton.jit
def _key_scales(scales, strides, first_key, kv_len, KEYS: tl.constexpr):
    keys = first_key + tl.arange(0, KEYS)
    return tl.load(scales + keys * strides[2], keys < kv_len, 0.0)


@triton.jit
def _centre_logits(q, factor, centres, strides, DIM: tl.constexpr):
    """What each centre of an FP8 cache adds to each row's logits.

    An MMA leaves them in the layout of the scores. To keep fp32's precision, it takes each centre
    as the sum of three 16-bit terms.
    """
    rows, channels = tl.arange(0, 16)[:, None], tl.arange(0, q.shape[1])[None, :]
    pointers = centres + rows // 3 * strides[2] + channels * strides[3]
    rest = tl.load(pointers, mask=(rows < 3 * CENTRES) & (channels < DIM), other=0.0)
    for term in tl.static_range(2):
        rest -= tl.where(rows % 3 > term, rest.to(q.dtype).to(tl.float32), 0.0)
    terms = tl.dot(q, tl.trans(rest.to(q.dtype))) * factor[:, None]
    centre = tl.arange(0, 16)[None, :] // 3
    return (
        tl.sum(tl.where(centre == 0, terms, 0.0), 1)[:, None],
        tl.sum(tl.where(centre == 1, terms, 0.0), 1)[:, None],
        tl.sum(tl.where(centre == 2, terms, 0.0), 1)[:, None],
    )


@triton.jit
def _attend_tile(
    acc, row_max, total, q, factor, k, k_stride, v, v_stride, k_tile_scales, first_key,
    k_scales, v_scales, shifts, softcap,
    first, end, span_first, span_end, mask_rows, key_stride, key_mask, kv_len,
    MASKED: tl.constexpr, MASK: tl.constexpr, K_DIM: tl.constexpr, V_DIM: tl.constexpr,
    KEYS: tl.constexpr, LISTED_KEYS: tl.constexpr,
):  # fmt: skip
    keys = first_key + tl.arange(0, KEYS)
    used = tl.full((KEYS,), True, tl.int1)
    if MASKED:
        used = key_is_used(keys, span_first, span_end, key_mask)
    k_tile = load_rows(k, k_stride, first_key, used, K_DIM, q.shape[1])
    v_tile = load_rows(v, v_stride, first_key, used, V_DIM, acc.shape[1])
    scores = tl.dot(q, tl.trans(k_tile.to(q.dtype)))
    if k_tile_scales is not None:
        factor = factor * tl.load(k_tile_scales + first_key // LISTED_KEYS)
    scores = scores * factor[:, None]
    NATURAL: tl.constexpr = MASK == "bias"
    headroom = None
    if k_scales is not None:
        scores *= tl.where(used, k_scales.to(tl.float32), 0.0)[None, :]
        # Unwritten keys have the scale 0. The least one that is written is 2**-60.
        by_key = tl.where(used, v_scales.to(tl.float32), 0.0)
        headroom = tl.log2(tl.maximum(by_key, 2.0**-60)) * (1.0 / LOG2E if NATURAL else 1.0)
        choice = chosen_centres(k_scales)[None, :]
        low = tl.where(choice == 1, shifts[0], 0.0)
        scores += tl.where(choice < 2, low, tl.where(choice == 2, shifts[1], shifts[2]))
    scores = soft_capped(scores, softcap, NATURAL)
    if MASKED:
        scores = masked_logits(scores, keys, first, end, mask_rows, key_stride, kv_len, True, MASK)
    weights, rescale, row_max, _, total = softmax_step(
        scores, factor, row_max, row_max, total, True, NATURAL, False, headroom
    )
    if k_scales is not None:
        # This is at most 1, unless a mask of finfo.min has swallowed the headroom.
        weights = tl.minimum(weights * by_key[None, :], 1.5, propagate_nan=tl.PropagateNan.ALL)
    return add_values(acc, rescale, weights, v_tile), row_max, total


@triton.jit(do_not_specialize=["kv_len", "splits", "key_mask_stride", "summary_stride"])
def decode_kernel(
    q, q_strides, k, k_strides, v, v_strides, k_scale, k_scale_strides, v_scale, v_scale_strides,
    k_tile_scales, bounds, bounds_strides, mask, mask_strides, summary, summary_stride,
    key_mask, key_mask_stride, partial_sums, partial_stats, out, out_strides, out_scales, lse,
    static_scale, sinks, sinks_stride, k_centre, k_centre_strides, scale, softcap, kv_len, splits,
    Q_LEN: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    K_DIM: tl.constexpr, PADDED: tl.constexpr, V_DIM: tl.constexpr, V_PADDED: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, LISTED_KEYS: tl.constexpr, CAUSAL: tl.constexpr,
    MASK: tl.constexpr, FP8_QUERY: tl.constexpr, MODEL_DTYPE: tl.constexpr, QUANT: tl.constexpr,
    QUANT_GROUP: tl.constexpr, CACHE_ROTATION: tl.constexpr,
):  # fmt: skip
    ROW_TILES: tl.constexpr = (Q_LEN * GROUP + ROWS - 1) // ROWS
    PARTS: tl.constexpr = LISTED_KEYS // KEYS
    program = tl.program_id(0)
    rows = program % ROW_TILES * ROWS + tl.arange(0, ROWS)
    split = program // ROW_TILES % splits
    flat_kv_head = (program // ROW_TILES // splits).to(tl.int64)
    batch, kv_head = flat_kv_head // KV_HEADS, flat_kv_head % KV_HEADS
    valid_rows = rows < Q_LEN * GROUP
    queries = tl.minimum(rows // GROUP, Q_LEN - 1)
    heads = kv_head * GROUP + rows % GROUP

    channels = tl.arange(0, PADDED)[None, :]
    q_rows = q + batch * q_strides[0] + heads * q_strides[1] + queries * q_strides[2]
    q_tile = tl.load(
        q_rows[:, None] + channels, mask=valid_rows[:, None] & (channels < DIM), other=0.0
    )
    factor = tl.full((ROWS,), 1.0 if MASK == "bias" else LOG2E, tl.float32) * scale
    logit_shift = None
    if k_centre is not None:
        k_centre += batch * k_centre_strides[0] + kv_head * k_centre_strides[1]
        logit_shift = _centre_logits(q_tile, factor, k_centre, k_centre_strides, DIM)
    if CACHE_ROTATION > 1:
        q_tile = rotated_by_butterflies(q_tile, CACHE_ROTATION)
        if not FP8_QUERY:
            q_tile = q_tile.to(MODEL_DTYPE)
    if k_tile_scales is not None:
        k_tile_scales += flat_kv_head * tl.cdiv(kv_len, LISTED_KEYS)
        q_tile = rotated(q_tile, hadamard(PADDED, q_tile.dtype))
    if FP8_QUERY:
        q_tile, q_scale = quantized_rows(q_tile.to(tl.float32), tl.float8e4nv)
        factor *= q_scale
    if k_scale is not None:
        k_scale += batch * k_scale_strides[0] + kv_head * k_scale_strides[1]
        if CACHE_ROTATION == 0:
            factor *= tl.load(k_scale).to(tl.float32)
    if v_scale is not None:
        v_scale += batch * v_scale_strides[0] + kv_head * v_scale_strides[1]

    first, end = key_ranges(bounds, bounds_strides, batch, queries, kv_len, CAUSAL)
    span_first, span_end = tl.min(first, 0), tl.max(end, 0)
    if mask is not None:
        summary += batch * summary_stride
        key_mask += batch * key_mask_stride
        mask += batch * mask_strides[0]
        if MASK != "keys":
            mask += heads * mask_strides[1] + queries * mask_strides[2]
    start, clear_start, clear_stop, stop, shift = tile_schedule(
        first, end, summary, kv_len, LISTED_KEYS
    )
    # From here on, positions count this kernel's own, smaller tiles, and this split's share.
    share = tl.cdiv((stop - start) * PARTS, splits)
    stop = tl.minimum(start * PARTS + (split + 1) * share, stop * PARTS)
    start = tl.minimum(start * PARTS + split * share, stop)
    clear_start = tl.minimum(tl.maximum(clear_start * PARTS, start), stop)
    clear_stop = tl.minimum(tl.maximum(clear_stop * PARTS, clear_start), stop)

    k += batch * k_strides[0] + kv_head * k_strides[1]
    v += batch * v_strides[0] + kv_head * v_strides[1]
    acc = tl.zeros((ROWS, V_PADDED), tl.float32)
    if sinks is not None:
        sinks += heads * sinks_stride
    row_max, total = before_any_key(sinks, split == 0, ROWS, MASK == "bias")
    if CACHE_ROTATION > 0:  # Triton does not load such narrow values ahead by itself
        first_key = (clear_start + shift * PARTS) * KEYS
        next_k = _key_scales(k_scale, k_scale_strides, first_key, kv_len, KEYS)
        next_v = _key_scales(v_scale, v_scale_strides, first_key, kv_len, KEYS)
    for position in range(clear_start, clear_stop):
        first_key = (position + shift * PARTS) * KEYS
        k_by_key = None
        v_by_key = None
        if CACHE_ROTATION > 0:
            k_by_key, v_by_key = next_k, next_v
            next_k = _key_scales(k_scale, k_scale_strides, first_key + KEYS, kv_len, KEYS)
            next_v = _key_scales(v_scale, v_scale_strides, first_key + KEYS, kv_len, KEYS)
        acc, row_max, total = _attend_tile(
            acc, row_max, total, q_tile, factor, k, k_strides[2], v, v_strides[2], k_tile_scales,
            first_key, k_by_key, v_by_key, logit_shift, softcap,
            first, end, span_first, span_end, mask, mask_strides[3], key_mask, kv_len,
            False, MASK, K_DIM, V_DIM, KEYS, LISTED_KEYS,
        )  # fmt: skip
    clear_count = clear_stop - clear_start
    for step in range(start, stop - clear_count):
        part = tl.where(step < clear_start, step, step + clear_count)
        tile = listed_tile(summary, part // PARTS, kv_len, LISTED_KEYS)
        first_key = (tile * PARTS + part % PARTS) * KEYS
        k_by_key = None
        v_by_key = None
        if CACHE_ROTATION > 0:
            k_by_key = _key_scales(k_scale, k_scale_strides, first_key, kv_len, KEYS)
            v_by_key = _key_scales(v_scale, v_scale_strides, first_key, kv_len, KEYS)
        acc, row_max, total = _attend_tile(
            acc, row_max, total, q_tile, factor, k, k_strides[2], v, v_strides[2], k_tile_scales,
            first_key, k_by_key, v_by_key, logit_shift, softcap,
            first, end, span_first, span_end, mask, mask_strides[3], key_mask, kv_len,
            True, MASK, K_DIM, V_DIM, KEYS, LISTED_KEYS,
        )  # fmt: skip

    acc = summed_values(acc, v.dtype.element_ty)
    if v_scale is not None and CACHE_ROTATION == 0:
        acc *= tl.load(v_scale).to(tl.float32)
    token_heads = (batch * Q_LEN + queries) * (KV_HEADS * GROUP) + heads
    if partial_sums is None:
        if lse is not None:
            own = lse + (batch * (KV_HEADS * GROUP) + heads) * Q_LEN + queries
            tl.store(own, log_sum_exp(row_max, total, MASK == "bias"), valid_rows)
        store_output(
            normalized(acc, total),
            out + batch * out_strides[0] + heads * out_strides[1] + queries * out_strides[2],
            valid_rows, out_scales, token_heads, static_scale,
            V_DIM, MODEL_DTYPE, QUANT, QUANT_GROUP,
        )  # fmt: skip
    else:
        slots = token_heads * splits + split
        store_partials(partial_sums, partial_stats, slots, valid_rows, acc, row_max, total)


def _scale_strides(scale: Buffer | None) -> tuple[int, ...]:
    """By sequence, head and key."""
    return (*broadcast_strides(scale, 2), 0)[:3]


def attend(plan: Plan, spec: AttentionSpec, inputs: DenseInputs) -> Outputs:
    (tiling, splits, *_), listed = split_schedule(spec), prefill_tiling(spec)
    to = Destination(plan, spec, inputs, TRITON_GROUPS, splits)
    keys = centres = None
    if spec.quantizes_keys:
        keys, _, _, centres = quantize_keys_and_values(plan, spec, inputs)
    q, k, v = inputs.q, keys.codes if keys else inputs.k, inputs.v
    out, out_scales, lse, quant = (None,) * 4 if to.partials else (*to.outputs, to.quant)
    launch(
        plan, decode_kernel, (row_tiles(spec, tiling.rows) * spec.kv_heads * splits,),
        q, broadcast_strides(q, 4)[:3], k, broadcast_strides(k, 4)[:3],
        v, broadcast_strides(v, 4)[:3],
        inputs.k_scale, _scale_strides(inputs.k_scale),
        inputs.v_scale, _scale_strides(inputs.v_scale), keys.scales if keys else None,
        inputs.bounds, broadcast_strides(inputs.bounds, 3),
        inputs.mask, broadcast_strides(inputs.mask, 4),
        inputs.tiles, summary_strides(inputs.mask, listed.rows, listed.keys)[0],
        inputs.key_mask, broadcast_strides(inputs.key_mask, 2)[0],
        *(to.partials or (None, None))[:2], out, broadcast_strides(out, 4)[:3], out_scales, lse,
        inputs.out_scale, inputs.sinks, head_stride(inputs.sinks), inputs.k_centre,
        broadcast_strides(inputs.k_centre, 4), spec.scale, spec.softcap, v.shape[2], splits,
        Q_LEN=q.shape[2], KV_HEADS=spec.kv_heads, GROUP=spec.group, DIM=spec.head_dim,
        K_DIM=k.shape[3], PADDED=padded_dim(spec.head_dim), V_DIM=spec.value_dim,
        V_PADDED=padded_dim(spec.value_dim), ROWS=tiling.rows, KEYS=tiling.keys,
        LISTED_KEYS=listed.keys if keys or inputs.mask is not None else tiling.keys,
        CAUSAL=spec.mask.causal, MASK=spec.mask.kind, FP8_QUERY=spec.quantizes_query,
        MODEL_DTYPE=FLOAT_TYPES[spec.dtype], QUANT=quant_constant(quant),
        QUANT_GROUP=quant.group_size if quant else 0,
        CACHE_ROTATION=cache_rotation(spec.head_dim) if spec.has_fp8_cache else 0,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return with_centres_restored(plan, spec, inputs, centres, to.finish())
