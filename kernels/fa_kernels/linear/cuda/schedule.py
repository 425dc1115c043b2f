"""How linear.cu cuts a call into blocks."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from fa_kernels.common.layout import ceil_div, power_of_two
from fa_kernels.linear.spec import BLOCK, LinearSpec
from fa_kernels.runtime.target import Target

THREADS = 256  # that multiply
DEEPEST_BY_BLOCK = 1 << 16  # whose scales fit in shared memory
# Rows are rounded up to one of these to pick a tiling, so that a few binaries serve them all.
ROW_BUCKETS = (8, 16, 32, 64, 128, 256, 512, 1024)
# The share of the SMs that clusters of this many blocks can fill. A cluster lies within one GPC.
_FILLED = {1: 1.0, 2: 1.0, 3: 0.887, 4: 0.91, 8: 0.91}


class Tiling(NamedTuple):
    """linear.cu describes these."""

    tokens: int
    channels: int
    splits: int
    pieces: int
    stages: int
    resident: int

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


def block_count(spec: LinearSpec, tiling: Tiling) -> int:
    box = tiling.channels // 2 if spec.activation else tiling.channels
    tiles = sum([ceil_div(width, box) for width in spec.result_widths])
    return tiles * ceil_div(spec.rows, tiling.tokens) * tiling.splits


def step_count(spec: LinearSpec, tiling: Tiling) -> int:
    """The most that one block takes."""
    return ceil_div(ceil_div(spec.depth, tiling.pieces * BLOCK), tiling.splits)


def shared_bytes(spec: LinearSpec, tiling: Tiling) -> int:
    """At least the size of linear.cu's `Shared`, which asserts that."""
    tokens, channels, pieces = tiling.tokens, tiling.channels, tiling.pieces
    padded = 64 * tiling.tiles * tiling.across
    inputs = 0 if spec.quant else pieces * tokens * BLOCK
    ring = tiling.stages * (pieces * channels * BLOCK + inputs)
    depth = ceil_div(spec.depth, pieces * BLOCK) * pieces * BLOCK
    codes = depth * power_of_two(spec.rows) + 128 if spec.quant else 16
    scaled_pieces = step_count(spec, tiling) * pieces if spec.by_block else 1
    scales = 4 * (2 * channels + tokens + scaled_pieces * (tokens + padded // 8))
    whole = max(ring, 4 * tiling.turns * tokens * (channels + 4)) + codes + scales
    return max(whole + 16 * tiling.stages + 16, ring - inputs + (padded - channels) * BLOCK)


def tiling_for(spec: LinearSpec, target: Target) -> Tiling:
    rows = min(max(power_of_two(spec.rows), ROW_BUCKETS[0]), ROW_BUCKETS[-1])
    return _cheapest(spec if spec.quant else dataclasses.replace(spec, rows=rows), target)


@functools.lru_cache(maxsize=1024)
def _cheapest(spec: LinearSpec, target: Target) -> Tiling:
    return min(_candidates(spec, target), key=lambda tiling: _cost(spec, tiling, target))


def _waves(spec: LinearSpec, tiling: Tiling, target: Target) -> int:
    at_once = int(target.multiprocessors * _FILLED[tiling.splits])
    return ceil_div(block_count(spec, tiling), at_once)


def _candidates(spec: LinearSpec, target: Target) -> Iterator[Tiling]:
    """For each split of the depth, the narrowest tiles that take no more waves than the widest."""
    tokens, unit = min(max(power_of_two(spec.rows), 8), 128), 16 if spec.activation else 8
    for splits in _FILLED:
        tilings = [Tiling(tokens, channels, splits, 1, 1, 1) for channels in range(16, 257, unit)]
        narrowest = min(tilings, key=lambda tiling: _waves(spec, tiling, target))
        if fitted := _with_stages(spec, narrowest, target):
            yield fitted


def _with_stages(spec: LinearSpec, tiling: Tiling, target: Target) -> Tiling | None:
    """Stages of up to 32 KB, and as many as fit."""
    rows = tiling.channels + (0 if spec.quant else tiling.tokens)
    most = min(256 // rows, ceil_div(spec.depth, BLOCK) // tiling.splits)
    if ceil_div(spec.depth, BLOCK) < tiling.splits:
        return None
    tiling = tiling._replace(pieces=4 if most >= 4 else 2 if most >= 2 else 1)
    steps = step_count(spec, tiling)
    for stages in range(min(steps, 24), 0, -1):
        tiling = tiling._replace(stages=stages)
        is_ring = stages == steps or (stages >= 3 and stages % tiling.turns == 0)
        if is_ring and shared_bytes(spec, tiling) <= target.shared_memory - 1024:
            return tiling
    return None


def _cost(spec: LinearSpec, tiling: Tiling, target: Target) -> float:
    pieces = step_count(spec, tiling) * tiling.pieces
    loads = pieces * (tiling.channels + tiling.tokens) * BLOCK / 60e3
    results = tiling.tokens * tiling.channels / 8e3 + (0.6 if tiling.splits > 1 else 0)
    return _waves(spec, tiling, target) * (math.hypot(loads, 0) + results)
