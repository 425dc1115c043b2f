"""Launch plans: the one place that picks tiles, warps, stages and splits for a call."""

from __future__ import annotations

import dataclasses

import torch

from fa_kernels.attention.spec import AttentionCall
from fa_kernels.quant.spec import AMAX_PROGRAMS
from fa_kernels.runtime.target import NAMED_TARGETS, Target

# Q and K are rotated in blocks of at most this many channels: the matrix fits shared memory.
ROTATION_BLOCK = 128

# P is normalised by its own tile's maximum, times 2**8, so that e4m3's range is spent on each
# tile anew. A tile further than P_REACH (in log2) below the row's maximum no longer matters.
P_SHIFT = 8.0
P_REACH = 48.0

SHORT_QUERY_ROWS = 32  # up to this many (token, head) pairs a sequence, tiles of 16 waste least

HOPPER_ROWS, HOPPER_KEYS = 128, 128  # of a work item of the CUDA prefill kernels, and of its steps
MOST_SORTED_ROW_TILES = 1024  # of CUDA paged prefill; more share out evenly enough as they come
MOST_STATISTICS_CHUNKS = 16  # each tile of keys combines them anew

# A centre of K is judged by samples of this many keys, of which hidden ones drop out. It is too far
# beyond CENTRE_REACH times their spread, where it would add about 40% to attention's error.
CENTRE_SAMPLES, LEAST_CENTRE_SAMPLES = 32, 4
CENTRE_REACH = 2.0
# In fp32, a row of an additive mask that lies wholly below this leaves nothing of the logits.
SWALLOWING_BIAS = -(2.0**50)

CACHE_CENTRES = 3  # of a head of a packed cache

_KEYS_PER_GROUP_SLOT = 16
_L2_SECTION_BYTES = 24 << 20
_LEAST_SPLIT_KEYS = 128
_MOST_SPLIT_KEYS = 16384
_MOST_SPLITS = 128
_LEAST_GATHERING_ROWS = 16384  # (token, head) pairs of one KV head that can see the same key
_SLOT_HEADER_BYTES = 128


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a cap, where it lets one more block share a multiprocessor
    blocks: int = 1  # the same for a CUDA kernel: how many have to share one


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


def packed_rotation(dim: int) -> int:
    """The size of the blocks in which a packed cache's K is rotated. Below 16, none is worth it."""
    block = min(dim & -dim, ROTATION_BLOCK)
    return block if block >= 16 else 1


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


def has_half_scores(call: AttentionCall) -> bool:
    """Whether CUDA prefill adds up Q x K in fp16. INT8 and a soft cap would feel the rounding."""
    return call.query_dtype == torch.float8_e4m3fn and call.softcap is None


def cuda_prefill_tiling(call: AttentionCall) -> Tiling:
    """Over a paged cache, fp16 scores spare the registers for a fourth warpgroup."""
    warps = 16 if call.paging and has_half_scores(call) else 12
    return Tiling(HOPPER_ROWS, HOPPER_KEYS, warps, 3 if padded_dim(call.head_dim) > 128 else 4)


def can_gather(call: AttentionCall) -> bool:
    """With a soft cap, the consumers are too slow to feel how paged keys reach them."""
    return call.q_len is None and has_half_scores(call)


def least_gathering_tokens(call: AttentionCall) -> int:
    return ceil_div(_LEAST_GATHERING_ROWS, call.group)


def least_slots() -> int:
    """For which one sequence is gathered. That is less, as the launch is already paid for."""
    return _LEAST_GATHERING_ROWS // HOPPER_ROWS // 2


def gathered_shape(call: AttentionCall) -> tuple[int, int]:
    """The slots of paged_items.cuh, and the bytes of each. A short call gets none."""
    assert call.paging and call.paging.tokens
    readers = min(call.paging.tokens, _reach(call, 0))
    pays = can_gather(call) and readers >= least_gathering_tokens(call)
    row_tiles = call.paging.tokens * call.group // HOPPER_ROWS if pays else 0
    return row_tiles * call.kv_heads, 2 * call.head_dim * HOPPER_KEYS + _SLOT_HEADER_BYTES


def least_sorting_tokens(call: AttentionCall) -> int:
    """With these, some block of CUDA paged prefill gets more than one item."""
    return ceil_div(_target(call).multiprocessors * HOPPER_ROWS, call.heads)


def sorts_row_tiles(call: AttentionCall) -> bool:
    """One sequence is in order already. Several are mixed by it, so their keys should fit L2."""
    assert call.batch is not None and call.paging and call.paging.tokens
    row_tiles = paged_row_tiles(call, HOPPER_ROWS)
    is_shared_out = row_tiles * call.kv_heads > _target(call).multiprocessors
    fits = call.paging.tokens * call.kv_heads * 2 * call.head_dim <= 2 * _L2_SECTION_BYTES
    return call.batch > 1 and is_shared_out and fits and row_tiles <= MOST_SORTED_ROW_TILES


def statistics_chunks(call: AttentionCall) -> int:
    """In how many pieces the mean of a head's K and the amax of its V are found."""
    assert call.batch is not None and call.kv_len is not None
    filling = ceil_div(4 * _target(call).multiprocessors, call.batch * call.kv_heads)
    return min(filling, ceil_div(call.kv_len, prefill_tiling(call).keys), MOST_STATISTICS_CHUNKS)


def key_group_slots(kv_len: int) -> int:
    """How many groups of keys can have a centre of their own. The length may be symbolic."""
    return kv_len // _KEYS_PER_GROUP_SLOT + 8


def centring_programs(call: AttentionCall) -> int:
    """How many programs share the groups of one head."""
    assert call.batch is not None
    return ceil_div(2 * _target(call).multiprocessors, call.batch * call.kv_heads)


def scales_masked_keys(call: AttentionCall) -> bool:
    """Whether tiles that need a mask read a second copy of K, which has a scale for each key.

    Under its tile's scale, one large key would take the bits of INT8 from the others, even for
    queries that cannot see it. e4m3 has the range to spare, and a code for NaN.
    """
    return call.query_dtype == torch.int8 and call.quantizes_values and call.hides_keys


def heads_in_l2(call: AttentionCall) -> int:
    """How many KV heads a prefill kernel works on at a time, so that they stay in the L2 cache."""
    assert call.batch is not None and call.kv_len is not None
    key_bytes = (padded_dim(call.head_dim) + padded_dim(call.value_dim)) * call.query_dtype.itemsize
    heads = call.batch * call.kv_heads
    return ceil_div(heads, ceil_div(heads, max(1, _L2_SECTION_BYTES // (call.kv_len * key_bytes))))


def paged_plan(call: AttentionCall) -> DecodePlan:
    """For the Triton kernel."""
    if call.q_len == 1:
        rows = _rows_for(call, call.group)
    else:
        rows = _rows_for(call, 16 if _has_short_queries(call) else 64)
    return _split_plan(call, rows, paged_row_tiles(call, rows), _reach(call, rows))


def paged_tilings(call: AttentionCall) -> list[Tiling]:
    """All that `paged_plan` may pick for calls that differ from this one only in their sizes."""
    counts = [call.group] if call.q_len == 1 else [16, 64]
    rows = [_rows_for(call, count) for count in counts]
    tilings = [_split_tiling(call, count, is_few) for count in rows for is_few in (True, False)]
    return list(dict.fromkeys(tilings))


def cuda_plan(call: AttentionCall) -> DecodePlan:
    """For an FP8 cache. Larger blocks leave less to merge, but fill the GPU less evenly."""
    if call.q_len is None:
        return DecodePlan(cuda_prefill_tiling(call), paged_row_tiles(call, HOPPER_ROWS), 1)
    small, medium, large = cuda_decode_plans(call)
    processors = _target(call).multiprocessors

    def fills(plan: DecodePlan) -> bool:
        blocks = plan.row_tiles * call.kv_heads * plan.splits
        return 0.9 <= blocks / (plan.tiling.blocks * processors) <= 1

    if fills(large) and _reach(call, 0) >= 16 * _LEAST_SPLIT_KEYS * large.splits:
        return large
    return medium if fills(medium) or medium.row_tiles * call.kv_heads < processors else small


def cuda_tilings(call: AttentionCall) -> list[Tiling]:
    if call.q_len is None:
        return [cuda_prefill_tiling(call)]
    rows = 16 if call.group > 8 and not call.is_wide else 8
    # Sixteen warps leave a thread 128 registers, and it needs more with 16 rows or a wide head.
    at_once = 16 if rows * call.head_dim <= 1024 else 8
    return [Tiling(rows, 16, warps, 1, blocks=at_once // warps) for warps in (1, 4, at_once)]


def cuda_decode_plans(call: AttentionCall) -> list[DecodePlan]:
    """For each tiling, as many splits as can all run at once."""
    plans = []
    for tiling in cuda_tilings(call):
        row_tiles = paged_row_tiles(call, tiling.rows)
        filling = tiling.blocks * _target(call).multiprocessors // (row_tiles * call.kv_heads)
        plans.append(
            DecodePlan(tiling, row_tiles, _splits(call, filling, row_tiles, _reach(call, 0)))
        )
    return plans


def prefers_splitting(call: AttentionCall) -> bool:
    """Whether ragged queries are known to be too few for a kernel that does not split keys."""
    assert call.paging is not None
    if call.paging.tokens is None or call.batch is None:
        return False
    items = call.paging.tokens * call.heads // HOPPER_ROWS
    return max(items, call.batch * call.kv_heads) < _target(call).multiprocessors // 2 or (
        _has_short_queries(call)
    )


def split_counts(most: int) -> list[int]:
    """A count of splits for each variant of the kernels, which differ at powers of two."""
    return [count for count in range(1, most + 1) if count == most or count == power_of_two(count)]


def _has_short_queries(call: AttentionCall) -> bool:
    assert call.paging and call.paging.tokens is not None and call.batch is not None
    return call.paging.tokens * call.group <= SHORT_QUERY_ROWS * call.batch


def paged_row_tiles(call: AttentionCall, rows: int) -> int:
    assert call.batch is not None
    if call.q_len == 1:
        return call.batch * ceil_div(call.group, rows)
    assert call.paging and call.paging.tokens
    # Each sequence may leave a tile partly empty, and so may the tokens that belong to none.
    return call.paging.tokens * call.group // rows + call.batch + 1


def _reach(call: AttentionCall, new_tokens: int) -> int:
    """The keys that a tile of queries can reach: the window, and the tile's own new tokens."""
    assert call.kv_len is not None
    window = call.paging and call.paging.window
    return min(call.kv_len, window + new_tokens) if window else call.kv_len


def _rows_for(call: AttentionCall, packed_rows: int) -> int:
    return min(max(power_of_two(packed_rows), 16), 32 if call.is_wide else 64)


def _splits(call: AttentionCall, filling: int, row_tiles: int, reach: int) -> int:
    """``filling`` splits would fill the GPU."""
    # One long sequence among short ones must not be left to a single program.
    most_programs = 16 * _target(call).multiprocessors
    balancing = min(reach // _MOST_SPLIT_KEYS, most_programs // (row_tiles * call.kv_heads))
    filling = min(filling, reach // _LEAST_SPLIT_KEYS)
    return min(max(filling, balancing if call.paging else 1, 1), _MOST_SPLITS)


def _split_plan(call: AttentionCall, rows: int, row_tiles: int, reach: int) -> DecodePlan:
    programs, processors = row_tiles * call.kv_heads, _target(call).multiprocessors
    # Two programs a multiprocessor saturate memory, and more only lengthen the merge. An FP8
    # cache takes more arithmetic a byte, which eight programs of one warp hide best.
    at_once = 8 if rows == 16 and not call.is_wide and call.has_fp8_cache else 2
    splits = _splits(call, ceil_div(at_once * processors * 31 // 32, programs), row_tiles, reach)
    few = (4 if call.is_packed else 2) * processors
    tiling = _split_tiling(call, rows, is_few=programs * splits <= few)
    return DecodePlan(tiling, row_tiles, splits)


def _split_tiling(call: AttentionCall, rows: int, is_few: bool) -> Tiling:
    if rows > 16 or call.is_wide:
        return Tiling(rows, 64 if call.paging and not call.is_wide else 32, 4, 3)
    if not call.has_fp8_cache:
        return Tiling(rows, 32, 2, 4)
    if call.is_packed:  # its scales take registers, and 32 keys a warp would spill
        return Tiling(rows, 32, 2, 3) if is_few else Tiling(rows, 16, 1, 4)
    return Tiling(rows, 64, 4, 3) if is_few else Tiling(rows, 32, 1, 3)


def workspace_bytes(call: AttentionCall, splits: int) -> int:
    """What our kernels allocate for a paged call, beyond its results."""
    assert call.paging and call.paging.tokens
    rows = call.paging.tokens * call.heads
    # Partial sums, each with its maximum and total, in fp32.
    partials = rows * splits * (padded_dim(call.value_dim) + 2) * 4 if splits > 1 else 0
    # The 16-bit output, should a light pass quantize it, and that pass's partial amax.
    unfused = rows * call.value_dim * 2 + AMAX_PROGRAMS * 4 if call.output_quant else 0
    return partials + unfused


def summary_size(batch: int, q_len: int, kv_len: int, rows: int, keys: int) -> int:
    """Elements in the tile lists of a ``[batch, *, q_len, kv_len]`` mask; sizes may be symbolic."""
    return batch * ceil_div(q_len, rows) * (2 * ceil_div(kv_len, keys) + 3)
