"""The quant node: FP8 quantization of ``[rows, width]``, with what produces its input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fa_kernels.quant.dispatch import fastest_quant, quantize_into, unsupported_quant
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.quant.spec import Producer, QuantInputs, QuantOutputs, empty_quant_outputs
from fa_kernels.runtime.log import warn_once
from fa_kernels.runtime.registration import define
from fa_kernels.runtime.replay import replayed
from fa_kernels.runtime.target import target_of


def _plan_and_run(
    tensors: Sequence[Any],
    scheme_text: str,
    made_by: tuple[Any, ...],
    backend: str,
    strict: bool,
) -> Sequence[Tensor]:
    producer = Producer(*made_by) if made_by[0] else None
    inputs, scheme = QuantInputs(*tensors), QuantScheme.parse(scheme_text)
    target = target_of(inputs.x.device)
    if backend in ("cuda", "triton") and (reason := unsupported_quant(backend, target)):
        warn_once(f"quantize_fp8: the {backend} backend cannot serve: {reason}")
        backend = "auto"
    if backend == "auto":
        backend = fastest_quant(target)
    if unsupported_quant(backend, target):
        backend = "reference"
    outputs = empty_quant_outputs(inputs, scheme, producer)
    quantize_into(outputs, inputs, scheme, producer, backend, strict)
    return _all_tensors(outputs)


def _all_tensors(outputs: QuantOutputs) -> tuple[Tensor, ...]:
    codes, scales, total = outputs
    return codes, scales, scales.new_empty(0) if total is None else total


def _quantize(
    *tensors: Any,
    scheme: str,
    producer: str | None = None,
    eps: float = 0.0,
    weight_offset: float = 0.0,
    rounds: bool = True,
    backend: str = "auto",
    emulate: str | None = None,
    strict: bool = False,
) -> Sequence[Tensor]:
    made_by = producer, eps, weight_offset, rounds
    backend = "reference" if emulate else backend
    return replayed(_plan_and_run, tensors, scheme, made_by, backend, strict)


def _shapes(*tensors: Any, scheme: str, producer: str | None = None, **_: Any) -> Sequence[Tensor]:
    made = Producer(producer) if producer else None
    return _all_tensors(empty_quant_outputs(QuantInputs(*tensors), QuantScheme.parse(scheme), made))


QUANTIZE = define(
    "quantize(Tensor x, Tensor? given, Tensor? other, Tensor? weight, *, str scheme,"
    " str? producer=None, float eps=0.0, float weight_offset=0.0, bool rounds=True,"
    " str backend='auto', str? emulate=None, bool strict=False) -> (Tensor, Tensor, Tensor)",
    _quantize,
    _shapes,
    only_in_graphs=True,
)
COPY = define(
    "copy(Tensor x) -> Tensor",
    lambda x: x.clone(),
    lambda x: torch.empty_like(x),
    only_in_graphs=True,
)
