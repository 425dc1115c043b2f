"""Launches gemm.cu."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fa_kernels.common.layout import broadcast_strides, ceil_div
from fa_kernels.linear.cuda.operands import operand_constants, operand_params, weight_slots
from fa_kernels.linear.cuda.schedule import ROW_BUCKETS
from fa_kernels.linear.spec import BLOCK, LinearInputs, LinearSpec
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.cuda_launch import launch
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.target import Target
from fa_kernels.runtime.tensor_map import TensorMap

_TILE, _PEERS = 256, 2  # a cluster's tokens and channels, and its blocks
_THREADS, _SHARED_BYTES = 384, 216 << 10
_LEAST_DEPTH = 7 * BLOCK  # the steps in which the tile before is stored


def takes(spec: LinearSpec) -> bool:
    """Only where the model itself asks for the sums of the short accumulator."""
    is_plain = spec.fast_accum and not spec.by_block and spec.quant is None
    is_large = spec.rows > ROW_BUCKETS[-1] and spec.depth >= _LEAST_DEPTH
    return is_plain and is_large and spec.dtype.itemsize == 2


def estimated_us(spec: LinearSpec, target: Target) -> float:
    """Fitted on an H100 at its power limit, at depths from 1024 to 15360."""
    waves = ceil_div(math.prod(_tiles(spec)), target.multiprocessors // _PEERS)
    return 3 + waves * (spec.depth / BLOCK + 1.7) * 0.8


def _tiles(spec: LinearSpec) -> tuple[int, int]:
    width = _TILE // 2 if spec.activation else _TILE
    return ceil_div(spec.rows, _TILE), sum([ceil_div(each, width) for each in spec.result_widths])


def multiply(plan: Plan, spec: LinearSpec, inputs: LinearInputs, outs: Sequence[Buffer]) -> None:
    assert plan.target is not None
    weights = weight_slots(inputs)
    token_tiles, channel_tiles = _tiles(spec)
    constants = {**operand_constants(spec, inputs), "SHARED_BYTES": _SHARED_BYTES}
    clusters = min(token_tiles * channel_tiles, plan.target.multiprocessors // _PEERS)
    launch(
        plan,
        "linear/cuda/gemm.cu",
        constants,
        clusters * _PEERS,
        _THREADS,
        _SHARED_BYTES,
        _PEERS,
        x_map=TensorMap(inputs.x, _TILE // _PEERS, BLOCK),
        weight_maps=[TensorMap(weight.codes, _TILE // _PEERS, BLOCK) for weight in weights],
        x_scale_stride=broadcast_strides(inputs.x_scale, 2)[0],
        scale_strides=[broadcast_strides(weight.scale, 2)[0] for weight in weights],
        rows=spec.rows,
        token_tiles=token_tiles,
        channel_tiles=channel_tiles,
        **operand_params(spec, inputs, outs),
    )
