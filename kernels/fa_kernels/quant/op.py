"""The quant node: FP8 quantization of ``[rows, width]``, with what produces its input."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_kernels.common.layout import Empty
from fa_kernels.quant.dispatch import fastest_quant, plan_quant, unsupported_quant
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.quant.spec import Producer, QuantInputs, QuantOutputs, empty_quant_outputs
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.execute import planned
from fa_kernels.runtime.log import warn_once
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.registration import define


def _plan(
    plan: Plan,
    *buffers: Buffer | None,
    scheme: str,
    producer: str | None = None,
    backend: str = "auto",
    emulate: str | None = None,
    **producer_options: Any,
) -> tuple[Buffer, ...]:
    inputs, parsed = QuantInputs(*buffers), QuantScheme.parse(scheme)
    made_by = Producer(producer, **producer_options) if producer else None
    backend = "reference" if emulate else backend
    if backend in ("cuda", "triton") and (reason := unsupported_quant(backend, plan.target)):
        warn_once(f"quantize_fp8: the {backend} backend cannot serve: {reason}")
        backend = "auto"
    if backend == "auto":
        backend = fastest_quant(plan.target)
    if unsupported_quant(backend, plan.target):
        backend = "reference"
    outputs = empty_quant_outputs(plan.empty, inputs, parsed, made_by)
    plan_quant(plan, outputs, inputs, parsed, made_by, backend)
    return _results(plan.empty, outputs)


def _shapes(x: Tensor, *rest: Any, scheme: str, producer: str | None = None, **_: Any) -> Any:
    inputs, made_by = QuantInputs(x, *rest), Producer(producer) if producer else None
    outputs = empty_quant_outputs(x.new_empty, inputs, QuantScheme.parse(scheme), made_by)
    return _results(x.new_empty, outputs)


def _results(empty: Empty, outputs: QuantOutputs) -> tuple[Any, ...]:
    codes, scales, total = outputs
    return codes, scales, empty((0,), dtype=torch.float32) if total is None else total


# ``given`` is `QuantInputs.scale_or_bound`. Exported programs store the name, so it stays.
QUANTIZE = define(
    "quantize(Tensor x, Tensor? given, Tensor? other, Tensor? weight, Tensor? gate=None,"
    " Tensor? shift=None, Tensor? prefix=None, *, str scheme,"
    " str? producer=None, float eps=0.0, float weight_offset=0.0, bool rounds=True,"
    " str backend='auto', str? emulate=None, bool strict=False) -> (Tensor, Tensor, Tensor)",
    planned(_plan),
    _shapes,
    only_in_graphs=True,
)
COPY = define(
    "copy(Tensor x) -> Tensor",
    lambda x: x.clone(),
    lambda x: torch.empty_like(x),
    only_in_graphs=True,
)
