"""Prefill attention over dense K and V, with 8-bit or model-dtype operands.

One program takes ROWS queries of one head. It visits the key tiles that need a mask, then the
run of tiles that needs none; tiles that its queries cannot see are skipped. Tiles arrive
through tensor descriptors (TMA on Hopper), whose zero fill covers ragged lengths and head sizes.
8-bit operands come in the layouts of `operands`.

Hopper's FP8 MMA keeps only about 14 bits in its accumulator, and truncates. So each tile's
P x V starts from zero and joins the fp32 sum through the multiply-add that rescales it anyway.

Programs start with the longest rows, within sections of KV heads that fit the L2 cache.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from fa_kernels.attention.epilogue import TRITON_GROUPS, Destination
from fa_kernels.attention.schedule import heads_in_l2, prefill_tiling
from fa_kernels.attention.spec import AttentionSpec, DenseInputs, Outputs
from fa_kernels.attention.triton.lse import with_centres_restored
from fa_kernels.attention.triton.mask_summary import summary_strides
from fa_kernels.attention.triton.operands import (
    load_rows,
    mma_key_order,
    quantize_keys_and_values,
    quantize_queries,
)
from fa_kernels.attention.triton.steps import (
    LOG2E,
    NEG_INF,
    P_SHIFT,
    key_is_used,
    key_ranges,
    listed_tile,
    log_sum_exp,
    masked_logits,
    normalized,
    soft_capped,
    softmax_step,
    tile_schedule,
)
from fa_kernels.common.layout import broadcast_strides, ceil_div, head_stride, padded_dim
from fa_kernels.quant.triton.steps import FLOAT_TYPES, quant_constant, saturated, store_output
from fa_kernels.runtime.buffer import Buffer, Operand
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.triton_launch import launch


@triton.jit
def _attend_tile(
    acc, row_max, anchor, total, q, factor, softcap, k, v, k_scales, key_scales, batch, kv_head,
    tile, first, end, mask_rows, key_stride, key_mask, kv_len,
    MASKED: tl.constexpr, RANGED: tl.constexpr, MASK: tl.constexpr, HIDE_VALUES: tl.constexpr,
    KEYS: tl.constexpr,
):  # fmt: skip
    EIGHT_BIT: tl.constexpr = k_scales is not None
    V_PADDED: tl.constexpr = acc.shape[1]
    k_tile = k.load([batch, kv_head, tile * KEYS, 0]).reshape(KEYS, q.shape[1])
    if q.dtype == tl.int8:
        scores = tl.dot(q, tl.trans(k_tile), out_dtype=tl.int32).to(tl.float32)
    else:
        scores = tl.dot(q, tl.trans(k_tile))
    keys = tile * KEYS + tl.arange(0, KEYS)
    if key_scales is not None:
        scores *= tl.load(key_scales + keys)[None, :]
    elif EIGHT_BIT:
        factor = factor * tl.load(k_scales + tile)
    SCALED: tl.constexpr = MASKED or softcap is not None
    if SCALED:
        scores = soft_capped(scores * factor[:, None], softcap, MASK == "bias")
    if MASKED:
        scores = masked_logits(
            scores, keys, first, end, mask_rows, key_stride, kv_len, RANGED, MASK
        )
    weights, rescale, row_max, anchor, total = softmax_step(
        scores, factor, row_max, anchor, total, SCALED, MASK == "bias", EIGHT_BIT
    )
    if EIGHT_BIT:
        v_tile = v.load([batch, kv_head, tile * V_PADDED, 0]).reshape(V_PADDED, KEYS)
        product = tl.dot(mma_key_order(weights).to(tl.float8e4nv), tl.trans(v_tile))
        acc = tl.fma(acc, rescale[:, None], product)
    else:
        v_tile = v.load([batch, kv_head, tile * KEYS, 0]).reshape(KEYS, V_PADDED)
        if MASKED and HIDE_VALUES:
            used = key_is_used(keys, tl.min(first, 0), tl.max(end, 0), key_mask)
            v_tile = tl.where(used[:, None], v_tile, tl.zeros_like(v_tile))
        acc = tl.dot(weights.to(v_tile.dtype), v_tile, acc * rescale[:, None])
    return acc, row_max, anchor, total


@triton.jit(do_not_specialize=["q_len", "flat_kv_heads", "section", "key_mask_stride"])
def prefill_kernel(
    q, q_strides, k, v, q_scales, k_scales, v_scales, masked_k, key_scales,
    bounds, bounds_strides, mask, mask_strides,
    summary, summary_strides, key_mask, key_mask_stride, out, out_strides, out_scales, static_scale,
    lse, sinks, sinks_stride, scale, softcap, q_len, kv_len, flat_kv_heads, section,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    V_DIM: tl.constexpr, V_PADDED: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    CAUSAL: tl.constexpr, MASK: tl.constexpr, MODEL_DTYPE: tl.constexpr, QUANT: tl.constexpr,
    QUANT_GROUP: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = KV_HEADS * GROUP
    RANGED: tl.constexpr = CAUSAL or bounds is not None
    # Zeroing the V of hidden keys keeps stale NaN out. It halves a tile's speed, so it is left
    # out, as in torch's kernels, where every tile may need a mask.
    HIDE_VALUES: tl.constexpr = MASK == "keys" or (MASK is None and bounds is not None)
    row_tiles = tl.cdiv(q_len, ROWS)
    per_section = section * GROUP * row_tiles
    section_start = tl.program_id(0) // per_section * section
    section_heads = tl.minimum(section, flat_kv_heads - section_start) * GROUP
    within = tl.program_id(0) % per_section
    row_tile = row_tiles - 1 - within // section_heads
    flat_head = section_start * GROUP + within % section_heads
    batch32, kv_head = flat_head // HEADS, flat_head % HEADS // GROUP
    batch, head = batch32.to(tl.int64), (flat_head % HEADS).to(tl.int64)
    flat_kv_head = batch * KV_HEADS + kv_head

    rows = row_tile * ROWS + tl.arange(0, ROWS)
    queries = tl.minimum(rows, q_len - 1)
    q_head = q + batch * q_strides[0] + head * q_strides[1]
    q_tile = load_rows(q_head, q_strides[2], row_tile * ROWS, rows < q_len, DIM, PADDED)
    factor = tl.full((ROWS,), 1.0 if MASK == "bias" else LOG2E, tl.float32) * scale
    if q_scales is not None:
        factor *= tl.load(q_scales + flat_head.to(tl.int64) * row_tiles * ROWS + rows)
        k_scales += flat_kv_head * tl.cdiv(kv_len, KEYS)
    if key_scales is not None:
        key_scales += flat_kv_head * tl.cdiv(kv_len, KEYS) * KEYS

    first, end = key_ranges(bounds, bounds_strides, batch, queries, kv_len, CAUSAL)
    if mask is not None:
        summary += batch * summary_strides[0] + row_tile * summary_strides[1]
        key_mask += batch * key_mask_stride
        mask += batch * mask_strides[0]
        if MASK != "keys":
            mask += head * mask_strides[1] + queries.to(tl.int64) * mask_strides[2]
    start, clear_start, clear_stop, stop, shift = tile_schedule(first, end, summary, kv_len, KEYS)

    acc = tl.zeros((ROWS, V_PADDED), tl.float32)
    row_max = tl.full((ROWS,), NEG_INF, tl.float32)
    anchor = row_max
    total = tl.zeros((ROWS,), tl.float32)
    clear_count = clear_stop - clear_start
    for step in range(start, stop - clear_count):
        position = tl.where(step < clear_start, step, step + clear_count)
        acc, row_max, anchor, total = _attend_tile(
            acc, row_max, anchor, total, q_tile, factor, softcap,
            k if masked_k is None else masked_k, v, k_scales, key_scales, batch32, kv_head,
            listed_tile(summary, position, kv_len, KEYS), first, end, mask, mask_strides[3],
            key_mask, kv_len, True, RANGED, MASK, HIDE_VALUES, KEYS,
        )  # fmt: skip
    for tile in range(clear_start + shift, clear_stop + shift):
        acc, row_max, anchor, total = _attend_tile(
            acc, row_max, anchor, total, q_tile, factor, softcap, k, v, k_scales, None,
            batch32, kv_head, tile, first, end, mask, mask_strides[3], key_mask, kv_len,
            False, RANGED, MASK, HIDE_VALUES, KEYS,
        )  # fmt: skip

    if sinks is not None:
        UNIT: tl.constexpr = LOG2E if MASK == "bias" else 1.0
        above = tl.load(sinks + head * sinks_stride) * (LOG2E / UNIT) - anchor
        sunk = tl.exp2(above * UNIT + (0.0 if k_scales is None else P_SHIFT))
        total = tl.where(total == 0, 0.0, total + sunk)
    if lse is not None:
        unshifted = total if k_scales is None else total * 2.0**-P_SHIFT
        own = lse + flat_head.to(tl.int64) * q_len + rows
        tl.store(own, log_sum_exp(anchor, unshifted, MASK == "bias"), rows < q_len)
    acc = normalized(acc, total)
    if v_scales is not None:
        acc *= tl.load(v_scales + flat_kv_head * V_PADDED + tl.arange(0, V_PADDED))[None, :]
        acc = saturated(acc, MODEL_DTYPE)  # with a bf16 V, that product can even overflow fp32
    wide_rows = rows.to(tl.int64)
    store_output(
        acc, out + batch * out_strides[0] + head * out_strides[1] + wide_rows * out_strides[2],
        rows < q_len, out_scales, (batch * q_len + wide_rows) * HEADS + head, static_scale,
        V_DIM, MODEL_DTYPE, QUANT, QUANT_GROUP,
    )  # fmt: skip


def _descriptor(plan: Plan, x: Buffer, rows: int, columns: int) -> TensorDescriptor:
    if any(step == 0 and size > 1 for size, step in zip(x.shape, x.strides, strict=True)):
        x = plan.copy(x)
    # A dimension of size 1 may carry any stride, but a descriptor checks them all.
    strides = [stride or 16 for stride in broadcast_strides(x, 4)]
    return TensorDescriptor(x, list(x.shape), strides, [1, 1, rows, columns])


def attend(plan: Plan, spec: AttentionSpec, inputs: DenseInputs) -> Outputs:
    tiling, to = prefill_tiling(spec), Destination(plan, spec, inputs, TRITON_GROUPS)
    (q, k, v), outputs, quant = inputs[:3], to.outputs, to.quant
    (batch, heads, q_len, _), kv_len = q.shape, spec.kv.length
    padded, v_padded = padded_dim(spec.head_dim), padded_dim(spec.value_dim)
    scales: tuple[Operand, ...] = (None, None, None)
    masked: tuple[Operand, ...] = (None, None)
    v_tile, centres = (tiling.keys, v_padded), None
    if spec.quantizes_query:
        keys, values, masked_keys, centres = quantize_keys_and_values(plan, spec, inputs)
        (q, k, v), scales = zip(
            quantize_queries(plan, spec, q, tiling.rows), keys, values, strict=True
        )
        v, v_tile = v.view(batch, spec.kv_heads, v.shape[2] * v_padded, tiling.keys), v_tile[::-1]
        if masked_keys:
            masked = _descriptor(plan, masked_keys.codes, tiling.keys, padded), masked_keys.scales
    k, v = _descriptor(plan, k, tiling.keys, padded), _descriptor(plan, v, *v_tile)
    launch(
        plan, prefill_kernel, (batch * heads * ceil_div(q_len, tiling.rows),),
        q, broadcast_strides(q, 4)[:3], k, v, *scales, *masked,
        inputs.bounds, broadcast_strides(inputs.bounds, 3),
        inputs.mask, broadcast_strides(inputs.mask, 4),
        inputs.tiles, summary_strides(inputs.mask, tiling.rows, tiling.keys),
        inputs.key_mask, broadcast_strides(inputs.key_mask, 2)[0],
        outputs.out, broadcast_strides(outputs.out, 4)[:3], outputs.scales, inputs.out_scale,
        outputs.lse, inputs.sinks, head_stride(inputs.sinks), spec.scale, spec.softcap,
        q_len, kv_len, batch * spec.kv_heads, heads_in_l2(spec),
        KV_HEADS=spec.kv_heads, GROUP=spec.group, DIM=q.shape[3], PADDED=padded,
        V_DIM=spec.value_dim, V_PADDED=v_padded, ROWS=tiling.rows, KEYS=tiling.keys,
        CAUSAL=spec.mask.causal, MASK=spec.mask.kind, MODEL_DTYPE=FLOAT_TYPES[spec.dtype],
        QUANT=quant_constant(quant), QUANT_GROUP=quant.group_size if quant else 0,
        num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
    )  # fmt: skip
    return with_centres_restored(plan, spec, inputs, centres, to.finish())
