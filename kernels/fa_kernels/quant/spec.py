"""One quantization: what comes before it, its tensors, and how its scales are found."""

from __future__ import annotations

import dataclasses
from typing import Literal, NamedTuple

import torch

from fa_kernels.common.layout import Empty
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.buffer import Operand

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
    x: Operand  # [rows, width], or [outer, inner, chunks, dim] for outer * inner rows
    scale_or_bound: Operand = None  # fp32: the static scale, or else an upper bound on the amax
    other: Operand = None  # shaped like x
    weight: Operand = None  # [width]


class QuantOutputs(NamedTuple):
    """All are dense."""

    codes: Operand
    scales: Operand  # empty under a static scheme
    total: Operand = None  # x + other, under a norm


@dataclasses.dataclass(frozen=True)
class QuantSpec:
    """What a kernel is asked to do. ``scope`` says where it gets a scale from.

    Under "two_pass", one launch finds the amax and a second one quantizes.
    """

    rows: int
    width: int
    scheme: QuantScheme
    producer: Producer | None
    scope: Literal["static", "group", "row", "two_pass"]

    @property
    def has_norm(self) -> bool:
        return self.producer is not None and self.producer.is_norm

    @property
    def holds_rows(self) -> bool:
        return self.has_norm or self.scope == "row"

    @property
    def scale_count(self) -> int:
        """In two passes: one for the tensor, or one for each very wide row."""
        return self.rows if self.scheme.granularity == "token" else 1


def empty_quant_outputs(
    empty: Empty, inputs: QuantInputs, scheme: QuantScheme, producer: Producer | None
) -> QuantOutputs:
    x = inputs.x
    has_total = producer is not None and producer.is_norm and inputs.other is not None
    return QuantOutputs(
        empty(x.shape, dtype=scheme.dtype),
        empty(scheme.scale_shape(x.shape[:1], x.shape[1]), dtype=torch.float32),
        empty(x.shape, dtype=x.dtype) if has_total else None,
    )
