"""Split-KV attention over a paged cache: decode, multi-token decode and ragged prefill at once.

As in `decode`, a program's rows are the (token, head) pairs of one KV head of one sequence, and
the keys that they can see are shared evenly among the splits. With ragged queries the grid is an
upper bound, and a program finds its sequence by bisection, so the host reads no length. Tokens
after the last sequence form one more, empty, sequence, and get zeros.

Keys outside the live range, and pages outside the cache, are never loaded: both may hold NaN.
A sink is one more logit with no value, and starts the sum of the first split.

The kernel also finishes a vendor's result. It then computes only the rows that the vendor
cannot be trusted with: those of suspect sequences, and those where stale NaN may have spread.
"""

from __future__ import annotations

import triton
import triton.language as tl

from fa_kernels.attention.epilogue import TRITON_GROUPS, Destination
from fa_kernels.attention.schedule import Schedule, row_tiles
from fa_kernels.attention.spec import AttentionSpec, Outputs, PagedInputs
from fa_kernels.attention.triton.merge import store_partials
from fa_kernels.attention.triton.operands import quantized_rows
from fa_kernels.attention.triton.steps import (
    LOG2E,
    NEG_INF,
    add_values,
    before_any_key,
    normalized,
    soft_capped,
    softmax_step,
    summed_values,
)
from fa_kernels.common.layout import head_stride, padded_dim
from fa_kernels.quant.triton.steps import FLOAT_TYPES, quant_constant, store_output
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.triton_launch import launch


@triton.jit
def query_edge(cu_seqlens, stride, sequence, batch, tokens):
    edge = tl.load(cu_seqlens + sequence * stride, mask=sequence <= batch, other=tokens)
    return tl.where(sequence == 0, 0, tl.minimum(tl.maximum(edge, 0), tokens)).to(tl.int32)


@triton.jit
def _find_sequence(
    cu_seqlens, stride, row_tile, batch, tokens, GROUP: tl.constexpr, ROWS: tl.constexpr
):
    """Sequence s owns the row tiles from ``edge(s) * GROUP // ROWS + s`` on."""
    low, high = 0, batch + 1
    while high - low > 1:
        middle = (low + high) // 2
        owned_from = query_edge(cu_seqlens, stride, middle, batch, tokens) * GROUP // ROWS + middle
        low = tl.where(owned_from <= row_tile, middle, low)
        high = tl.where(owned_from <= row_tile, high, middle)
    begin = query_edge(cu_seqlens, stride, low, batch, tokens)
    count = query_edge(cu_seqlens, stride, low + 1, batch, tokens) - begin
    return low, begin, count, row_tile - (begin * GROUP // ROWS + low)


@triton.jit
def _load_keys(
    cache, strides, pages, tile, used,
    PAGE: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    rows, channels = tl.arange(0, KEYS)[:, None], tl.arange(0, PADDED)[None, :]
    if PAGE % KEYS == 0:
        # One page holds the tile: all that changes from tile to tile is one scalar.
        first_row = tl.cast(tile * KEYS % PAGE, tl.int64)
        pointers = cache + (rows.to(tl.int64) * strides[2] + channels)
        pointers += pages.to(tl.int64) * strides[0] + first_row * strides[2]
    else:
        offsets = ((tile * KEYS + rows) % PAGE).to(tl.int64) * strides[2]
        pointers = cache + (pages.to(tl.int64)[:, None] * strides[0] + offsets) + channels
    return tl.load(pointers, mask=used[:, None] & (channels < DIM), other=0.0)


@triton.jit
def _attend_tile(
    acc, row_max, total, q, factor, softcap, k, k_strides, v, v_strides, table, entry_stride,
    page_count, tile, first, end, span_first, span_end,
    MASKED: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr,
    V_DIM: tl.constexpr,
):  # fmt: skip
    keys = tile * KEYS + tl.arange(0, KEYS)
    used = tl.full((KEYS,), True, tl.int1)
    if MASKED:
        used = (keys >= span_first) & (keys < span_end)
    if PAGE % KEYS == 0:
        pages = tl.load(table + tile // (PAGE // KEYS) * entry_stride)
    else:
        pages = tl.load(table + keys // PAGE * entry_stride, mask=used, other=-1)
    used = used & ((pages >= 0) & (pages < page_count))
    k_tile = _load_keys(k, k_strides, pages, tile, used, PAGE, KEYS, DIM, q.shape[1])
    v_tile = _load_keys(v, v_strides, pages, tile, used, PAGE, KEYS, V_DIM, acc.shape[1])
    logits = tl.dot(q, tl.trans(k_tile.to(q.dtype))) * factor[:, None]
    logits = soft_capped(logits, softcap, False)
    visible = used[None, :]
    if MASKED:
        visible = visible & (keys[None, :] >= first[:, None]) & (keys[None, :] < end[:, None])
    weights, rescale, row_max, _, total = softmax_step(
        tl.where(visible, logits, NEG_INF), factor, row_max, row_max, total, True, False, False
    )
    return add_values(acc, rescale, weights, v_tile), row_max, total


@triton.jit(
    do_not_specialize=[
        "table_stride", "entry_stride", "lens_stride", "cu_stride", "batch", "tokens",
        "page_count", "capacity", "window", "splits",
    ],
    do_not_specialize_on_alignment=["tables", "seq_lens", "cu_seqlens"],
)  # fmt: skip
def paged_kernel(
    q, q_strides, k, k_strides, v, v_strides, tables, table_stride, entry_stride,
    seq_lens, lens_stride, cu_seqlens, cu_stride, q_scale, k_scale, v_scale, sinks, head_strides,
    vendor_out, suspects, partial_sums, partial_stats, out, out_scales, static_scale,
    scale, softcap, batch, tokens, page_count, capacity, window, splits,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr,
    PADDED: tl.constexpr, V_DIM: tl.constexpr, V_PADDED: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, FP8_QUERY: tl.constexpr, MODEL_DTYPE: tl.constexpr, QUANT: tl.constexpr,
    QUANT_GROUP: tl.constexpr,
):  # fmt: skip
    split = tl.program_id(0) % splits
    kv_head = (tl.program_id(0) // splits % KV_HEADS).to(tl.int64)
    row_tile = tl.program_id(0) // splits // KV_HEADS
    if cu_seqlens is None:
        PER_SEQUENCE: tl.constexpr = (GROUP + ROWS - 1) // ROWS
        sequence = row_tile // PER_SEQUENCE
        begin, count, row_tile = sequence, 1, row_tile % PER_SEQUENCE
    else:
        sequence, begin, count, row_tile = _find_sequence(
            cu_seqlens, cu_stride, row_tile, batch, tokens, GROUP, ROWS
        )
    rows = row_tile * ROWS + tl.arange(0, ROWS)
    valid_rows = rows < count * GROUP
    heads = kv_head * GROUP + rows % GROUP
    token = (begin + rows // GROUP).to(tl.int64)

    sequence = sequence.to(tl.int64)
    length = tl.load(seq_lens + sequence * lens_stride, mask=sequence < batch, other=0)
    length = tl.minimum(tl.maximum(length, 0), capacity).to(tl.int32)
    end = length - count + rows // GROUP + 1
    first = end - window
    least_end = length - count + row_tile * ROWS // GROUP + 1
    span_first = tl.maximum(least_end - window, 0)
    span_end = tl.minimum(length - count + (row_tile * ROWS + ROWS - 1) // GROUP + 1, length)
    span_end = tl.where(row_tile * ROWS < count * GROUP, tl.maximum(span_end, 0), 0)
    token_heads = token * (KV_HEADS * GROUP) + heads
    if vendor_out is not None:
        columns = tl.arange(0, V_PADDED)[None, :]
        vendor_out += token_heads[:, None] * V_DIM + columns
        in_vendor_out = valid_rows[:, None] & (columns < V_DIM)
        is_trusted = tl.load(suspects + sequence, mask=sequence < batch, other=1) == 0
        is_trusted &= (
            tl.sum(tl.load(vendor_out, mask=in_vendor_out, other=0.0).to(tl.float32) * 0.0) == 0.0
        )
        span_end = tl.where(is_trusted, 0, span_end)
    share = tl.cdiv(tl.maximum(tl.cdiv(span_end, KEYS) - span_first // KEYS, 0), splits)
    stop = tl.minimum(span_first // KEYS + (split + 1) * share, tl.cdiv(span_end, KEYS))
    start = tl.minimum(span_first // KEYS + split * share, stop)
    # Every row sees all of the tiles clear_start..clear_stop.
    clear_start = tl.minimum(tl.maximum(tl.cdiv(span_end - window, KEYS), start), stop)
    clear_stop = tl.minimum(tl.maximum(least_end // KEYS, clear_start), stop)

    channels = tl.arange(0, PADDED)[None, :]
    q_rows = q + token * q_strides[0] + heads * q_strides[1]
    q_valid = valid_rows[:, None] & (channels < DIM)
    q_tile = tl.load(q_rows[:, None] + channels * q_strides[2], mask=q_valid, other=0.0)
    factor = tl.full((ROWS,), LOG2E, tl.float32) * scale
    if FP8_QUERY:
        if q_scale is None:
            q_tile, row_scale = quantized_rows(q_tile.to(tl.float32), tl.float8e4nv)
        else:
            row_scale = tl.load(q_scale + heads * head_strides[0]).to(tl.float32)
            q_tile = (q_tile.to(tl.float32) / row_scale[:, None]).to(tl.float8e4nv)
        factor *= row_scale
    if k_scale is not None:
        factor *= tl.load(k_scale + kv_head * head_strides[1]).to(tl.float32)

    acc = tl.zeros((ROWS, V_PADDED), tl.float32)
    if sinks is not None:
        sinks += heads * head_strides[3]
    row_max, total = before_any_key(sinks, split == 0, ROWS, False)
    k += kv_head * k_strides[1]
    v += kv_head * v_strides[1]
    tables += sequence * table_stride
    for tile in range(clear_start, clear_stop):
        acc, row_max, total = _attend_tile(
            acc, row_max, total, q_tile, factor, softcap, k, k_strides, v, v_strides, tables,
            entry_stride, page_count, tile, first, end, span_first, span_end,
            False, PAGE, KEYS, DIM, V_DIM,
        )  # fmt: skip
    clear_count = clear_stop - clear_start
    for step in tl.range(start, stop - clear_count, num_stages=1):
        acc, row_max, total = _attend_tile(
            acc, row_max, total, q_tile, factor, softcap, k, k_strides, v, v_strides, tables,
            entry_stride, page_count, tl.where(step < clear_start, step, step + clear_count),
            first, end, span_first, span_end, True, PAGE, KEYS, DIM, V_DIM,
        )  # fmt: skip

    acc = summed_values(acc, v.dtype.element_ty)
    if vendor_out is not None:
        is_taken = is_trusted & (split == 0)
        acc = tl.where(
            is_taken, tl.load(vendor_out, mask=in_vendor_out, other=0.0).to(tl.float32), acc
        )
        row_max, total = tl.where(is_taken, 0.0, row_max), tl.where(is_taken, 1.0, total)
    if v_scale is not None:
        acc *= tl.load(v_scale + kv_head * head_strides[2]).to(tl.float32)
    if partial_sums is None:
        store_output(
            normalized(acc, total), out + token_heads * V_DIM, valid_rows, out_scales, token_heads,
            static_scale, V_DIM, MODEL_DTYPE, QUANT, QUANT_GROUP,
        )  # fmt: skip
    else:
        slots = token_heads * splits + split
        store_partials(partial_sums, partial_stats, slots, valid_rows, acc, row_max, total)


def attend(
    plan: Plan,
    spec: AttentionSpec,
    inputs: PagedInputs,
    schedule: Schedule,
    vendor_out: Buffer | None = None,
    suspects: Buffer | None = None,
) -> Outputs:
    """``vendor_out`` is a vendor kernel's dense result, before ``v_scale``."""
    q, k, v, tables, seq_lens, cu_seqlens = inputs[:6]
    by_head = inputs.q_scale, inputs.k_scale, inputs.v_scale, inputs.sinks
    tiling, splits = schedule[:2]
    to = Destination(plan, spec, inputs, TRITON_GROUPS, splits)
    written = (*to.partials[:2], None, None) if to.partials else (None, None, *to.outputs[:2])
    quant = None if to.partials else to.quant
    launch(
        plan, paged_kernel, (row_tiles(spec, tiling.rows) * spec.kv_heads * splits,),
        q, q.stride(), k, k.stride()[:3], v, v.stride()[:3], tables, *tables.stride(),
        seq_lens, seq_lens.strides[0], cu_seqlens, head_stride(cu_seqlens),
        *by_head, tuple(map(head_stride, by_head)), vendor_out, suspects, *written,
        inputs.out_scale, spec.scale, spec.softcap, spec.batch, q.shape[0], k.shape[0],
        spec.kv.length, spec.window, splits,
        KV_HEADS=spec.kv_heads, GROUP=spec.group, PAGE=spec.kv.page_size, DIM=spec.head_dim,
        PADDED=padded_dim(spec.head_dim), V_DIM=spec.value_dim, V_PADDED=padded_dim(spec.value_dim),
        ROWS=tiling.rows, KEYS=tiling.keys, FP8_QUERY=spec.quantizes_query,
        MODEL_DTYPE=FLOAT_TYPES[spec.dtype], QUANT=quant_constant(quant),
        QUANT_GROUP=quant.group_size if quant else 0,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return to.finish()
