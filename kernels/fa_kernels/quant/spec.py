"""One quantization: what comes before it, its tensors, and how its scales are found."""

from __future__ import annotations

import dataclasses
from typing import Literal, NamedTuple

import torch

from fa_kernels.common.layout import Empty
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.buffer import Operand

NORMS = ("rms_norm", "layer_norm")
PRODUCERS = (*NORMS, "silu", "gelu", "gelu_tanh", "sigmoid")
WIDEST_ROW = 32768  # that a block can hold on chip
LANE_GROUPS = (16, 32, 64, 128, 256, 512)  # sizes whose amax stays within a warp
AMAX_PROGRAMS = 1024
PREFIX_STEP = 16  # no thread's neighbours may lie on both sides of its end, or of a chunk's


@dataclasses.dataclass(frozen=True)
class Producer:
    """Work on ``x`` that is done in the same pass, in fp32.

    A norm gives ``norm(x + other * gate) * (weight + weight_offset) + shift``, and also returns the
    sum under it. An activation gives ``cat(prefix, activation(x) * other)``. Each operand but ``x``
    is a step of its own, and may be absent.
    """

    kind: str
    eps: float = 0.0
    weight_offset: float = 0.0
    rounds: bool = True  # to the dtype of x, before it is quantized

    @property
    def is_norm(self) -> bool:
        return self.kind in NORMS


class QuantInputs(NamedTuple):
    x: Operand  # [rows, width], or [outer, inner, chunks, dim] for outer * inner rows
    scale_or_bound: Operand = None  # fp32: the static scale, or else an upper bound on the amax
    other: Operand = None  # shaped like x
    # These three are [width], or [runs, width] for equal runs of rows, such as a batch's samples.
    weight: Operand = None
    gate: Operand = None
    shift: Operand = None
    prefix: Operand = None  # [rows, a multiple of PREFIX_STEP], in the dtype of x

    @property
    def prefix_width(self) -> int:
        return 0 if self.prefix is None else int(self.prefix.shape[1])

    def steps_by_run(self, rows: int) -> list[tuple[int, int, int]]:
        """For ``weight``, ``gate`` and ``shift``: the rows of a run, and the two strides."""
        return [
            (rows // x.shape[0], *x.strides)
            if x and len(x.shape) == 2
            else (rows, 0, x.strides[0] if x else 0)
            for x in self[3:6]
        ]


class QuantOutputs(NamedTuple):
    """All are dense."""

    codes: Operand
    scales: Operand  # empty under a static scheme
    total: Operand = None  # the sum under a norm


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
    if len(x.shape) == 4:
        rows, width = x.shape[0] * x.shape[1], x.shape[2] * x.shape[3]
    else:
        rows, width = x.shape[0], x.shape[1] + inputs.prefix_width
    return QuantOutputs(
        empty((rows, width), dtype=scheme.dtype),
        empty(scheme.scale_shape((rows,), width), dtype=torch.float32),
        empty(x.shape, dtype=x.dtype) if has_total else None,
    )
