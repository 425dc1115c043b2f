"""FP8 linears that share one input: their tensors, and what a kernel is asked to do."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch

from fa_kernels.quant.spec import QuantInputs, QuantSpec
from fa_kernels.runtime.buffer import Operand

BLOCK = 128  # block scales span 1 x 128 of the input, and 128 x 128 of a weight
MOST_WEIGHTS = 3


class Weight(NamedTuple):
    codes: Operand  # [width, depth]
    scale: Operand  # fp32: [1, 1], [width, 1], or one for each block
    bias: Operand = None  # [width]


class LinearInputs(NamedTuple):
    x: Operand  # [rows, depth]: FP8 codes, or with a quant what that takes
    x_scale: Operand  # fp32: [1, 1], [rows, 1], or one for each block. None if the quant finds it
    weights: tuple[Weight, ...]
    # The rest of the quant's inputs.
    scale_or_bound: Operand = None
    other: Operand = None
    norm_weight: Operand = None
    residual: Operand = None  # like the one result, to which it is added

    @property
    def of_quant(self) -> QuantInputs:
        return QuantInputs(self.x, self.scale_or_bound, self.other, self.norm_weight)

    def flat(self) -> list[Operand]:
        """In the order of the op's arguments."""
        tensors = [tensor for weight in self.weights for tensor in weight]
        absent = [None] * (3 * MOST_WEIGHTS - len(tensors))
        return [self.x, self.x_scale, *tensors, *absent, *self[3:]]

    @staticmethod
    def from_flat(x: Operand, x_scale: Operand, *rest: Operand) -> LinearInputs:
        slots = [Weight(*rest[first : first + 3]) for first in range(0, 3 * MOST_WEIGHTS, 3)]
        weights = tuple([weight for weight in slots if weight.codes is not None])
        return LinearInputs(x, x_scale, weights, *rest[3 * MOST_WEIGHTS :])


@dataclasses.dataclass(frozen=True)
class LinearSpec:
    """Each result is ``(x * x_scale) @ (codes * scale).T + bias``, rounded to ``dtype``.

    With an ``activation`` there are two weights, and one result: ``activation(first) * second``.
    With a ``quant``, the kernel quantizes ``x`` first.
    """

    rows: int
    depth: int
    widths: tuple[int, ...]
    dtype: torch.dtype
    by_block: bool = False
    activation: str | None = None
    quant: QuantSpec | None = None
    has_e5m2: bool = False
    by_tensor: bool = False  # all scales are single numbers
    has_bias: bool = False
    fast_accum: bool = False  # the whole depth may be summed in the MMA's short accumulator
    # No kernel that may still be running writes the weights, so they can be loaded under PDL.
    weights_are_ready: bool = False
    feeds_attention: bool = False

    @property
    def result_widths(self) -> tuple[int, ...]:
        return self.widths[:1] if self.activation else self.widths


def describe(inputs: LinearInputs, **options: Any) -> LinearSpec:
    """``options`` are the fields that the tensors do not tell."""
    codes = [weight.codes for weight in inputs.weights]
    has_e5m2 = any([x.dtype == torch.float8_e5m2 for x in (inputs.x, *codes)])
    widths = tuple([x.shape[0] for x in codes])
    scales = [inputs.x_scale, *(weight.scale for weight in inputs.weights)]
    by_tensor = all([scale is not None and scale.numel() == 1 for scale in scales])
    rows, depth = inputs.x.shape
    has_bias = any([weight.bias is not None for weight in inputs.weights])
    return LinearSpec(
        rows, depth, widths, has_e5m2=has_e5m2, by_tensor=by_tensor, has_bias=has_bias, **options
    )
