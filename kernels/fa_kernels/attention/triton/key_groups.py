"""Finds the groups that `fa_kernels.attention.mask` describes.

The first launch notes at each key how far the queries' ranges that start there reach. The second
walks along the keys, and opens a group wherever a range starts that no earlier one reaches.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from fa_kernels.attention.numerics import SWALLOWING_BIAS, key_group_slots
from fa_kernels.attention.triton.mask_summary import hidden_by_bias, later, row_maxima
from fa_kernels.attention.triton.steps import key_ranges
from fa_kernels.common.layout import broadcast_strides, ceil_div
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.triton_launch import launch

_SWALLOWING_BIAS = tl.constexpr(SWALLOWING_BIAS)
_ROWS = 16
_MASK_ENTRIES = 8192  # that a program reads at a time
_WALKED_KEYS = 2048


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
    bounds, bounds_strides, mask, mask_strides, row_max, max_strides, reach, heads, q_len, kv_len,
    ROWS: tl.constexpr, MASK_ROWS: tl.constexpr, KEYS: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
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
    tl.atomic_max(reach + batch * kv_len + first, end, mask=matters, sem="relaxed")


@triton.jit(do_not_specialize=["kv_len", "slots", "stride"])
def groups_kernel(reach, groups, stride, kv_len, slots, KEYS: tl.constexpr):
    batch = tl.program_id(0).to(tl.int64)
    reach += batch * kv_len
    groups += batch * stride
    count, furthest, last_start = 0, 0, 0
    for start in range(0, kv_len, KEYS):
        keys = start + tl.arange(0, KEYS)
        own = tl.load(reach + keys, keys < kv_len, 0)
        before = tl.load(reach + keys - 1, (keys > 0) & (keys < kv_len), 0)
        covered = tl.maximum(tl.associative_scan(before, 0, later), furthest)
        starts = tl.maximum(tl.associative_scan(tl.where(own > 0, keys, 0), 0, later), last_start)
        opens = (own > 0) & (covered <= keys)
        closes = (own == 0) & (covered == keys + 1)
        rank = count + tl.cumsum(opens.to(tl.int32), 0) - 1
        tl.store(groups + keys, tl.minimum(tl.maximum(rank, 0), slots - 1), keys < kv_len)
        entry = groups + kv_len + 1 + 3 * rank
        tl.store(entry, keys, opens & (rank < slots))
        tl.store(entry + 1, starts, closes & (rank < slots))
        tl.store(entry + 2, keys + 1, closes & (rank < slots))
        count, furthest, last_start = tl.max(rank, 0) + 1, tl.max(covered, 0), tl.max(starts, 0)
    tl.store(groups + kv_len, tl.minimum(tl.maximum(count, 1), slots))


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
    reach = plan.empty((batch, kv_len), groups.dtype)
    plan.call(Tensor.zero_, reach)
    mask_rows = 1 if mask is None or mask.shape[2] == 1 else _ROWS
    launch(
        plan, reach_kernel, (batch * ceil_div(q_len, _ROWS),),
        bounds, broadcast_strides(bounds, 3), mask, broadcast_strides(mask, 4),
        row_max, broadcast_strides(row_max, 3), reach, 1 if mask is None else mask.shape[1],
        q_len, kv_len,
        ROWS=_ROWS, MASK_ROWS=mask_rows, KEYS=_MASK_ENTRIES // mask_rows, CAUSAL=causal,
    )  # fmt: skip
    launch(
        plan, groups_kernel, (batch,),
        reach, groups, groups.strides[0], kv_len, key_group_slots(kv_len),
        KEYS=_WALKED_KEYS, num_warps=8,
    )  # fmt: skip
