"""One quantization: what comes before it, its tensors, and how its scales are found."""

from __future__ import annotations

import dataclasses
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fa_kernels.quant.scheme import QuantScheme

PRODUCERS = ("rms_norm", "silu", "gelu", "gelu_tanh")
WIDEST_ROW = 32768  # that a block can hold on chip
LANE_GROUPS = (16, 32, 64, 128, 256, 512)  # sizes whose amax stays within a warp
AMAX_PROGRAMS = 1024


@dataclasses.dataclass(frozen=True)
class Producer:
    """Work on ``x`` that is done in the same pass, in fp32.

    ``rms_norm`` gives ``norm(x + other) * (weight + weight_offset)``, and also returns that sum.
    An activation gives ``activation(x) * other``. ``other`` and ``weight`` may be absent.
    """

    kind: str
    eps: float = 0.0
    weight_offset: float = 0.0
    rounds: bool = True  # to the dtype of x, before it is quantized

    @property
    def is_norm(self) -> bool:
        return self.kind == "rms_norm"


class QuantInputs(NamedTuple):
    x: Tensor  # [rows, width], or [outer, inner, chunks, dim] for outer * inner rows
    given: Tensor | None = None  # fp32: the static scale, or else an upper bound on the amax
    other: Tensor | None = None  # shaped like x
    weight: Tensor | None = None  # [width]


class QuantOutputs(NamedTuple):
    """All are dense."""

    codes: Tensor
    scales: Tensor  # empty under a static scheme
    total: Tensor | None = None  # x + other, under a norm


@dataclasses.dataclass(frozen=True)
class QuantJob:
    """What a kernel is asked to do. A scale comes from ``scope``: "apart" is an earlier launch."""

    rows: int
    width: int
    scheme: QuantScheme
    producer: Producer | None
    scope: Literal["given", "group", "row", "apart"]

    @property
    def has_norm(self) -> bool:
        return self.producer is not None and self.producer.is_norm

    @property
    def holds_rows(self) -> bool:
        return self.has_norm or self.scope == "row"

    @property
    def scale_count(self) -> int:
        """Of a scope that is "apart": one for the tensor, or one for each very wide row."""
        return self.rows if self.scheme.granularity == "token" else 1


def empty_quant_outputs(
    inputs: QuantInputs, scheme: QuantScheme, producer: Producer | None
) -> QuantOutputs:
    x = inputs.x
    has_total = producer is not None and producer.is_norm and inputs.other is not None
    return QuantOutputs(
        x.new_empty(x.shape, dtype=scheme.dtype),
        x.new_empty(scheme.scale_shape(x.shape[:1], x.shape[1]), dtype=torch.float32),
        x.new_empty(x.shape) if has_total else None,
    )
