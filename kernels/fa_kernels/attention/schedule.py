"""How a call's work is cut into tiles and splits. `cuda.schedule` adds the CUDA kernels' own."""

from __future__ import annotations

from typing import NamedTuple

from fa_kernels.attention.spec import AttentionSpec
from fa_kernels.common.layout import ceil_div, padded_dim, power_of_two

CUDA_ROWS, CUDA_KEYS = 128, 128  # of a work item of the CUDA prefill kernels, and of its steps
SHORT_QUERY_ROWS = 32  # up to this many (token, head) pairs a sequence, tiles of 16 waste least
MOST_STATISTICS_CHUNKS = 16  # every tile of keys adds the chunks up again, so they must be few
LEAST_SPLIT_KEYS = 128
L2_SECTION_BYTES = 24 << 20

_MOST_SPLIT_KEYS = 16384
_MOST_SPLITS = 128


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a cap, where it lets one more block share a multiprocessor
    blocks: int = 1  # the same for a CUDA kernel: how many blocks have to share one


class Schedule(NamedTuple):
    """All that a call's sizes decide about which kernels it launches."""

    tiling: Tiling
    splits: int = 1
    by_length: bool = False  # for CUDA paged decode: a long sequence may take others' splits
    # For CUDA paged prefill: whether its work is sorted first, and how many key tiles are gathered.
    sorts: bool = False
    gathered_tiles: int = 0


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


def prefill_tiling(spec: AttentionSpec) -> Tiling:
    """Mask summaries and K's scales are made for these tiles too, so they depend on no length."""
    dim = padded_dim(max(spec.head_dim, spec.value_dim))
    if spec.gpu.capability != 90:
        return _PORTABLE_PREFILL[dim > 128]
    tiling = _HOPPER_PREFILL[spec.quantizes_query, max(dim, 64)]
    if spec.mask.kind in ("bool", "bias"):
        # The mask's tiles need shared memory too, and two blocks should still fit.
        if dim == 128 and not spec.quantizes_query:
            return Tiling(128, 64, 8, 2, registers=128)
        return tiling._replace(stages=2, registers=None)
    return tiling


def split_schedule(spec: AttentionSpec) -> Schedule:
    """For Triton's split-KV kernels. Splits follow K's capacity, and share out the live keys."""
    rows = 16 if has_short_queries(spec) else 64
    rows = _tile_rows(spec, rows if spec.is_ragged else spec.queries.length * spec.group)
    programs, processors = row_tiles(spec, rows) * spec.kv_heads, spec.gpu.multiprocessors
    # Two programs a multiprocessor saturate memory, and more only lengthen the merge. FP8 keys
    # take more arithmetic a byte, which eight programs of one warp hide best.
    at_once = 8 if rows == 16 and not spec.is_wide and spec.has_fp8_kv else 2
    filling = ceil_div(at_once * processors * 31 // 32, programs)
    # A tile of queries reaches over the window, and over its own new tokens.
    splits = split_count(spec, filling, programs, min(spec.kv.length, spec.window + rows))
    few = (4 if spec.has_fp8_cache else 2) * processors
    return Schedule(_split_tiling(spec, rows, is_few=programs * splits <= few), splits)


def split_tilings(spec: AttentionSpec) -> list[Tiling]:
    """All that `split_schedule` may pick for paged calls that differ only in their sizes."""
    rows = [_tile_rows(spec, count) for count in ((16, 64) if spec.is_ragged else (spec.group,))]
    tilings = [_split_tiling(spec, count, is_few) for count in rows for is_few in (True, False)]
    return list(dict.fromkeys(tilings))


def row_tiles(spec: AttentionSpec, rows: int) -> int:
    """Tiles of ``rows`` (token, head) pairs for one KV head. If ragged, it is an upper bound."""
    if spec.is_ragged:
        # Each sequence may leave a tile partly empty, and so may the tokens that belong to none.
        return spec.tokens * spec.group // rows + spec.batch + 1
    return spec.batch * ceil_div(spec.queries.length * spec.group, rows)


def has_short_queries(spec: AttentionSpec) -> bool:
    return spec.tokens * spec.group <= SHORT_QUERY_ROWS * spec.batch


def split_count(
    spec: AttentionSpec, filling: int, programs: int, keys: int, by_length: bool = False
) -> int:
    """``filling`` splits of each of ``programs`` would fill the GPU."""
    # One long sequence among short ones must not be left to a single program.
    balancing = min(keys // _MOST_SPLIT_KEYS, 16 * spec.gpu.multiprocessors // programs)
    filling = min(filling, keys // LEAST_SPLIT_KEYS)
    return min(max(filling, balancing if spec.is_paged and not by_length else 1, 1), _MOST_SPLITS)


def piece_count(tokens: int, splits: int, by_length: bool) -> int:
    """The splits of all tokens together. Sharing by length needs some beyond one each."""
    return tokens + ceil_div(tokens, 2) if by_length and splits == 1 else tokens * splits


def _tile_rows(spec: AttentionSpec, rows: int) -> int:
    return min(max(power_of_two(rows), 16), 32 if spec.is_wide else 64)


def _split_tiling(spec: AttentionSpec, rows: int, is_few: bool) -> Tiling:
    if rows > 16 or spec.is_wide:
        return Tiling(rows, 64 if spec.is_paged and not spec.is_wide else 32, 4, 3)
    if not spec.has_fp8_kv:
        return Tiling(rows, 32, 2, 4)
    if spec.has_fp8_cache:  # its scales take registers, and 32 keys a warp would spill
        return Tiling(rows, 32, 2, 3) if is_few else Tiling(rows, 16, 1, 4)
    return Tiling(rows, 64, 4, 3) if is_few else Tiling(rows, 32, 1, 3)


def statistics_chunks(spec: AttentionSpec) -> int:
    """In how many pieces the mean of a head's K and the amax of its V are found."""
    filling = ceil_div(4 * spec.gpu.multiprocessors, spec.batch * spec.kv_heads)
    return min(filling, ceil_div(spec.kv.length, prefill_tiling(spec).keys), MOST_STATISTICS_CHUNKS)


def heads_in_l2(spec: AttentionSpec) -> int:
    """How many KV heads a prefill kernel works on at a time, so that they stay in the L2 cache."""
    key_bytes = (padded_dim(spec.head_dim) + padded_dim(spec.value_dim)) * spec.query_dtype.itemsize
    heads, fitting = spec.batch * spec.kv_heads, L2_SECTION_BYTES // (spec.kv.length * key_bytes)
    return ceil_div(heads, ceil_div(heads, max(1, fitting)))


def summary_size(batch: int, q_len: int, kv_len: int, rows: int, keys: int) -> int:
    """Elements in the tile lists of a ``[batch, *, q_len, kv_len]`` mask; sizes may be symbolic."""
    return batch * ceil_div(q_len, rows) * (2 * ceil_div(kv_len, keys) + 3)
