"""Leaves each product to ``torch._scaled_mm``, with its scales in the form that it takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fa_kernels.common.layout import broadcast_strides, ceil_div
from fa_kernels.linear.spec import BLOCK, LinearInputs, LinearSpec
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.plan import Plan

# cuBLAS pads each row of a weight's block scales to a multiple of 4, and torch's two calls differ
# in who adds that padding. So we call torch only at depths that need none.
BLOCK_DEPTH_STEP = 4 * BLOCK


def multiply(plan: Plan, spec: LinearSpec, inputs: LinearInputs, outs: Sequence[Buffer]) -> None:
    x, x_scale = inputs.x, inputs.x_scale
    rows = ceil_div(spec.rows, 4) * 4 if spec.by_block else spec.rows  # as cuBLAS needs them
    # Only the call by row takes a bias in fp32.
    biases = [weight.bias for weight in inputs.weights if weight.bias]
    by_tensor = spec.by_tensor and all(bias.dtype.itemsize == 2 for bias in biases)
    if spec.by_block:
        x, x_scale = _laid_out(plan, x, rows, (0, 1)), _laid_out(plan, x_scale, rows, (1, 0))
    else:
        x_scale = _column(plan, x_scale, 1 if by_tensor else rows)
    for (codes, scale, bias), out in zip(inputs.weights, outs, strict=True):
        if spec.by_block:
            scale = _laid_out(plan, scale, scale.shape[0], (0, 1))
        else:
            scale = _column(plan, scale, 1 if by_tensor else codes.shape[0])
        operands = x, codes.transpose(0, 1), x_scale, scale.transpose(0, 1), bias
        plan.call(_product, spec.rows, *operands, None, spec.dtype, spec.fast_accum, result=out)


def _product(rows: int, *arguments: Any) -> Tensor:
    product = torch._scaled_mm(*arguments)
    return product if len(product) == rows else product[:rows]


def _column(plan: Plan, scale: Buffer, length: int) -> Buffer:
    column = scale.as_strided((length, 1), (broadcast_strides(scale, 2)[0], 1))
    return _laid_out(plan, column, length, (0, 1))


def _laid_out(plan: Plan, x: Buffer, rows: int, order: tuple[int, int]) -> Buffer:
    """Rows that are added hold anything: their results are dropped."""
    if rows == x.shape[0] and x.transpose(0, order[0]).is_contiguous() and not x.misalignment:
        return x
    copy = plan.empty((rows, x.shape[1]), x.dtype, order)
    plan.call(Tensor.copy_, copy.as_strided(x.shape, copy.strides), x)
    return copy
