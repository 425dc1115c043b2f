"""FP8 linears in Triton, for any GPU with FP8.

A program takes CHANNELS output channels of one weight, and TOKENS rows. The weights are the MMA's
first operand, so that few tokens waste little of it. Each 128 of the depth are summed apart, and
then added in fp32.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from fa_kernels.common.layout import broadcast_strides, ceil_div, power_of_two
from fa_kernels.common.triton.pdl import wait_for_earlier_kernels
from fa_kernels.linear.spec import BLOCK, MOST_WEIGHTS, LinearInputs, LinearSpec
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.triton_launch import launch

_PIECE = tl.constexpr(BLOCK)
# Each weight's branch gets shared memory of its own, except that Triton 3.6 overlaps two.
_OVERLAPPED = int(triton.__version__.startswith("3.6."))


@triton.jit
def _multiply(
    x, x_scale, x_strides, tokens, rows, codes, scale, bias, out, strides, tile,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, CHANNELS: tl.constexpr, BY_BLOCK: tl.constexpr,
):  # fmt: skip
    """Strides are those of the codes' rows, of the scale, and of the bias."""
    channels = tile.to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    is_stored = (channels < WIDTH)[:, None] & (tokens < rows)[None, :]
    # What lies outside is read from the last row, and not stored.
    channels, tokens = tl.minimum(channels, WIDTH - 1), tl.minimum(tokens, rows - 1)
    columns = tl.arange(0, _PIECE)
    x += tokens[None, :] * x_strides[0] + columns[:, None]
    codes += channels[:, None] * strides[0] + columns[None, :]
    x_scale += tokens[None, :] * x_strides[1]
    scale += (channels // _PIECE if BY_BLOCK else channels)[:, None] * strides[1]
    total = tl.zeros(is_stored.shape, tl.float32)
    for piece in range(tl.cdiv(DEPTH, _PIECE.value)):
        first = piece * _PIECE
        if DEPTH % _PIECE.value:
            weights = tl.load(codes + first, (first + columns < DEPTH)[None, :], 0.0)
            inputs = tl.load(x + first, (first + columns < DEPTH)[:, None], 0.0)
        else:
            weights, inputs = tl.load(codes + first), tl.load(x + first)
        if BY_BLOCK:
            factors = tl.load(scale + piece * strides[2]) * tl.load(x_scale + piece * x_strides[2])
            total += tl.dot(weights, inputs) * factors
        else:
            total = tl.dot(weights, inputs, total, max_num_imprecise_acc=_PIECE)
    if not BY_BLOCK:
        total = total * tl.load(scale) * tl.load(x_scale)
    if bias is not None:
        total += tl.load(bias + channels[:, None] * strides[3]).to(tl.float32)
    out += tokens[None, :] * WIDTH + channels[:, None]
    tl.store(out, total.to(out.dtype.element_ty), is_stored)


@triton.jit(do_not_specialize=["rows"])
def linear_kernel(
    x, x_scale, x_strides, rows,
    codes0, scale0, bias0, out0, strides0,
    codes1, scale1, bias1, out1, strides1,
    codes2, scale2, bias2, out2, strides2,
    WIDTH0: tl.constexpr, WIDTH1: tl.constexpr, WIDTH2: tl.constexpr, DEPTH: tl.constexpr,
    TOKENS: tl.constexpr, CHANNELS: tl.constexpr, BY_BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(PDL)
    END0: tl.constexpr = (WIDTH0 + CHANNELS - 1) // CHANNELS
    END1: tl.constexpr = END0 + (WIDTH1 + CHANNELS - 1) // CHANNELS
    token_tiles = tl.cdiv(rows, TOKENS)
    tile = tl.program_id(0) // token_tiles
    tokens = (tl.program_id(0) % token_tiles).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    if tile < END0:
        _multiply(
            x, x_scale, x_strides, tokens, rows, codes0, scale0, bias0, out0, strides0, tile,
            WIDTH0, DEPTH, CHANNELS, BY_BLOCK,
        )  # fmt: skip
    elif tile < END1:
        if WIDTH1:
            _multiply(
                x, x_scale, x_strides, tokens, rows, codes1, scale1, bias1, out1, strides1,
                tile - END0, WIDTH1, DEPTH, CHANNELS, BY_BLOCK,
            )  # fmt: skip
    elif WIDTH2:
        _multiply(
            x, x_scale, x_strides, tokens, rows, codes2, scale2, bias2, out2, strides2,
            tile - END1, WIDTH2, DEPTH, CHANNELS, BY_BLOCK,
        )  # fmt: skip


def multiply(plan: Plan, spec: LinearSpec, inputs: LinearInputs, outs: Sequence[Buffer]) -> None:
    tokens = min(max(power_of_two(spec.rows), 16), 128)
    # Narrow tiles give a narrow weight enough programs to fill the GPU.
    channels = 128 if spec.rows > 128 else 64 if sum(spec.widths) >= 8192 or tokens > 32 else 32
    stages = 3 if channels == 128 else 4 if tokens > 32 else 6
    shared_bytes = (len(outs) - _OVERLAPPED) * stages * (tokens + channels) * BLOCK
    if len(outs) > 1 and plan.target and shared_bytes > plan.target.shared_memory:
        for weight, out in zip(inputs.weights, outs, strict=True):
            alone = dataclasses.replace(spec, widths=weight.codes.shape[:1])
            multiply(plan, alone, inputs._replace(weights=(weight,)), [out])
        return
    operands: list[Any] = []
    for (codes, scale, bias), out in zip(inputs.weights, outs, strict=True):
        strides = codes.strides[0], *broadcast_strides(scale, 2), *broadcast_strides(bias, 1)
        operands += [codes, scale, bias, out, strides]
    absent = MOST_WEIGHTS - len(outs)
    all_widths = spec.widths + (0,) * absent
    widths: dict[str, Any] = {f"WIDTH{i}": width for i, width in enumerate(all_widths)}
    tiles = sum([ceil_div(width, channels) for width in spec.widths])
    x, x_scale = inputs[:2]
    launch(
        plan, linear_kernel, (tiles * ceil_div(spec.rows, tokens),),
        x, x_scale, (x.strides[0], *broadcast_strides(x_scale, 2)), spec.rows,
        *operands, *[None] * (5 * absent), **widths, DEPTH=spec.depth, TOKENS=tokens,
        CHANNELS=channels, BY_BLOCK=spec.by_block, num_warps=8 if channels == 128 else 4,
        num_stages=stages,
    )  # fmt: skip
