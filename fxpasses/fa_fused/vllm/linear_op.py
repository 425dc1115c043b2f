"""An FP8 linear with its quant. One graph of vLLM serves all counts of rows, so each call picks."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fa_kernels.linear.cuda.schedule import ROW_BUCKETS
from fa_kernels.linear.dispatch import plan_input_quant, plan_linear
from fa_kernels.linear.profit import gains_by_quantizing
from fa_kernels.linear.spec import LinearInputs, Weight, describe
from fa_kernels.quant.dispatch import in_rows
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.quant.spec import Producer
from fa_kernels.runtime import builds
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.execute import execute
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.registration import define

MOST_ROWS = 128  # beyond them, vLLM's own kernel is as fast
_WARM_UP_ROWS = (1, 2, 4, *(rows for rows in ROW_BUCKETS if rows <= 2 * MOST_ROWS))
_warm: set[Hashable] = set()


def _plan(
    plan: Plan,
    *buffers: Any,
    dtype: torch.dtype,
    weights_are_ready: bool = False,
    scheme: str | None = None,
    producer: str | None = None,
    emulate: str | None = None,
    **producer_options: Any,
) -> list[Buffer]:
    inputs = LinearInputs(buffers[0], buffers[1], (Weight(*buffers[2:5]),), *buffers[5:])
    (rows, depth), backend = inputs.x.shape, "reference" if emulate else "cuda"
    quant = total = None
    if scheme:
        parsed = QuantScheme.parse(scheme)
        made_by = Producer(producer, **producer_options) if producer else None
        quant = in_rows(plan, inputs.of_quant, parsed, made_by)[0]
        fits = quant.scope != "two_pass" and producer in (None, "rms_norm")
        if not (fits and gains_by_quantizing(rows, depth)):
            (inputs, total), quant = plan_input_quant(plan, inputs, quant, backend), None
    spec = describe(inputs, dtype=dtype, quant=quant, weights_are_ready=weights_are_ready)
    if rows <= MOST_ROWS:
        outs = plan_linear(plan, spec, inputs, backend)
    else:
        (codes, scale, bias), outs = inputs.weights[0], [plan.empty((rows, *spec.widths), dtype)]
        operands = inputs.x, codes.transpose(0, 1), inputs.x_scale, scale, bias
        plan.call(torch.ops._C.cutlass_scaled_mm.default, *outs, *operands)
    return [*outs, total] if total else outs


def _run(*tensors: Any, **options: Any) -> list[Tensor]:
    x, x_scale, codes, scale, bias, _, other, _ = tensors
    kind = codes.shape, scale.shape, bias is None, other is None, *options.values()
    if kind not in _warm and x.is_cuda:  # at vLLM's first run, which is before it serves
        with builds.warming():
            for rows in _WARM_UP_ROWS:
                execute(_plan, *_with_rows(rows, x_scale, tensors), **options)
        _warm.add(kind)
    return execute(_plan, *tensors, **options)


def _with_rows(rows: int, x_scale: Tensor | None, tensors: tuple[Any, ...]) -> list[Any]:
    """Stand-ins for the tensors that have a row for each token."""
    by_token = 0, 6, *[1] * (x_scale is not None and len(x_scale) > 1)
    return [
        x.new_zeros(rows, x.shape[1]) if index in by_token and x is not None else x
        for index, x in enumerate(tensors)
    ]


def _shapes(*tensors: Any, dtype: torch.dtype, producer: str | None = None, **_: Any) -> Any:
    x, codes, other = tensors[0], tensors[2], tensors[6]
    out = x.new_empty((x.shape[0], codes.shape[0]), dtype=dtype)
    return [out, x.new_empty(x.shape)] if producer == "rms_norm" and other is not None else [out]


# The tensors are those of `LinearInputs`, with one weight.
VLLM_LINEAR = define(
    "vllm_linear(Tensor x, Tensor? x_scale, Tensor codes, Tensor scale, Tensor? bias,"
    " Tensor? scale_or_bound, Tensor? other, Tensor? norm_weight, *, ScalarType dtype,"
    " bool weights_are_ready=False, str? scheme=None, str? producer=None, float eps=0.0,"
    " float weight_offset=0.0, bool rounds=True, str? emulate=None, bool strict=False) -> Tensor[]",
    _run,
    _shapes,
    only_in_graphs=True,
)
