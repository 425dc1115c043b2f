"""Summarises a dense mask on the device. `reference.mask.summarize_mask` states the format.

One program reads all heads of one row tile, a strip of several key tiles at a time, and carries
the count of live tiles and the current unmasked run from strip to strip.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa_kernels.attention.numerics import HIDING_GAP
from fa_kernels.attention.schedule import summary_size
from fa_kernels.attention.triton.steps import NEG_INF
from fa_kernels.common.layout import broadcast_strides, ceil_div
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.triton_launch import launch

_HIDING_GAP = tl.constexpr(HIDING_GAP)


@triton.jit
def later(a, b):
    return tl.maximum(a, b)


@triton.jit
def hidden_by_bias(bias, row_max):
    return (bias == NEG_INF) | (bias < row_max - _HIDING_GAP)


@triton.jit(do_not_specialize=["heads", "q_len"])
def summary_kernel(
    mask, strides, row_max, summaries, key_mask, heads, q_len, kv_len,
    ROWS: tl.constexpr, KEYS: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    row_tiles, key_tiles = tl.cdiv(q_len, ROWS), tl.cdiv(kv_len, KEYS)
    program = tl.program_id(0).to(tl.int64)
    batch = program // row_tiles
    # Rows past the end repeat the last one, which changes no answer.
    rows = tl.minimum(program % row_tiles * ROWS + tl.arange(0, ROWS), q_len - 1)
    summary = summaries + program * (2 * key_tiles + 3)
    live_count, run_start, best_length, best_stop = 0, 0, 0, 1
    for strip in range(0, key_tiles, STRIP):
        keys = strip * KEYS + tl.arange(0, STRIP * KEYS)
        live_keys = tl.zeros((STRIP * KEYS,), tl.int32)
        touched_keys = tl.zeros((STRIP * KEYS,), tl.int32)
        for head in range(heads):
            source = mask + batch * strides[0] + tl.cast(head, tl.int64) * strides[1]
            source += rows[:, None] * strides[2] + keys.to(tl.int64)[None, :] * strides[3]
            entries = tl.load(source, mask=keys[None, :] < kv_len, other=0)
            if row_max is None:
                hidden = entries == 0
                touched = hidden
            else:
                bias = entries.to(tl.float32)
                top = tl.load(row_max + (batch * heads + head) * q_len + rows).to(tl.float32)
                hidden = hidden_by_bias(bias, top[:, None])
                touched = hidden | (bias != 0)
            live_keys |= tl.max(tl.where(hidden, 0, 1), 0)
            touched_keys |= tl.max(touched.to(tl.int32), 0)
        live_keys = tl.where(keys < kv_len, live_keys, 0)
        touched_keys = tl.where(keys < kv_len, touched_keys, 0)
        # Row tiles race here, but all of them write the same value.
        tl.store(key_mask + batch * kv_len + keys, live_keys != 0, mask=live_keys != 0)

        tiles = strip + tl.arange(0, STRIP)
        exists = tiles < key_tiles
        live = tl.max(tl.reshape(live_keys, (STRIP, KEYS)), 1)
        ranks = live_count + tl.cumsum(live, 0) - live
        tl.store(summary + 2 + tiles, ranks, mask=exists)
        tl.store(summary + 3 + key_tiles + ranks, tiles, mask=live != 0)
        live_count += tl.sum(live, 0)

        breaks_run = (tl.max(tl.reshape(touched_keys, (STRIP, KEYS)), 1) != 0) | ~exists
        starts = tl.associative_scan(tl.where(breaks_run, tiles + 1, run_start), 0, later)
        lengths = tiles + 1 - starts
        longest = tl.max(lengths, 0)
        stop = tl.min(tl.where(lengths == longest, tiles + 1, key_tiles), 0)
        best_stop = tl.where(longest > best_length, stop, best_stop)
        best_length = tl.maximum(best_length, longest)
        run_start = tl.max(starts, 0)
    tl.store(summary, best_stop - best_length)
    tl.store(summary + 1, best_stop)
    tl.store(summary + 2 + key_tiles, live_count)


def row_maxima(plan: Plan, mask: Buffer | None) -> Buffer | None:
    """Of an additive mask."""
    if mask is None or mask.dtype == torch.bool:
        return None
    maxima = plan.empty(mask.shape[:3], mask.dtype)
    plan.call(Tensor.amax, mask, -1, result=maxima)
    return maxima


def summarize_mask(
    plan: Plan, tiles: Buffer, key_mask: Buffer, mask: Buffer, rows: int, keys: int
) -> None:
    batch, heads, q_len, kv_len = mask.shape
    rows, row_max = 1 if q_len == 1 else rows, row_maxima(plan, mask)
    plan.call(Tensor.zero_, key_mask)
    launch(
        plan, summary_kernel, (batch * ceil_div(q_len, rows),),
        mask, broadcast_strides(mask, 4), row_max, tiles, key_mask, heads, q_len, kv_len,
        ROWS=rows, KEYS=keys, STRIP=max(2, min(4096, 16384 // rows) // keys), num_warps=8,
    )  # fmt: skip


def summary_strides(mask: Buffer | None, rows: int, keys: int) -> tuple[int, int]:
    """How far apart the summaries of two batch entries lie, and those of two row tiles."""
    if mask is None:
        return 0, 0
    batch, _, q_len, kv_len = mask.shape
    return (
        summary_size(1, q_len, kv_len, rows, keys) if batch > 1 else 0,
        summary_size(1, 1, kv_len, rows, keys) if q_len > 1 else 0,
    )
