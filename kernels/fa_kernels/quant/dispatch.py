"""Picks a kernel for a quantization, and runs it."""

from __future__ import annotations

import dataclasses
import functools

from torch import Tensor

from fa_kernels.attention.triton.backend import can_run_triton
from fa_kernels.quant import reference
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.quant.spec import (
    LANE_GROUPS,
    WIDEST_ROW,
    Producer,
    QuantInputs,
    QuantJob,
    QuantOutputs,
)
from fa_kernels.runtime.builds import first_that_builds
from fa_kernels.runtime.nvrtc import missing_compiler
from fa_kernels.runtime.target import Target, target_of

_SPARES = {"cuda": ("cuda", "triton", "reference"), "triton": ("triton", "reference")}


def unsupported_quant(backend: str, target: Target | None) -> str | None:
    """Why ``cuda`` or ``triton`` cannot quantize there, or None if it can."""
    if target is None:
        return "the tensors are not on an NVIDIA GPU"
    if not target.has_fp8:
        return f"{target} has no FP8 instructions"
    if backend == "cuda":
        return missing_compiler()
    return None if can_run_triton(target) else "Triton is not installed"


def fastest_quant(target: Target | None) -> str:
    """CUDA is measured faster on sm90. Elsewhere nothing is, and Triton is the portable one."""
    is_measured = target is not None and target.capability == 90
    return "cuda" if is_measured and not unsupported_quant("cuda", target) else "triton"


def quantize_into(
    outputs: QuantOutputs,
    inputs: QuantInputs,
    scheme: QuantScheme,
    producer: Producer | None = None,
    backend: str = "auto",
    strict: bool = False,
) -> None:
    """On a CPU, ``triton`` is its interpreter."""
    if backend == "reference" or inputs.x.numel() == 0:
        return reference.quantize_into(outputs, inputs, scheme, producer)
    if backend == "auto":
        backend = fastest_quant(target_of(inputs.x.device))
    job, arranged = _job(inputs, scheme, producer)
    if backend == "cuda" and arranged.x.dim() > 2:
        backend = "triton"

    def run(name: str) -> None:
        if name == "reference":
            return reference.quantize_into(outputs, inputs, scheme, producer)
        from fa_kernels.quant.cuda import quantize as cuda
        from fa_kernels.quant.triton import quantize as triton

        return (cuda if name == "cuda" else triton).quantize_into(job, outputs, arranged)

    attempts = {name: functools.partial(run, name) for name in _SPARES[backend]}
    first_that_builds("quant", (scheme, producer, job.width, inputs.x.dtype), attempts, strict)


def _job(
    inputs: QuantInputs, scheme: QuantScheme, producer: Producer | None
) -> tuple[QuantJob, QuantInputs]:
    x, other, size = _simplified(inputs.x), inputs.other, scheme.group_size
    if size and size not in LANE_GROUPS:  # each such group is taken as a row
        x, other = (t if t is None else _groups_as_rows(t, size) for t in (x, other))  # type: ignore[assignment]
        scheme = dataclasses.replace(scheme, granularity="token", group_size=0)
    width = x.shape[1] if x.dim() == 2 else x.shape[2] * x.shape[3]
    job = QuantJob(x.numel() // width, width, scheme, producer, "given")
    if scheme.granularity == "group":
        job = dataclasses.replace(job, scope="group")
    elif not scheme.is_static:
        is_one_row = scheme.granularity == "token" or job.rows == 1
        job = dataclasses.replace(
            job, scope="row" if is_one_row and width <= WIDEST_ROW else "apart"
        )
    return job, inputs._replace(x=x, other=other)


def _simplified(x: Tensor) -> Tensor:
    return x.flatten(2).flatten(0, 1) if x.dim() == 4 and x.is_contiguous() else x


def _groups_as_rows(x: Tensor, size: int) -> Tensor:
    rows = x if x.dim() == 2 else x.flatten(2).flatten(0, 1)
    return _simplified(rows.unflatten(1, (-1, 1, size)))
