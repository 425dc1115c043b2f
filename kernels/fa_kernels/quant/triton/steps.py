"""The steps of FP8 quantization, shared by the quant kernels and the attention epilogues."""

from __future__ import annotations

import dataclasses
import functools
import math

import torch
import triton
import triton.language as tl

from fa_kernels.quant.scheme import QuantScheme

FLOAT_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_LARGEST = torch.finfo(torch.float32).max
_FP32_MAX = tl.constexpr(_LARGEST)
_BF16_MAX = tl.constexpr(torch.finfo(torch.bfloat16).max)
_FP16_MAX = tl.constexpr(torch.finfo(torch.float16).max)


@dataclasses.dataclass(frozen=True)
class Quant:
    """A `QuantScheme` as a compile-time constant. An absent bound is None."""

    static: bool
    inverse: bool
    bounds: bool
    low: float
    high: float
    divisor: float
    scale_offset: float
    scale_min: float
    scale_max: float | None
    scale_floor: float
    scale_dtype: str


@functools.cache
def quant_constant(scheme: QuantScheme | None) -> Quant | None:
    if scheme is None:
        return None
    return Quant(
        static=scheme.is_static,
        inverse=scheme.inverse,
        bounds=math.isfinite(scheme.low) or math.isfinite(scheme.high),
        low=max(scheme.low, -_LARGEST),
        high=min(scheme.high, _LARGEST),
        divisor=scheme.divisor,
        scale_offset=scheme.scale_offset,
        scale_min=scheme.scale_min,
        scale_max=scheme.scale_max if math.isfinite(scheme.scale_max) else None,
        scale_floor=scheme.scale_floor,
        scale_dtype=str(scheme.scale_dtype),
    )


@triton.jit
def magnitude_bits(x):
    """The bits of ``abs(x)``. They order like the values, with NaN on top, as amax needs."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def finite_or_zero(x):
    return tl.where(tl.abs(x) < float("inf"), x, 0.0)


@triton.jit
def dynamic_scale(amax_bits, QUANT: tl.constexpr):
    amax = amax_bits.to(tl.float32, bitcast=True)
    scale = tl.math.div_rn(amax, tl.full(amax.shape, QUANT.divisor, tl.float32))
    scale = scale + tl.full(amax.shape, QUANT.scale_offset, tl.float32)
    scale = tl.maximum(scale, tl.full(amax.shape, QUANT.scale_min, tl.float32))
    if QUANT.scale_max is not None:
        scale = tl.minimum(scale, tl.full(amax.shape, QUANT.scale_max, tl.float32))
    if QUANT.scale_dtype == "torch.bfloat16":
        scale = scale.to(tl.bfloat16).to(tl.float32)
    if QUANT.scale_dtype == "torch.float16":
        scale = scale.to(tl.float16).to(tl.float32)
    scale = tl.maximum(scale, tl.full(amax.shape, QUANT.scale_floor, tl.float32))
    return tl.where(amax == amax, scale, amax)


@triton.jit
def scaled(x, scale, QUANT: tl.constexpr):
    """``clamp(x / scale)`` in fp32. The cast to FP8 that follows saturates by itself."""
    if QUANT.inverse:
        y = x * scale
    else:
        # One Newton step makes the product round as a true division would, at a third of its
        # cost. The clamp keeps infinities from turning into NaN in that step.
        reciprocal = tl.math.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
        y = tl.clamp(x * reciprocal, -1e6, 1e6, propagate_nan=tl.PropagateNan.ALL)
        y = tl.fma(tl.fma(y, scale, -x), -reciprocal, y)
    if QUANT.bounds:
        y = tl.clamp(y, QUANT.low, QUANT.high, propagate_nan=tl.PropagateNan.ALL)
    return y


@triton.jit
def saturated(x, DTYPE: tl.constexpr):
    """Brings fp32 ``x`` into the range of ``DTYPE``. A cast to FP8 does that by itself."""
    if DTYPE.primitive_bitwidth > 8:
        LIMIT: tl.constexpr = (
            _FP16_MAX if tl.float16 == DTYPE else _BF16_MAX if tl.bfloat16 == DTYPE else _FP32_MAX
        )
        x = tl.clamp(x, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    return x


@triton.jit
def without_overflow(x, DTYPE: tl.constexpr):
    """Keeps finite numbers finite in fp16. An infinity came from the inputs, and stays."""
    if tl.float16 == DTYPE:
        x = tl.where(tl.abs(x) == float("inf"), x, saturated(x, DTYPE))
    return x


@triton.jit
def store_output(
    x, out_rows, valid_rows, scales, scale_rows, static_scale,
    WIDTH: tl.constexpr, MODEL_DTYPE: tl.constexpr, QUANT: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Stores a tile of attention output, one head of one token a row, quantized if asked.

    A dynamic scale covers GROUP neighbours in a row, or with GROUP = 0 the whole tile, which is
    then one token. ``scale_rows`` counts (token, head) pairs, or with GROUP = 0 is the token.
    """
    ROWS: tl.constexpr = x.shape[0]
    PADDED: tl.constexpr = x.shape[1]
    channels = tl.arange(0, PADDED)[None, :]
    valid = valid_rows[:, None] & (channels < WIDTH)
    # Rounded weights can add up to more than their total, and take the result past V's largest.
    x = without_overflow(x, MODEL_DTYPE)
    if QUANT is not None:
        # Rounding to the model dtype first gives the codes that the unfused ops would.
        x = tl.where(valid, x, 0.0).to(MODEL_DTYPE).to(tl.float32)
        if QUANT.static:
            x = scaled(x, tl.load(static_scale).to(tl.float32), QUANT)
        elif GROUP == 0:
            scale = dynamic_scale(tl.max(tl.max(magnitude_bits(x), 1), 0), QUANT)
            tl.store(scales + scale_rows, scale)
            x = scaled(x, scale, QUANT)
        else:
            grouped = tl.reshape(x, (ROWS, PADDED // GROUP, GROUP))
            scale = dynamic_scale(tl.max(magnitude_bits(grouped), 2), QUANT)
            groups = tl.arange(0, PADDED // GROUP)[None, :]
            tl.store(
                scales + scale_rows[:, None] * (WIDTH // GROUP) + groups,
                scale,
                mask=valid_rows[:, None] & (groups < WIDTH // GROUP),
            )
            x = tl.reshape(scaled(grouped, scale[:, :, None], QUANT), (ROWS, PADDED))
    tl.store(out_rows[:, None] + channels, x.to(out_rows.dtype.element_ty), mask=valid)
