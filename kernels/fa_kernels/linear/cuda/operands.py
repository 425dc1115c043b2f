"""The constants and parameters that linear.cu and gemm.cu have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fa_kernels.common.layout import broadcast_strides
from fa_kernels.linear.spec import MOST_WEIGHTS, LinearInputs, LinearSpec, Weight
from fa_kernels.quant.spec import PRODUCERS
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.nvrtc import Constants


def weight_slots(inputs: LinearInputs) -> list[Weight]:
    """A kernel's unused slots repeat the last weight."""
    return [*inputs.weights, *inputs.weights[-1:] * MOST_WEIGHTS][:MOST_WEIGHTS]


def operand_constants(spec: LinearSpec, inputs: LinearInputs) -> Constants:
    return {
        "Result": spec.dtype,
        "Bias": next((each.bias.dtype for each in inputs.weights if each.bias), torch.float32),
        "DEPTH": spec.depth,
        "ACTIVATION": PRODUCERS.index(spec.activation) if spec.activation else -1,
    }


def operand_params(
    spec: LinearSpec, inputs: LinearInputs, outs: Sequence[Buffer]
) -> dict[str, Any]:
    weights = weight_slots(inputs)
    return {
        "x_scale": inputs.x_scale,
        "scales": [weight.scale for weight in weights],
        "biases": [weight.bias for weight in weights],
        "bias_strides": [broadcast_strides(weight.bias, 1)[0] for weight in weights],
        "residual": inputs.residual,
        "residual_stride": broadcast_strides(inputs.residual, 2)[0],
        "outs": [*outs, None, None][:MOST_WEIGHTS],
        "widths": [*spec.widths, 0, 0][:MOST_WEIGHTS],
    }
