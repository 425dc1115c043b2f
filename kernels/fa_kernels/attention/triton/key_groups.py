"""Finds the groups that `fa_kernels.attention.mask` describes.

The first launch notes at each key how far the queries' ranges that start there reach. A group opens
wherever a range starts that no earlier one reaches. The keys are cut into chunks, a program for
each: the second launch counts the groups that open in each chunk, and the third numbers them.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from fa_kernels.attention.numerics import SWALLOWING_BIAS, key_group_slots
from fa_kernels.attention.triton.mask_summary import hidden_by_bias, later, row_maxima
from fa_kernels.attention.triton.steps import key_ranges
from fa_kernels.common.layout import broadcast_strides, ceil_div
from fa_kernels.common.triton.pdl import wait_for_earlier_kernels
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.triton_launch import launch

_SWALLOWING_BIAS = tl.constexpr(SWALLOWING_BIAS)
_ROWS = 16
_MASK_ENTRIES = 8192  # that a program reads at a time
_CHUNK_KEYS = 512
# A sequence's scratch holds a reach for each key, then three lists with a number for each chunk.
_FURTHEST, _LAST_START, _OPENED = map(tl.constexpr, range(3))


@triton.jit
def _outermost_keys(mask, strides, row_max, max_strides, rows, heads, kv_len, KEYS: tl.constexpr):
    """For each row, the first key that some head sees, and the end of those keys."""
    first = tl.zeros(rows.shape, tl.int32) + kv_len
    end = tl.zeros(rows.shape, tl.int32)
    for head in range(heads):
        source = mask + tl.cast(head, tl.int64) * strides[1] + rows[:, None] * strides[2]
        if row_max is not None:
            top = tl.load(
                row_max + tl.cast(head, tl.int64) * max_strides[1] + rows * max_strides[2]
            )
            top = top.to(tl.float32)[:, None]
        for start in range(0, kv_len, KEYS):
            keys = start + tl.arange(0, KEYS)[None, :]
            entries = tl.load(source + keys.to(tl.int64) * strides[3], keys < kv_len, 0)
            if row_max is None:
                hidden = entries == 0
            else:
                hidden = hidden_by_bias(entries.to(tl.float32), top) | (top < _SWALLOWING_BIAS)
                hidden |= keys >= kv_len
            first = tl.minimum(first, tl.min(tl.where(hidden, kv_len, keys), 1))
            end = tl.maximum(end, tl.max(tl.where(hidden, 0, keys + 1), 1))
    return first, end


@triton.jit(do_not_specialize=["heads", "q_len"])
def reach_kernel(
    bounds, bounds_strides, mask, mask_strides, row_max, max_strides, scratch, heads, q_len, kv_len,
    ROWS: tl.constexpr, MASK_ROWS: tl.constexpr, KEYS: tl.constexpr, CAUSAL: tl.constexpr,
    CHUNK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(PDL)
    row_tiles = tl.cdiv(q_len, ROWS)
    batch, first_row = (tl.program_id(0) // row_tiles).to(tl.int64), tl.program_id(0) % row_tiles
    queries = tl.minimum(first_row * ROWS + tl.arange(0, ROWS), q_len - 1)
    first, end = key_ranges(bounds, bounds_strides, batch, queries, kv_len, CAUSAL)
    if mask is not None:
        if row_max is not None:
            row_max += batch * max_strides[0]
        rows = tl.minimum(first_row * ROWS + tl.arange(0, MASK_ROWS), q_len - 1).to(tl.int64)
        mask_first, mask_end = _outermost_keys(
            mask + batch * mask_strides[0], mask_strides, row_max, max_strides, rows, heads,
            kv_len, KEYS,
        )  # fmt: skip
        first, end = tl.maximum(first, mask_first), tl.minimum(end, mask_end)
    # Neighbours mostly start at the same key, and atomics on one address take turns.
    furthest = tl.max(tl.where(first[:, None] == first[None, :], end[None, :], 0), 1)
    matters = (end == furthest) & (end - first > 1)
    chunks = tl.cdiv(kv_len, CHUNK)
    reach = scratch + batch * (kv_len + 3 * chunks)
    tl.atomic_max(reach + first, end, mask=matters, sem="relaxed")
    tl.atomic_max(reach + kv_len + _FURTHEST * chunks + first // CHUNK, end, matters, "relaxed")


@triton.jit
def _of_earlier_chunks(numbers, chunk, BLOCK: tl.constexpr, ADDS: tl.constexpr = False):
    """The largest of their numbers, or the sum."""
    so_far = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, chunk, BLOCK):
        chunks = start + tl.arange(0, BLOCK)
        some = tl.load(numbers + chunks, chunks < chunk, 0)
        so_far = so_far + some if ADDS else tl.maximum(so_far, some)
    return tl.sum(so_far, 0) if ADDS else tl.max(so_far, 0)


@triton.jit(do_not_specialize=["kv_len", "slots", "stride"])
def groups_kernel(scratch, groups, stride, kv_len, slots, CHUNK: tl.constexpr, PDL: tl.constexpr):
    """Without ``groups``, it only sums up its chunk for the later ones."""
    wait_for_earlier_kernels(PDL)
    chunks = tl.cdiv(kv_len, CHUNK)
    batch, chunk = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks
    reach = scratch + batch * (kv_len + 3 * chunks)
    lists, keys = reach + kv_len, chunk * CHUNK + tl.arange(0, CHUNK)
    own = tl.load(reach + keys, keys < kv_len, 0)
    before = tl.load(reach + keys - 1, (keys > 0) & (keys < kv_len), 0)
    furthest = _of_earlier_chunks(lists + _FURTHEST * chunks, chunk, CHUNK)
    covered = tl.maximum(tl.associative_scan(before, 0, later), furthest)
    opens, starts = (own > 0) & (covered <= keys), tl.where(own > 0, keys, 0)
    if groups is None:
        tl.store(lists + _LAST_START * chunks + chunk, tl.max(starts, 0))
        tl.store(lists + _OPENED * chunks + chunk, tl.sum(opens.to(tl.int32), 0))
    else:
        last_start = _of_earlier_chunks(lists + _LAST_START * chunks, chunk, CHUNK)
        count = _of_earlier_chunks(lists + _OPENED * chunks, chunk, CHUNK, ADDS=True)
        starts = tl.maximum(tl.associative_scan(starts, 0, later), last_start)
        rank = count + tl.cumsum(opens.to(tl.int32), 0) - 1
        group = tl.minimum(tl.maximum(rank, 0), slots - 1)
        groups += batch * stride
        tl.store(groups + keys, group, keys < kv_len)
        tl.store(groups + keys + 1, group + 1, keys == kv_len - 1)  # the count
        closes = (own == 0) & (covered == keys + 1)
        entry = groups + kv_len + 1 + 3 * rank
        tl.store(entry, keys, opens & (rank < slots))
        tl.store(entry + 1, starts, closes & (rank < slots))
        tl.store(entry + 2, keys + 1, closes & (rank < slots))


def group_keys(
    plan: Plan,
    groups: Buffer,
    bounds: Buffer | None,
    mask: Buffer | None,
    q_len: int,
    kv_len: int,
    causal: bool,
) -> None:
    """``groups`` is dense, and holds zeros."""
    batch, row_max = groups.shape[0], row_maxima(plan, mask)
    chunks = ceil_div(kv_len, _CHUNK_KEYS)
    scratch = plan.empty((batch, kv_len + 3 * chunks), groups.dtype)
    plan.call(Tensor.zero_, scratch)
    mask_rows = 1 if mask is None or mask.shape[2] == 1 else _ROWS
    launch(
        plan, reach_kernel, (batch * ceil_div(q_len, _ROWS),),
        bounds, broadcast_strides(bounds, 3), mask, broadcast_strides(mask, 4),
        row_max, broadcast_strides(row_max, 3), scratch, 1 if mask is None else mask.shape[1],
        q_len, kv_len,
        ROWS=_ROWS, MASK_ROWS=mask_rows, KEYS=_MASK_ENTRIES // mask_rows, CAUSAL=causal,
        CHUNK=_CHUNK_KEYS,
    )  # fmt: skip
    for result in (None, groups):
        launch(
            plan, groups_kernel, (batch * chunks,),
            scratch, result, groups.strides[0], kv_len, key_group_slots(kv_len),
            CHUNK=_CHUNK_KEYS, num_warps=8,
        )  # fmt: skip
