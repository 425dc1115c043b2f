"""The linear node: up to three FP8 matmuls of one input, with what comes before and after them."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fa_kernels.linear.cuda import gemm
from fa_kernels.linear.cuda.schedule import ROW_BUCKETS
from fa_kernels.linear.dispatch import plan_linear, unsupported_linear
from fa_kernels.linear.spec import LinearInputs, describe
from fa_kernels.quant.dispatch import in_rows
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.quant.spec import Producer
from fa_kernels.runtime import dry_run
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.execute import execute
from fa_kernels.runtime.log import warn_once
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.registration import define


def _plan(
    plan: Plan,
    *buffers: Buffer | None,
    scheme: str | None = None,
    producer: str | None = None,
    eps: float = 0.0,
    weight_offset: float = 0.0,
    rounds: bool = True,
    backend: str = "auto",
    emulate: str | None = None,
    **options: Any,
) -> list[Buffer]:
    inputs, quant = LinearInputs.from_flat(*buffers), None
    if scheme:
        made_by = Producer(producer, eps, weight_offset, rounds) if producer else None
        quant = in_rows(plan, inputs.of_quant, QuantScheme.parse(scheme), made_by)[0]
    spec = describe(inputs, quant=quant, **options)
    backend = "reference" if emulate else backend
    if backend in ("cuda", "triton") and (reason := unsupported_linear(backend, spec, plan.target)):
        warn_once(f"an FP8 linear was compiled for the {backend} backend, but {reason}")
        backend = "reference" if unsupported_linear("triton", spec, plan.target) else "triton"
    return plan_linear(plan, spec, inputs, backend)


def _run(x: Tensor, x_scale: Tensor | None, *rest: Tensor | None, **options: Any) -> list[Tensor]:
    if dry_run.current.get() is not None and x_scale is not None and x.is_cuda:
        _warm_up(x, x_scale, *rest, **options)
    return execute(_plan, x, x_scale, *rest, **options)


def _warm_up(x: Tensor, x_scale: Tensor, *rest: Tensor | None, **options: Any) -> None:
    """Builds the kernels for every count of rows. Only a node of fixed rows has neighbours."""
    if options.get("scheme") or options.get("activation"):
        return
    backend = options.get("backend", "auto")
    calls = dict.fromkeys(ROW_BUCKETS, backend)
    known = {name: options[name] for name in ("dtype", "by_block", "fast_accum") if name in options}
    spec = describe(LinearInputs.from_flat(x, x_scale, *rest), **known)
    # One kernel serves all larger counts, of which `auto` gives it only some.
    many = dataclasses.replace(spec, rows=ROW_BUCKETS[-1] + 1)
    if gemm.takes(many) and (backend == "cuda" or (backend == "auto" and spec.has_bias)):
        calls[many.rows] = "cuda"
    for rows, backend in calls.items():
        scale = x_scale if x_scale.numel() == 1 else x_scale.new_ones(rows, x_scale.shape[1])
        # The kernel is the same without the residual.
        tensors = x.new_zeros(rows, x.shape[1]), scale, *rest[:-1], None
        execute(_plan, *tensors, **options | {"backend": backend})


def _shapes(
    *tensors: Tensor | None, dtype: torch.dtype, activation: str | None = None, **_: Any
) -> list[Tensor]:
    inputs = LinearInputs.from_flat(*tensors)
    x, weights = inputs.x, inputs.weights[:1] if activation else inputs.weights
    outs = [x.new_empty((x.shape[0], weight.codes.shape[0]), dtype=dtype) for weight in weights]
    return outs if inputs.other is None else [*outs, x.new_empty(x.shape)]


# The tensors are those of `LinearInputs`. With a ``scheme``, the quant node's work comes first.
# Under the backend "auto", the count of rows picks between our CUDA kernel and torch's.
LINEAR = define(
    "linear(Tensor x, Tensor? x_scale, Tensor weight0, Tensor scale0, Tensor? bias0,"
    " Tensor? weight1, Tensor? scale1, Tensor? bias1, Tensor? weight2, Tensor? scale2,"
    " Tensor? bias2, Tensor? scale_or_bound, Tensor? other, Tensor? norm_weight, Tensor? residual,"
    " *, ScalarType dtype, bool by_block=False, bool fast_accum=False,"
    " bool weights_are_ready=False, bool feeds_attention=False,"
    " str? activation=None, str? scheme=None, str? producer=None, float eps=0.0,"
    " float weight_offset=0.0, bool rounds=True, str backend='auto', str? emulate=None,"
    " bool strict=False) -> Tensor[]",
    _run,
    _shapes,
    only_in_graphs=True,
)
