"""Picks the backend of a quantization, and adds its launches to a plan."""

from __future__ import annotations

import dataclasses
from typing import Any

from fa_kernels.quant import reference
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.quant.spec import (
    LANE_GROUPS,
    PREFIX_STEP,
    WIDEST_ROW,
    Producer,
    QuantInputs,
    QuantOutputs,
    QuantSpec,
)
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.nvrtc import missing_compiler
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.target import Target, has_triton

_BACKENDS = ("cuda", "triton", "reference")  # each is the spare of the one before it


def unsupported_quant(backend: str, target: Target | None) -> str | None:
    """Why ``cuda`` or ``triton`` cannot quantize there, or None if it can."""
    if target is None:
        return "the tensors are not on an NVIDIA GPU"
    if not target.has_fp8:
        return f"{target} has no FP8 instructions"
    if backend == "cuda":
        return missing_compiler()
    return None if has_triton() else "Triton is not installed"


def fastest_quant(target: Target | None) -> str:
    """CUDA is measured to be faster on sm90. On other GPUs, Triton is the portable choice."""
    is_measured = target is not None and target.capability == 90
    return "cuda" if is_measured and not unsupported_quant("cuda", target) else "triton"


def plan_quant(
    plan: Plan,
    outputs: QuantOutputs,
    inputs: QuantInputs,
    scheme: QuantScheme,
    producer: Producer | None,
    backend: str,
) -> None:
    """On a CPU, ``triton`` is its interpreter."""
    if backend != "reference" and inputs.x.numel():
        spec, rows = in_rows(plan, inputs, scheme, producer)
        # Of rows that lie in chunks, CUDA reads only an activation's, in whole vectors.
        has_vectors = producer and rows.x is inputs.x and rows.x.shape[-1] % PREFIX_STEP == 0
        first = _BACKENDS.index(backend if len(rows.x.shape) == 2 or has_vectors else "triton")
        kind = scheme, producer, spec.width, inputs.x.dtype
        if (name := plan.choose("quant", kind, _BACKENDS[first:])) != "reference":
            from fa_kernels.quant.cuda import quantize as cuda
            from fa_kernels.quant.triton import quantize as triton

            return (cuda if name == "cuda" else triton).quantize(plan, spec, outputs, rows)
    plan.call(reference.quantize_into, outputs, inputs, scheme, producer)


def in_rows(
    plan: Plan, inputs: QuantInputs, scheme: QuantScheme, producer: Producer | None
) -> tuple[QuantSpec, QuantInputs]:
    x, other, size = inputs.x, inputs.other, scheme.group_size
    if size and size not in LANE_GROUPS:  # each such group is taken as a row
        x, other = (each and _groups_as_rows(plan, each, size) for each in (x, other))
        scheme = dataclasses.replace(scheme, granularity="token", group_size=0)
    width = x.shape[1] if len(x.shape) == 2 else x.shape[2] * x.shape[3]
    rows, width = x.numel() // width, width + inputs.prefix_width
    if len(x.shape) == 4 and x.is_contiguous() and (other is None or other.is_contiguous()):
        x, other = (each and each.view(rows, width) for each in (x, other))
    scope: Any = scheme.granularity
    if scope in ("token", "tensor"):
        scope = "row" if (scope == "token" or rows == 1) and width <= WIDEST_ROW else "two_pass"
    return QuantSpec(rows, width, scheme, producer, scope), inputs._replace(x=x, other=other)


def _groups_as_rows(plan: Plan, x: Buffer, size: int) -> Buffer:
    if len(x.shape) == 4:
        return (x if x.is_contiguous() else plan.copy(x)).view(1, x.numel() // size, 1, size)
    (rows, width), (row_stride, step) = x.shape, x.strides
    return x.as_strided((rows, width // size, 1, size), (row_stride, size * step, 0, step))
