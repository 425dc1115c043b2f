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

SHORT_QUERY_ROWS = 32  # up to this many (token, head) pairs a sequence, tiles of 16 waste least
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
    row_tiles: int  # in the whole batch; for ragged queries, an upper bound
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
        if dim == 128 and not call.quantizes_query:
            return Tiling(128, 64, 8, 2, registers=128)
        return dataclasses.replace(tiling, stages=2, registers=None)
    return tiling


def decode_plan(call: AttentionCall) -> DecodePlan:
    """Splits follow the capacity of K; the kernel shares the live keys among them."""
    assert call.batch is not None and call.q_len is not None and call.kv_len is not None
    rows = _rows_for(call, call.q_len * call.group)
    row_tiles = call.batch * ceil_div(call.q_len * call.group, rows)
    return _split_plan(call, rows, row_tiles, call.kv_len)


def paged_plan(call: AttentionCall) -> DecodePlan:
    paging = call.paging
    assert paging and paging.tokens and call.batch is not None and call.kv_len is not None
    if call.q_len == 1:
        rows = _rows_for(call, call.group)
        row_tiles = call.batch * ceil_div(call.group, rows)
    else:
        packed_rows = paging.tokens * call.group
        rows = _rows_for(call, 16 if packed_rows <= SHORT_QUERY_ROWS * call.batch else 64)
        # Each sequence may leave a tile partly empty, and so may the tokens that belong to none.
        row_tiles = packed_rows // rows + call.batch + 1
    # The keys that a tile of queries can reach: the window, and the tile's own new tokens.
    reach = min(call.kv_len, paging.window + rows) if paging.window else call.kv_len
    return _split_plan(call, rows, row_tiles, reach)


def _is_wide(call: AttentionCall) -> bool:
    return max(call.head_dim, call.value_dim) > 128


def _rows_for(call: AttentionCall, packed_rows: int) -> int:
    return min(max(power_of_two(packed_rows), 16), 32 if _is_wide(call) else 64)


def _split_plan(call: AttentionCall, rows: int, row_tiles: int, reach: int) -> DecodePlan:
    target = _target(call)
    programs, processors = row_tiles * call.kv_heads, target.multiprocessors
    is_small = rows == 16 and not _is_wide(call)
    # Two programs a multiprocessor saturate memory, and more only lengthen the merge. An FP8
    # cache takes more arithmetic a byte, which eight programs of one warp hide best.
    at_once = 8 if is_small and call.has_fp8_cache else 2
    filling = min(ceil_div(at_once * processors * 31 // 32, programs), reach // _LEAST_SPLIT_KEYS)
    # One long sequence among short ones must not be left to a single program.
    balancing = min(reach // _MOST_SPLIT_KEYS, 16 * processors // programs) if call.paging else 1
    splits = min(max(filling, balancing, 1), _MOST_SPLITS)
    if not is_small:
        tiling = Tiling(rows, 64 if call.paging and not _is_wide(call) else 32, 4, 3)
    elif not call.has_fp8_cache:
        tiling = Tiling(rows, 32, 2, 4)
    elif programs * splits <= 2 * processors:
        tiling = Tiling(rows, 64, 4, 3)
    else:
        tiling = Tiling(rows, 32, 1, 3)
    return DecodePlan(tiling, row_tiles, splits)


def partial_bytes(call: AttentionCall, plan: DecodePlan) -> int:
    """A paged call's partial sums, each with its maximum and total, in fp32."""
    assert call.paging and call.paging.tokens
    rows = call.paging.tokens * call.heads * plan.splits if plan.splits > 1 else 0
    return rows * (padded_dim(call.value_dim) + 2) * 4


def unfused_quant_bytes(call: AttentionCall) -> int:
    """A paged call's 16-bit output, if a light pass quantizes it, and that pass's partial amax."""
    assert call.paging and call.paging.tokens
    return call.paging.tokens * call.heads * call.value_dim * 2 + AMAX_PROGRAMS * 4


def summary_size(batch: int, q_len: int, kv_len: int, rows: int, keys: int) -> int:
    """Elements in the tile lists of a ``[batch, *, q_len, kv_len]`` mask; sizes may be symbolic."""
    return batch * ceil_div(q_len, rows) * (2 * ceil_div(kv_len, keys) + 3)
