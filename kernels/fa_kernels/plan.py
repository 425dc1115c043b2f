"""Launch plans: the one place that picks tiles, warps, stages and splits for a call."""

from __future__ import annotations

import dataclasses

from fa_kernels.call import AttentionCall
from fa_kernels.target import NAMED_TARGETS, Target

# Q and K are rotated in blocks of at most this many channels: the matrix fits shared memory.
ROTATION_BLOCK = 128

# P is normalised by its own tile's maximum, times 2**8, so that e4m3's range is spent on each
# tile anew. A tile further than P_REACH (in log2) below the row's maximum no longer matters.
P_SHIFT = 8.0
P_REACH = 32.0

AMAX_PROGRAMS = 1024  # for a per-tensor scale

_LEAST_SPLIT_KEYS = 128
_MOST_SPLIT_KEYS = 16384
_MOST_SPLITS = 128


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a cap, where it lets one more block share a multiprocessor


@dataclasses.dataclass(frozen=True)
class DecodePlan:
    tiling: Tiling
    row_tiles: int
    splits: int


# By (8-bit operands, padded head size), measured. Several small blocks a multiprocessor beat one
# large block, because one block's softmax then overlaps another's MMA.
_HOPPER_PREFILL = {
    (True, 64): Tiling(64, 128, 4, 3, registers=128),
    (True, 128): Tiling(64, 128, 4, 2, registers=168),
    (True, 256): Tiling(64, 128, 8, 2),
    (False, 64): Tiling(64, 128, 4, 2),
    (False, 128): Tiling(64, 64, 4, 3),
    (False, 256): Tiling(128, 64, 8, 2),
}
# Up to head size 128, and above it. Not tuned: these fit 99 KiB of shared memory.
_PORTABLE_PREFILL = (Tiling(64, 64, 4, 2), Tiling(64, 32, 8, 1))


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def power_of_two(size: int) -> int:
    """The least power of two that is at least ``size``."""
    return 1 << max(size - 1, 0).bit_length()


def padded_dim(dim: int) -> int:
    """A head size as the kernels hold it: an 8-bit MMA is at least 32 deep."""
    return max(32, power_of_two(dim))


def _target(call: AttentionCall) -> Target:
    """Off the GPU, the reference and the interpreter follow Hopper's plan."""
    return call.target or NAMED_TARGETS["sm90"]


def prefill_tiling(call: AttentionCall) -> Tiling:
    """Also the grain of mask summaries and K scales, so it depends on no length."""
    dim = padded_dim(max(call.head_dim, call.value_dim))
    if _target(call).capability != 90:
        return _PORTABLE_PREFILL[dim > 128]
    tiling = _HOPPER_PREFILL[call.quantizes_query, max(dim, 64)]
    if call.mask_kind in ("bool", "bias"):
        # The mask's tiles need room too, and two blocks should still fit.
        return dataclasses.replace(tiling, stages=2, registers=None)
    return tiling


def decode_plan(call: AttentionCall) -> DecodePlan:
    """Splits follow the capacity of K; the kernel shares the live keys among them."""
    assert call.batch is not None and call.q_len is not None and call.kv_len is not None
    target = _target(call)
    wide = max(call.head_dim, call.value_dim) > 128
    packed_rows = call.q_len * call.group
    rows = min(max(power_of_two(packed_rows), 16), 32 if wide else 64)
    warps = 4 if wide or rows > 16 else 2
    stages = 3 if wide and target.shared_memory < 128 * 1024 else 4
    row_tiles = ceil_div(packed_rows, rows)
    wanted = _splits_to_fill(target, call.batch * call.kv_heads * row_tiles)
    splits = max(1, min(wanted, call.kv_len // _LEAST_SPLIT_KEYS, _MOST_SPLITS))
    return DecodePlan(Tiling(rows, 32, warps, stages), row_tiles, splits)


def paged_plan(call: AttentionCall) -> DecodePlan:
    """``row_tiles`` is for the whole batch, and for ragged queries is an upper bound."""
    paging = call.paging
    assert paging and paging.tokens and call.batch is not None and call.kv_len is not None
    target = _target(call)
    wide = max(call.head_dim, call.value_dim) > 128
    packed_rows = paging.tokens * call.group
    most_rows = 32 if wide else 64
    if call.q_len == 1:
        rows = min(max(power_of_two(call.group), 16), most_rows)
        row_tiles = call.batch * ceil_div(call.group, rows)
    else:
        rows = most_rows if packed_rows > 32 * call.batch else 16
        # Each sequence may leave a tile partly empty, and so may the tokens that belong to none.
        row_tiles = packed_rows // rows + call.batch + 1
    tiling = _paged_tiling(rows, wide, call.has_fp8_cache, target)

    # The keys that a tile of queries can reach: the window, and the tile's own new tokens.
    reach = min(call.kv_len, paging.window + rows) if paging.window else call.kv_len
    programs = row_tiles * call.kv_heads
    filling = min(_splits_to_fill(target, programs), reach // _LEAST_SPLIT_KEYS)
    # One long sequence among short ones must not be left to a single program.
    balancing = min(reach // _MOST_SPLIT_KEYS, 16 * target.multiprocessors // programs)
    return DecodePlan(tiling, row_tiles, min(max(filling, balancing, 1), _MOST_SPLITS))


def partial_bytes(call: AttentionCall, plan: DecodePlan) -> int:
    """A paged call's partial sums, each with its maximum and total, in fp32."""
    assert call.paging and call.paging.tokens
    rows = call.paging.tokens * call.heads * plan.splits if plan.splits > 1 else 0
    return rows * (padded_dim(call.value_dim) + 2) * 4


def unfused_quant_bytes(call: AttentionCall) -> int:
    """A paged call's 16-bit output, if a light pass quantizes it, and that pass's partial amax."""
    assert call.paging and call.paging.tokens
    return call.paging.tokens * call.heads * call.value_dim * 2 + AMAX_PROGRAMS * 4


def _paged_tiling(rows: int, wide: bool, fp8_cache: bool, target: Target) -> Tiling:
    if wide or target.capability != 90:
        return Tiling(rows, 32, 4, 3)
    if rows > 16:
        return Tiling(rows, 64, 4, 3)
    return Tiling(rows, 64 if fp8_cache else 32, 2, 5)


def _splits_to_fill(target: Target, programs: int) -> int:
    """Nearly two programs a multiprocessor saturate memory. More only lengthen the merge."""
    return ceil_div(15 * target.multiprocessors // 8, programs)


def summary_size(batch: int, q_len: int, kv_len: int, rows: int, keys: int) -> int:
    """Elements in the tile lists of a ``[batch, *, q_len, kv_len]`` mask; sizes may be symbolic."""
    return batch * ceil_div(q_len, rows) * (2 * ceil_div(kv_len, keys) + 3)
