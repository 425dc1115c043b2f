"""FP8 quantization in Triton, with its producer.

A program takes ROWS x COLUMNS values, and holds them between their amax and their cast. Those
are whole rows wherever a scale or a norm spans a row. A scale that spans more takes a first
launch of the same kernel, which only leaves partial maxima.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from fa_kernels.common.layout import broadcast_strides, ceil_div, power_of_two
from fa_kernels.common.triton.pdl import wait_for_earlier_kernels
from fa_kernels.quant.spec import AMAX_PROGRAMS, Producer, QuantInputs, QuantOutputs, QuantSpec
from fa_kernels.quant.triton.steps import dynamic_scale, magnitude_bits, quant_constant, scaled
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.triton_launch import launch

_BLOCK = 4096
_PARTIALS = tl.constexpr(AMAX_PROGRAMS)


@triton.jit
def _load(x, strides, inner, rows, columns, valid, CHUNK: tl.constexpr):
    if CHUNK == 0:
        offsets = rows * strides[0] + columns.to(tl.int64) * strides[1]
    else:
        offsets = rows // inner * strides[0] + rows % inner * strides[1]
        offsets += (columns // CHUNK).to(tl.int64) * strides[2]
        offsets += (columns % CHUNK).to(tl.int64) * strides[3]
    return tl.load(x + offsets, mask=valid, other=0.0).to(tl.float32)


@triton.jit
def _activated(x, KIND: tl.constexpr):
    if KIND == "gelu":
        return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":  # (1 + tanh(y)) / 2 = sigmoid(2y)
        return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "sigmoid":
        return tl.sigmoid(x)
    else:
        return x * tl.sigmoid(x)


@triton.jit
def _load_by_run(x, steps, run_rows, rows, columns, valid, WIDTH: tl.constexpr):
    if len(steps) == 1:  # all rows share one load
        values = tl.load(x + columns * steps[0], mask=columns < WIDTH, other=0.0)
    else:
        values = tl.load(x + rows // run_rows * steps[0] + columns * steps[1], valid, 0.0)
    return values.to(tl.float32)


@triton.jit
def _produced(
    x, other, weight, gate, shift, prefix, steps, runs, total, inner, row_count, block, eps,
    PREFIX: tl.constexpr,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    PRODUCER: tl.constexpr, WEIGHT_OFFSET: tl.constexpr, ROUNDS: tl.constexpr,
):  # fmt: skip
    """A block of the values to quantize, with zeros outside the tensor, and where it lies."""
    PIECES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = tl.cast(block // PIECES, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = block % PIECES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    valid = (rows < row_count) & (columns < WIDTH)
    is_own = valid & (columns >= PREFIX) if PREFIX > 0 else valid
    values = _load(x, steps[0], inner, rows, columns - PREFIX, is_own, CHUNK)
    if other is not None:
        others = _load(other, steps[1], inner, rows, columns - PREFIX, is_own, CHUNK)
    if PRODUCER == "rms_norm" or PRODUCER == "layer_norm":
        if gate is not None:
            others *= _load_by_run(gate, steps[3], runs[1], rows, columns, valid, WIDTH)
        if other is not None:
            stored = (values + others).to(x.dtype.element_ty)
            if total is not None:
                tl.store(total + rows * WIDTH + columns, stored, mask=valid)
            values = stored.to(tl.float32)
        if PRODUCER == "layer_norm":
            values = tl.where(valid, values - tl.sum(values, 1)[:, None] * (1.0 / WIDTH), 0.0)
        values *= tl.rsqrt(tl.sum(values * values, 1) * (1.0 / WIDTH) + eps)[:, None]
        if weight is not None:
            weights = _load_by_run(weight, steps[2], runs[0], rows, columns, valid, WIDTH)
            values *= weights + WEIGHT_OFFSET
        if shift is not None:
            values += _load_by_run(shift, steps[4], runs[2], rows, columns, valid, WIDTH)
        values = tl.where(valid, values, 0.0)
    elif PRODUCER is not None:
        values = _activated(values, PRODUCER)
        if other is not None:
            values *= others
        elif PRODUCER == "sigmoid":  # the one activation that does not keep zeros
            values = tl.where(is_own, values, 0.0)
        if prefix is not None:
            values += _load(prefix, steps[5], inner, rows, columns, valid & ~is_own, 0)
    if ROUNDS:
        values = values.to(x.dtype.element_ty).to(tl.float32)
    return values, rows, columns, valid


@triton.jit
def _scale_of(amax_bits, bound, QUANT: tl.constexpr):
    if bound is not None:
        amax = amax_bits.to(tl.float32, bitcast=True)
        amax_bits = magnitude_bits(tl.where(amax > tl.load(bound), tl.load(bound), amax))
    return dynamic_scale(amax_bits, QUANT)


@triton.jit(
    do_not_specialize=[
        "inner", "row_count", "weight_run", "gate_run", "shift_run", "blocks_a_scale",
        "partials_a_scale",
    ]
)  # fmt: skip
def quant_kernel(
    x, other, weight, gate, shift, prefix, steps, scale_or_bound, total, codes, scales, partials,
    inner, row_count, weight_run, gate_run, shift_run, blocks_a_scale, partials_a_scale, eps,
    PREFIX: tl.constexpr,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    PRODUCER: tl.constexpr, WEIGHT_OFFSET: tl.constexpr, ROUNDS: tl.constexpr,
    SCOPE: tl.constexpr, GROUP: tl.constexpr, QUANT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(PDL)
    program, runs = tl.program_id(0), (weight_run, gate_run, shift_run)
    if codes is None:
        largest = tl.zeros((ROWS, COLUMNS), tl.int32)
        first = program // partials_a_scale * blocks_a_scale
        for block in range(program % partials_a_scale, blocks_a_scale, partials_a_scale):
            values, _, _, _ = _produced(
                x, other, weight, gate, shift, prefix, steps, runs, None, inner, row_count,
                first + block, eps, PREFIX, WIDTH, CHUNK, ROWS, COLUMNS, PRODUCER, WEIGHT_OFFSET,
                ROUNDS,
            )  # fmt: skip
            largest = tl.maximum(largest, magnitude_bits(values))
        tl.store(partials + program, tl.max(largest))
    else:
        if SCOPE == "two_pass":  # what the first launch read last is still in the cache
            program = tl.num_programs(0) - 1 - program
        values, rows, columns, valid = _produced(
            x, other, weight, gate, shift, prefix, steps, runs, total, inner, row_count,
            program, eps, PREFIX, WIDTH, CHUNK, ROWS, COLUMNS, PRODUCER, WEIGHT_OFFSET, ROUNDS,
        )  # fmt: skip
        if SCOPE == "static":
            values = scaled(values, tl.load(scale_or_bound).to(tl.float32), QUANT)
        elif SCOPE == "two_pass":
            parts, index = tl.arange(0, _PARTIALS), program // blocks_a_scale
            parts = tl.load(
                partials + index * partials_a_scale + parts, parts < partials_a_scale, 0
            )
            scale = _scale_of(tl.max(parts, 0), scale_or_bound, QUANT)
            tl.store(scales + index, scale, mask=program % blocks_a_scale == 0)
            values = scaled(values, scale, QUANT)
        elif SCOPE == "row":
            scale = _scale_of(tl.max(magnitude_bits(values), 1), scale_or_bound, QUANT)[:, None]
            tl.store(scales + rows, scale, mask=rows < row_count)
            values = scaled(values, scale, QUANT)
        else:
            grouped = tl.reshape(values, (ROWS, COLUMNS // GROUP, GROUP))
            scale = _scale_of(tl.max(magnitude_bits(grouped), 2), scale_or_bound, QUANT)
            first = program % ((WIDTH + COLUMNS - 1) // COLUMNS) * (COLUMNS // GROUP)
            groups = first + tl.arange(0, COLUMNS // GROUP)[None, :]
            exists = (rows < row_count) & (groups < WIDTH // GROUP)
            tl.store(scales + rows * (WIDTH // GROUP) + groups, scale, mask=exists)
            values = tl.reshape(scaled(grouped, scale[:, :, None], QUANT), (ROWS, COLUMNS))
        tl.store(codes + rows * WIDTH + columns, values.to(codes.dtype.element_ty), mask=valid)


def _block_shape(spec: QuantSpec) -> tuple[int, int]:
    columns = power_of_two(spec.width)
    if spec.scope == "two_pass" and spec.scale_count > 1:
        return 1, _BLOCK
    if not spec.holds_rows:
        even = spec.width & -spec.width  # the largest power of two that divides it
        columns = min(even if even >= 64 else columns, _BLOCK)
    return max(1, _BLOCK // columns), columns


def _strides(x: Buffer | None) -> tuple[int, ...]:
    """A single row's stride is made up, so that it is no kernel variant of its own."""
    if x is not None and len(x.shape) == 2 and x.shape[0] == 1:
        return x.shape[1], x.strides[1]
    return broadcast_strides(x, 4)


def quantize(plan: Plan, spec: QuantSpec, outputs: QuantOutputs, inputs: QuantInputs) -> None:
    x, scale_or_bound, other = inputs[:3]
    rows, columns = _block_shape(spec)
    blocks = ceil_div(spec.rows, rows) * ceil_div(spec.width, columns)
    blocks_a_scale = blocks // spec.scale_count if spec.scope == "two_pass" else blocks
    partials_a_scale = min(blocks_a_scale, AMAX_PROGRAMS)
    producer = spec.producer or Producer("", rounds=False)
    by_run = [each.stride() if each else (0,) for each in inputs[3:6]]
    steps = _strides(x), _strides(other), *by_run, _strides(inputs.prefix)
    runs = [each[0] for each in inputs.steps_by_run(spec.rows)]

    def run(programs: int, *results: Buffer | None) -> None:
        launch(
            plan, quant_kernel, (programs,),
            x, *inputs[2:], steps, scale_or_bound, *results, x.shape[1], spec.rows, *runs,
            blocks_a_scale, partials_a_scale, producer.eps, PREFIX=inputs.prefix_width,
            WIDTH=spec.width, CHUNK=0 if len(x.shape) == 2 else x.shape[3],
            ROWS=rows, COLUMNS=columns,
            PRODUCER=producer.kind or None, WEIGHT_OFFSET=producer.weight_offset,
            ROUNDS=producer.rounds, SCOPE=spec.scope, GROUP=spec.scheme.group_size,
            QUANT=quant_constant(spec.scheme), num_warps=min(rows * columns // 1024, 16),
        )  # fmt: skip

    partials = None
    if spec.scope == "two_pass":
        partials = plan.empty([spec.scale_count * partials_a_scale], dtype=torch.int32)
        run(partials.numel(), None, None, None, partials)
    scales = None if spec.scope == "static" else outputs.scales
    run(blocks, outputs.total, outputs.codes, scales, partials)
