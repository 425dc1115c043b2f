"""Launches quant.cu."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_kernels.attention.schedule import ceil_div, power_of_two
from fa_kernels.quant.cuda.steps import as_float32, quant_constants
from fa_kernels.quant.spec import (
    AMAX_PROGRAMS,
    PRODUCERS,
    Producer,
    QuantInputs,
    QuantJob,
    QuantOutputs,
)
from fa_kernels.runtime.cuda_launch import launch

ELEMENTS = 16  # a thread's neighbours: 32 bytes in and 16 out

_SCOPES = ("given", "group", "row", "apart")


def _elements(job: QuantJob) -> int:
    """A few short rows with a producer are bound by one thread's latency, and not by memory."""
    is_tiny = job.producer and job.scope == "row" and job.rows <= 16 and job.width <= 1024
    return 4 if is_tiny else ELEMENTS


def _tiling(job: QuantJob, elements: int) -> dict[str, int]:
    """It depends on no count of rows, so one binary serves them all."""
    vectors = ceil_div(job.width, elements)
    threads, lanes, repeats = 128, 128, 1 if job.scope == "given" and not job.producer else 2
    if job.holds_rows and vectors > 512 and job.producer is None:
        repeats = 4  # smaller blocks wait less at their barrier, and there are registers to spare
    if job.holds_rows and 32 < vectors <= 48 and job.producer is None:
        repeats = 3  # fewer idle lanes, which would cost as much as busy ones
    if job.holds_rows:
        repeats = max(repeats, ceil_div(vectors, 1024))
        lanes = max(ceil_div(vectors, repeats), job.scheme.group_size // elements)
        lanes = power_of_two(lanes) if lanes <= 32 else ceil_div(lanes, 32) * 32
        threads, repeats = threads if lanes <= 32 else lanes, ceil_div(vectors, lanes)
    if job.holds_rows or (job.scope == "apart" and job.scale_count > 1):
        vectors = ceil_div(vectors, lanes * repeats) * lanes * repeats
    return {"THREADS": threads, "LANES": lanes, "REPEATS": repeats, "ROW_VECTORS": vectors}


def _is_aligned(x: Tensor | None) -> bool:
    if x is None:
        return True
    row_bytes = x.stride(0) * x.element_size() if x.dim() == 2 and len(x) > 1 else 0
    return x.stride(-1) == 1 and x.data_ptr() % 16 == 0 and row_bytes % 16 == 0


def quantize_into(job: QuantJob, outputs: QuantOutputs, inputs: QuantInputs) -> None:
    x, given, other, weight = inputs
    elements = _elements(job)
    tiling = _tiling(job, elements)
    blocks = ceil_div(job.rows * tiling["ROW_VECTORS"], tiling["THREADS"] * tiling["REPEATS"])
    blocks_a_scale = blocks // job.scale_count if job.scope == "apart" else blocks
    partials_a_scale = min(blocks_a_scale, AMAX_PROGRAMS)
    producer = job.producer or Producer("", rounds=False)
    constants = {
        **quant_constants(job.scheme, x.dtype),
        **tiling,
        "Weight": x.dtype if weight is None else weight.dtype,
        "WIDTH": job.width,
        "ELEMENTS": elements,
        "ALIGNED": job.width % elements == 0 and all(map(_is_aligned, (x, other, weight))),
        "PRODUCER": PRODUCERS.index(producer.kind) if job.producer else -1,
        "HAS_GIVEN": given is not None,
        "HAS_OTHER": other is not None,
        "HAS_WEIGHT": weight is not None,
        "WEIGHT_OFFSET": float(producer.weight_offset),
        "ROUNDS": producer.rounds,
        "SCOPE": _SCOPES.index(job.scope),
    }
    partials = None
    if job.scope == "apart":
        partials = x.new_empty(job.scale_count * partials_a_scale, dtype=torch.float32)

    def run(count: int, finds_amax: bool) -> None:
        launch(
            "quant",
            constants | {"FINDS_AMAX": finds_amax},
            count,
            tiling["THREADS"],
            overlaps=True,
            x=x,
            other=other,
            weight=weight,
            given=as_float32(given),
            total=outputs.total,
            codes=outputs.codes,
            scales=outputs.scales,
            partials=partials,
            x_strides=x.stride(),
            other_strides=(0, 0) if other is None else other.stride(),
            weight_stride=0 if weight is None else weight.stride(0),
            rows=job.rows,
            blocks_a_scale=blocks_a_scale,
            partials_a_scale=partials_a_scale,
            eps=producer.eps,
        )

    if partials is not None:
        run(len(partials), finds_amax=True)
    run(blocks, finds_amax=False)
