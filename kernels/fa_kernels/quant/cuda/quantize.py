"""Launches quant.cu."""

from __future__ import annotations

from typing import Any

import torch

from fa_kernels.common.layout import as_float32, broadcast_strides, ceil_div, power_of_two
from fa_kernels.common.pdl import starts_early
from fa_kernels.quant.cuda.steps import quant_constants
from fa_kernels.quant.spec import (
    AMAX_PROGRAMS,
    PRODUCERS,
    Producer,
    QuantInputs,
    QuantOutputs,
    QuantSpec,
)
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.cuda_launch import launch
from fa_kernels.runtime.nvrtc import Constants
from fa_kernels.runtime.plan import Plan

ELEMENTS = 16  # a thread's neighbours: 32 bytes in and 16 out

_SCOPES = ("static", "group", "row", "two_pass")


def _elements(spec: QuantSpec, inputs: QuantInputs) -> int:
    if spec.producer and spec.scope == "row" and spec.rows <= 16 and spec.width <= 1024:
        return 4  # a few short rows are bound by one thread's latency, and not by memory
    widest = max(x.dtype.itemsize for x in (inputs.x, *inputs[3:6]) if x)
    if spec.scope == "row" and (inputs.gate or inputs.shift or widest > inputs.x.dtype.itemsize):
        return 16 // widest  # these rows are bound by the L1 cache, so a warp's loads leave no gaps
    return ELEMENTS


def _tiling(spec: QuantSpec, elements: int, has_other: bool) -> dict[str, int]:
    """It depends on no count of rows, so one binary serves them all."""
    vectors = ceil_div(spec.width, elements)
    threads, lanes, repeats = 128, 128, 1 if spec.scope == "static" and not spec.producer else 2
    if spec.holds_rows and vectors > 512 and spec.producer is None:
        repeats = 4  # smaller blocks wait less at their barrier, and there are registers to spare
    if spec.holds_rows and vectors > 512 and spec.producer and not (spec.has_norm or has_other):
        repeats = 3  # the same, with fewer to spare
    if elements < ELEMENTS:
        repeats = min(max(ceil_div(vectors, threads), 2), 48 // elements)
    if spec.holds_rows and 32 < vectors <= 48 and spec.producer is None:
        repeats = 3  # fewer idle lanes, which would cost as much as busy ones
    if spec.holds_rows:
        repeats = max(repeats, ceil_div(vectors, 1024))
        lanes = max(ceil_div(vectors, repeats), spec.scheme.group_size // elements)
        lanes = power_of_two(lanes) if lanes <= 32 else ceil_div(lanes, 32) * 32
        threads, repeats = threads if lanes <= 32 else lanes, ceil_div(vectors, lanes)
    if spec.holds_rows or (spec.scope == "two_pass" and spec.scale_count > 1):
        vectors = ceil_div(vectors, lanes * repeats) * lanes * repeats
    return {"THREADS": threads, "LANES": lanes, "REPEATS": repeats, "ROW_VECTORS": vectors}


def _is_aligned(x: Buffer | None) -> bool:
    if x is None:
        return True
    steps = [step * x.dtype.itemsize for step in broadcast_strides(x, 0)[:-1]]
    return x.strides[-1] == 1 and not x.misalignment and all(step % 16 == 0 for step in steps)


def row_constants(spec: QuantSpec, inputs: QuantInputs, elements: int) -> Constants:
    """For rows.cuh, which also needs THREADS, LANES, REPEATS and ROW_VECTORS."""
    x, scale_or_bound, other, weight, gate, shift, _ = inputs
    producer = spec.producer or Producer("", rounds=False)
    return {
        **quant_constants(spec.scheme, x.dtype),
        "Weight": (weight or x).dtype,
        "Gate": (gate or x).dtype,
        "Shift": (shift or x).dtype,
        "WIDTH": spec.width,
        "ELEMENTS": elements,
        "ALIGNED": spec.width % elements == 0 and all(map(_is_aligned, (x, *inputs[2:]))),
        "PRODUCER": PRODUCERS.index(producer.kind) if spec.producer else -1,
        "HAS_SCALE_OR_BOUND": scale_or_bound is not None,
        "HAS_OTHER": other is not None,
        "HAS_WEIGHT": weight is not None,
        "HAS_GATE": gate is not None,
        "HAS_SHIFT": shift is not None,
        "BY_RUN": weight is not None and len(weight.shape) == 2,
        "PREFIX": inputs.prefix_width,
        "CHUNK": x.shape[3] if len(x.shape) == 4 else 0,
        "WEIGHT_OFFSET": float(producer.weight_offset),
        "ROUNDS": producer.rounds,
        "SCOPE": _SCOPES.index(spec.scope),
    }


def row_params(spec: QuantSpec, inputs: QuantInputs, total: Buffer | None) -> dict[str, Any]:
    x, scale_or_bound, other, weight = inputs[:4]
    return {
        "x": x,
        "scale_or_bound": scale_or_bound,
        "other": other,
        "weight": weight,
        "total": total,
        "x_strides": x.strides[:2],
        "other_strides": (0, 0) if other is None else other.strides[:2],
        "weight_stride": 0 if weight is None else weight.strides[0],
        "rows": spec.rows,
        "eps": spec.producer.eps if spec.producer else 0.0,
    }


def quantize(plan: Plan, spec: QuantSpec, outputs: QuantOutputs, inputs: QuantInputs) -> None:
    inputs = inputs._replace(scale_or_bound=as_float32(plan, inputs.scale_or_bound))
    elements = _elements(spec, inputs)
    tiling = _tiling(spec, elements, inputs.other is not None)
    blocks = ceil_div(spec.rows * tiling["ROW_VECTORS"], tiling["THREADS"] * tiling["REPEATS"])
    blocks_a_scale = blocks // spec.scale_count if spec.scope == "two_pass" else blocks
    partials_a_scale = min(blocks_a_scale, AMAX_PROGRAMS)
    constants = {**row_constants(spec, inputs, elements), **tiling}
    chunked = (inputs.x, inputs.other) if len(inputs.x.shape) == 4 else (None, None)
    partials = None
    if spec.scope == "two_pass":
        partials = plan.empty([spec.scale_count * partials_a_scale], dtype=torch.float32)

    def run(count: int, finds_amax: bool) -> None:
        launch(
            plan,
            "quant/cuda/quant.cu",
            constants | {"FINDS_AMAX": finds_amax},
            count,
            tiling["THREADS"],
            pdl=starts_early(inputs.x),
            **row_params(spec, inputs, outputs.total),
            gate=inputs.gate,
            shift=inputs.shift,
            prefix=inputs.prefix,
            prefix_strides=broadcast_strides(inputs.prefix, 2),
            steps_by_run=[step for steps in inputs.steps_by_run(spec.rows) for step in steps],
            inner=inputs.x.shape[1],
            chunk_strides=[step for x in chunked for step in broadcast_strides(x, 4)],
            codes=outputs.codes,
            scales=outputs.scales,
            partials=partials,
            blocks_a_scale=blocks_a_scale,
            partials_a_scale=partials_a_scale,
        )

    if partials is not None:
        run(partials.numel(), finds_amax=True)
    run(blocks, finds_amax=False)
