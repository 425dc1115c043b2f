"""Picks the backend of FP8 linears that share an input, and adds their launches to a plan."""

from __future__ import annotations

import dataclasses

from torch import Tensor

from fa_kernels.common.layout import vectorizable
from fa_kernels.linear import reference, vendor
from fa_kernels.linear.cuda import gemm
from fa_kernels.linear.cuda.schedule import DEEPEST_BY_BLOCK, tiling_for
from fa_kernels.linear.profit import beats_torch
from fa_kernels.linear.spec import LinearInputs, LinearSpec
from fa_kernels.quant.dispatch import plan_quant, unsupported_quant
from fa_kernels.quant.reference import produced
from fa_kernels.quant.spec import Producer, QuantInputs, QuantSpec, empty_quant_outputs
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.nvrtc import missing_compiler
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.target import Target

_BACKENDS = ("cuda", "triton", "reference")  # each is the spare of the one before it


def unsupported_linear(backend: str, spec: LinearSpec, target: Target | None) -> str | None:
    """Why ``cuda`` or ``triton`` cannot multiply there, whatever the rows, or None if it can."""
    if backend == "triton" or target is None or not target.has_fp8:
        return unsupported_quant(backend, target)  # a quant needs the same of a machine
    if target.capability != 90:
        return f"our CUDA matmul is for sm90, and this is {target}"
    if spec.has_e5m2:
        return "our CUDA matmul takes only e4m3"
    if any(size % 16 for size in (spec.depth, *spec.widths)):
        return "our CUDA matmul takes weights whose sizes are multiples of 16"
    if spec.by_block and spec.depth > DEEPEST_BY_BLOCK:
        return f"our CUDA matmul takes block scales up to a depth of {DEEPEST_BY_BLOCK}"
    return missing_compiler()


def plan_linear(plan: Plan, spec: LinearSpec, inputs: LinearInputs, backend: str) -> list[Buffer]:
    """The results, and last the sum under a norm. On a CPU, ``triton`` is its interpreter."""
    if backend == "auto":
        target = None if unsupported_linear("cuda", spec, plan.target) else plan.target
        backend = "cuda" if target and beats_torch(spec, target) else "torch"
    if not spec.rows:
        backend = "reference"
    if backend != "torch":
        kind = spec.depth, spec.widths, spec.by_block, spec.activation, spec.quant
        backend = plan.choose("linear", kind, _BACKENDS[_BACKENDS.index(backend) :])
    if backend != "cuda" and (spec.quant or spec.activation or inputs.residual):
        return _with_neighbours_apart(plan, spec, inputs, backend)
    outs = [plan.empty((spec.rows, width), spec.dtype) for width in spec.result_widths]
    if backend == "reference":
        for weight, out in zip(inputs.weights, outs, strict=True):
            plan.call(reference.product, *inputs[:2], weight, spec.by_block, spec.dtype, result=out)
        return outs
    spec, inputs = _aligned(plan, spec, inputs)
    if backend == "cuda" and gemm.takes(spec):
        gemm.multiply(plan, spec, inputs, outs)
        return outs
    if backend == "cuda":
        from fa_kernels.linear.cuda import launch as cuda

        assert plan.target is not None
        total = inputs.other and plan.empty(inputs.x.shape, inputs.x.dtype)
        cuda.multiply(plan, spec, inputs, outs, total, tiling_for(spec, plan.target))
        return [*outs, total] if total else outs
    if backend == "triton":
        from fa_kernels.linear.triton import linear as triton

        triton.multiply(plan, spec, inputs, outs)
    else:
        vendor.multiply(plan, spec, inputs, outs)
    return outs


def _aligned(plan: Plan, spec: LinearSpec, inputs: LinearInputs) -> tuple[LinearSpec, LinearInputs]:
    x = inputs.x if spec.quant else _row_major(plan, inputs.x)
    residual = inputs.residual and vectorizable(plan, inputs.residual)
    weights = tuple(
        [each._replace(codes=vectorizable(plan, each.codes)) for each in inputs.weights]
    )
    if weights != inputs.weights:  # a copy may still be running
        spec = dataclasses.replace(spec, weights_are_ready=False)
    return spec, inputs._replace(x=x, weights=weights, residual=residual)


def _row_major(plan: Plan, x: Buffer) -> Buffer:
    """TMA and cuBLAS want each row to begin after the last, and check a lone row's stride too."""
    x = x.view(*x.shape) if x.is_contiguous() else x
    return vectorizable(plan, x) if x.strides[0] >= x.shape[1] else plan.copy(x)


def plan_input_quant(
    plan: Plan, inputs: LinearInputs, quant: QuantSpec, backend: str
) -> tuple[LinearInputs, Buffer | None]:
    """In a launch of its own. Returns the inputs that are left, and the sum under a norm."""
    outputs = empty_quant_outputs(plan.empty, inputs.of_quant, quant.scheme, quant.producer)
    plan_quant(plan, outputs, inputs.of_quant, quant.scheme, quant.producer, backend)
    codes, scales, total = outputs
    x_scale = inputs.x_scale or (scales if scales.shape else scales.view(1, 1))
    return LinearInputs(codes, x_scale, inputs.weights), total


def _with_neighbours_apart(
    plan: Plan, spec: LinearSpec, inputs: LinearInputs, backend: str
) -> list[Buffer]:
    total, residual, inputs = None, inputs.residual, inputs._replace(residual=None)
    if spec.quant:
        inputs, total = plan_input_quant(plan, inputs, spec.quant, backend)
    outs = plan_linear(
        plan, dataclasses.replace(spec, quant=None, activation=None), inputs, backend
    )
    if spec.activation:
        gated = QuantInputs(outs[0], other=outs[1])
        outs = [plan.empty(outs[0].shape, spec.dtype)]
        plan.call(produced, gated, Producer(spec.activation), None, result=outs[0])
    if residual:
        plan.call(Tensor.add_, outs[0], residual)
    return [*outs, total] if total else outs
