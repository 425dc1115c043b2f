"""How linear.cu cuts a call into blocks."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fa_kernels.common.layout import ceil_div, power_of_two
from fa_kernels.linear.spec import BLOCK, LinearSpec
from fa_kernels.runtime.target import Target

_READ_BYTES_PER_US = 4.6e6
THREADS = 256  # that multiply
DEEPEST_BY_BLOCK = 1 << 16  # whose scales fit in shared memory
# Rows are rounded up to one of these to pick a tiling, so that a few binaries serve them all.
ROW_BUCKETS = (8, 16, 32, 64, 128, 256, 512, 1024)
# The share of the SMs that clusters of this many blocks can fill. A cluster lies within one GPC.
_FILLED = {1: 1.0, 2: 1.0, 3: 0.887, 4: 0.91, 6: 0.773, 8: 0.91}
_MOST_PEERS = {8: 1, 16: 2, 32: 2, 64: 4, 128: 4}  # by tokens


class Tiling(NamedTuple):
    """linear.cu describes these."""

    tokens: int
    channels: int
    splits: int
    peers: int
    pieces: int = 1
    stages: int = 1
    resident: int = 1  # blocks on an SM

    @property
    def cluster(self) -> int:
        return self.peers * self.splits

    @property
    def across(self) -> int:
        return 2 if self.channels > 64 else 1

    @property
    def turns(self) -> int:
        return 2 // self.across

    @property
    def tiles(self) -> int:
        return ceil_div(self.channels, 64 * self.across)

    @property
    def loaders(self) -> int:
        """A whole warpgroup can hand its registers to the others, which the largest tiles need."""
        return 128 if self.tiles * self.tokens > 128 else 64


def box_channels(spec: LinearSpec, tiling: Tiling) -> int:
    """Of one weight. A gate and its partner share a block's channels."""
    return tiling.channels // 2 if spec.activation else tiling.channels


def padded_depth(spec: LinearSpec, tiling: Tiling) -> int:
    return ceil_div(spec.depth, tiling.pieces * BLOCK) * tiling.pieces * BLOCK


def block_count(spec: LinearSpec, tiling: Tiling) -> int:
    box = box_channels(spec, tiling)
    tiles = sum([ceil_div(width, box) for width in spec.result_widths])
    return ceil_div(tiles, tiling.peers) * ceil_div(spec.rows, tiling.tokens) * tiling.cluster


def step_count(spec: LinearSpec, tiling: Tiling) -> int:
    """The most that one block takes."""
    return ceil_div(ceil_div(spec.depth, tiling.pieces * BLOCK), tiling.splits)


def shared_bytes(spec: LinearSpec, tiling: Tiling) -> int:
    """At least the size of linear.cu's `Shared`, which asserts that."""
    tokens, channels, pieces = tiling.tokens, tiling.channels, tiling.pieces
    padded = 64 * tiling.tiles * tiling.across
    inputs = 0 if spec.quant else pieces * tokens * BLOCK
    ring = tiling.stages * (pieces * channels * BLOCK + inputs)
    codes = padded_depth(spec, tiling) * power_of_two(spec.rows) + 128 if spec.quant else 16
    scaled_pieces = step_count(spec, tiling) * pieces if spec.by_block else 1
    scales = 4 * (2 * channels + tokens + scaled_pieces * (tokens + padded // 8))
    whole = max(ring, 4 * tiling.turns * tokens * (channels + 4)) + codes + scales
    return max(whole + 16 * tiling.stages + 16, ring - inputs + (padded - channels) * BLOCK)


def in_bucket(spec: LinearSpec) -> LinearSpec:
    rows = min(max(power_of_two(spec.rows), ROW_BUCKETS[0]), ROW_BUCKETS[-1])
    return spec if spec.quant else dataclasses.replace(spec, rows=rows)


def tiling_for(spec: LinearSpec, target: Target) -> Tiling:
    return _fastest(in_bucket(spec), target)


def estimated_us(spec: LinearSpec, tiling: Tiling, target: Target) -> float:
    """Fitted on an H200, to the linears of five models at 1 to 1024 rows."""
    tokens, channels, waves = tiling.tokens, tiling.channels, _waves(spec, tiling, target)
    pieces = step_count(spec, tiling) * tiling.pieces
    inputs = 0 if spec.quant else tokens / tiling.peers + 16 * (tiling.peers == 1)
    intake = pieces * (channels + inputs) / 660
    mmas = pieces * tiling.tiles * tiling.across * (tokens + 64) / (750 if spec.by_block else 1230)
    reads = spec.depth * sum(spec.widths) / waves / _READ_BYTES_PER_US
    overlapped = (intake**4 + mmas**4 + reads**4) ** 0.25
    # The next kernel can start early only on an SM that this one leaves free.
    filled = block_count(spec, tiling) / waves / target.multiprocessors
    crowding = 3.9 * filled**2 * (min(max(spec.rows, 4), 128) / 128) ** 0.5
    splitting = tiling.splits / 4 + 1.6 * (tokens / 128) ** 0.5 if tiling.splits > 1 else 0
    results = min(spec.rows, tokens) * channels / 16e3
    return float(1.7 + waves * (overlapped + crowding + splitting + results))


@functools.lru_cache(maxsize=1024)
def _fastest(spec: LinearSpec, target: Target) -> Tiling:
    tilings = filter(None, (_with_stages(spec, each, target) for each in _shapes(spec, target)))
    return min(tilings, key=lambda tiling: estimated_us(spec, tiling, target))


def _waves(spec: LinearSpec, tiling: Tiling, target: Target) -> int:
    at_once = int(target.multiprocessors * _FILLED[tiling.cluster])
    return ceil_div(block_count(spec, tiling), at_once)


def _shapes(spec: LinearSpec, target: Target) -> Iterator[Tiling]:
    """For each kind of cluster, the narrowest tiles that take the fewest waves."""
    most, unit = min(max(power_of_two(spec.rows), 8), 128), 16 if spec.activation else 8
    all_tokens = (most, most // 2, most // 4) if most >= 64 else (most,)
    is_deep = spec.depth > 3072  # or sharing the work out further gains nothing
    all_splits = (1, 2, 3, 4) if is_deep else (1,)
    for tokens, splits, peers in itertools.product(all_tokens, all_splits, (1, 2, 4)):
        if peers <= _MOST_PEERS[tokens] and peers * splits in _FILLED:
            tilings = [Tiling(tokens, width, splits, peers) for width in range(32, 257, unit)]
            narrowest = min(tilings, key=lambda tiling: _waves(spec, tiling, target))
            yield narrowest._replace(channels=max(narrowest.channels, 64))  # a whole MMA
            if is_deep and peers > 1:
                yield narrowest


def _with_stages(spec: LinearSpec, tiling: Tiling, target: Target) -> Tiling | None:
    """Stages of about 20 KB, and as many as fit."""
    rows = tiling.channels + (0 if spec.quant else tiling.tokens)
    most = min(160 // rows, ceil_div(spec.depth, BLOCK))
    tiling = tiling._replace(pieces=4 if most >= 4 else 2 if most >= 2 else 1)
    # Memory would be idle between two waves, so two blocks share an SM if their registers allow it.
    is_light = tiling.tokens <= 32 and (not spec.quant or spec.rows * spec.depth <= 8192)
    residents = (2, 1) if is_light and _waves(spec, tiling, target) > 1 else (1,)
    steps = step_count(spec, tiling)
    for resident, stages in itertools.product(residents, range(min(steps, 24), 0, -1)):
        tiling = tiling._replace(stages=stages, resident=resident)
        is_ring = stages == steps or (stages >= 3 and stages % tiling.turns == 0)
        if is_ring and shared_bytes(spec, tiling) <= target.shared_memory // resident - 2048:
            return tiling
    return None
