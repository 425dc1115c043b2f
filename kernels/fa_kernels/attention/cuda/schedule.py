"""The tiles and splits of the CUDA kernels."""

from __future__ import annotations

from fa_kernels.attention import schedule
from fa_kernels.attention.numerics import has_half_scores
from fa_kernels.attention.schedule import CUDA_KEYS, CUDA_ROWS, Schedule, Tiling, row_tiles
from fa_kernels.attention.spec import AttentionSpec
from fa_kernels.common.layout import padded_dim

MOST_SORTED_ROW_TILES = 1024  # more than these share out evenly enough without being sorted
# Paged keys are gathered into dense tiles once this many (token, head) pairs read the same key.
LEAST_GATHERING_ROWS = 16384
# Decode is shared out by length where one warp might otherwise be left with more keys than this.
MOST_WARP_KEYS = 1024


def prefill_schedule(spec: AttentionSpec) -> Schedule:
    # Over a paged cache, fp16 scores spare the registers for a fourth warpgroup.
    warps = 16 if spec.is_paged and has_half_scores(spec) else 12
    tiling = Tiling(CUDA_ROWS, CUDA_KEYS, warps, 3 if padded_dim(spec.head_dim) > 128 else 4)
    if not spec.is_paged:
        return Schedule(tiling)
    # With a soft cap, the consumers are so slow that gathering their keys gains nothing.
    readers = min(spec.tokens, spec.window) * spec.group if has_half_scores(spec) else 0
    gathered = spec.tokens * spec.group // CUDA_ROWS if readers >= LEAST_GATHERING_ROWS else 0
    return Schedule(tiling, sorts=sorts_row_tiles(spec), gathered_tiles=gathered * spec.kv_heads)


def sorts_row_tiles(spec: AttentionSpec) -> bool:
    """One sequence is in order already. Sorting mixes several, so their keys should fit L2."""
    count = row_tiles(spec, CUDA_ROWS)
    is_shared_out = count * spec.kv_heads > spec.gpu.multiprocessors
    fits = spec.tokens * spec.kv_heads * spec.head_dim <= schedule.L2_SECTION_BYTES
    return spec.batch > 1 and is_shared_out and fits and count <= MOST_SORTED_ROW_TILES


def least_gathered_tiles() -> int:
    """The smallest sequence worth gathering, in row tiles.

    It is below the threshold for a whole call, because the gather kernel is launched anyway.
    """
    return LEAST_GATHERING_ROWS // CUDA_ROWS // 2


def decode_schedules(spec: AttentionSpec) -> list[Schedule]:
    """For small, medium and large blocks, each with as many splits as can all run at once."""
    rows = 16 if spec.group > 8 and not spec.is_wide else 8
    # Sixteen warps leave a thread 128 registers, and it needs more with 16 rows or a wide head.
    at_once = 16 if rows * spec.head_dim <= 1024 else 8
    programs, processors = row_tiles(spec, rows) * spec.kv_heads, spec.gpu.multiprocessors
    schedules = []
    # In a smaller batch no sequence is twice the mean, and in a larger one the search is slow.
    by_length = spec.is_paged and 2 < spec.batch <= 1024
    by_length &= spec.window > MOST_WARP_KEYS * max(at_once * processors // programs, 1)
    for warps in (1, 4, at_once):
        filling = at_once // warps * processors // programs
        splits = schedule.split_count(spec, filling, programs, spec.window, by_length)
        tiling = Tiling(rows, 16, warps, 1, blocks=at_once // warps)
        schedules.append(Schedule(tiling, splits, by_length))
    return schedules


def decode_schedule(spec: AttentionSpec) -> Schedule:
    """Larger blocks leave less to merge, but fill the GPU less evenly."""
    small, medium, large = decode_schedules(spec)
    if medium.by_length:  # measured best where lengths differ, and near the best where they do not
        return medium
    programs = row_tiles(spec, small.tiling.rows) * spec.kv_heads

    def fills(each: Schedule) -> bool:
        return 0.9 <= programs * each.splits / (each.tiling.blocks * spec.gpu.multiprocessors) <= 1

    if fills(large) and spec.window >= 16 * schedule.LEAST_SPLIT_KEYS * large.splits:
        return large
    return medium if fills(medium) or programs < spec.gpu.multiprocessors else small
