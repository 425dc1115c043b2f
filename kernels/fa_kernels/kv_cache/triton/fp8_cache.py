"""Packs heads into the cache that `fa_kernels.kv_cache.fp8_cache` describes, and unpacks them."""

from __future__ import annotations

import triton
import triton.language as tl

from fa_kernels.common.layout import broadcast_strides, ceil_div, padded_dim
from fa_kernels.common.triton.hadamard import hadamard, rotated, rotated_by_butterflies
from fa_kernels.kv_cache.spec import CACHE_CENTRES, cache_rotation
from fa_kernels.quant.triton.steps import (
    dynamic_scale,
    finite_or_zero,
    magnitude_bits,
    saturated,
    scaled,
)
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.triton_launch import launch

CENTRES = tl.constexpr(CACHE_CENTRES)
_UNPACKED_ROWS = 64


@triton.jit
def chosen_centres(k_scales):
    bits = k_scales.to(tl.int16, bitcast=True).to(tl.int32)
    return tl.where(bits < 0, 2, 0) + (bits & 1)


@triton.jit
def _less_nearest_centre(x, centres, valid, sets_centre, restarts, DIM: tl.constexpr):
    """Returns the choice too. Each row of ``centres`` points at the channels of the first one."""
    # All loads come first, so that none waits for a store.
    held = (
        tl.load(centres, mask=valid, other=0.0),
        tl.load(centres + DIM, mask=valid, other=0.0),
        tl.load(centres + 2 * DIM, mask=valid, other=0.0),
    )
    rest, least = x, tl.sum(x * x, 1)[:, None]
    choice = tl.zeros(least.shape, tl.int32)
    unplaced = choice + tl.where(sets_centre, 1, 0)
    for index in tl.static_range(CENTRES):
        centre = tl.where(restarts, 0.0, held[index])
        is_free = tl.max(tl.abs(centre), 1)[:, None] == 0
        takes = tl.where(is_free, unplaced, 0) != 0
        unplaced = tl.where(is_free, 0, unplaced)
        centre = tl.where(takes, finite_or_zero(x), centre)
        tl.store(centres + index * DIM, centre, mask=valid & (takes | restarts))
        distance = tl.sum((x - centre) * (x - centre), 1)[:, None]
        is_nearer = tl.where(is_free != takes, least, distance) < least
        rest, least = tl.where(is_nearer, x - centre, rest), tl.where(is_nearer, distance, least)
        choice = tl.where(is_nearer, index + 1, choice)
    return rest, choice


@triton.jit
def store_packed(
    x, rows, valid_rows, scales, centre_rows, sets_centre, restarts,
    DIM: tl.constexpr, BLOCK: tl.constexpr, QUANT: tl.constexpr,
):  # fmt: skip
    """``x`` holds a head in each row, in fp32. Only K has ``centre_rows``."""
    channels = tl.arange(0, x.shape[1])[None, :]
    valid = valid_rows & (channels < DIM)
    if centre_rows is not None:
        x, choice = _less_nearest_centre(
            x, centre_rows + channels, valid, sets_centre, restarts, DIM
        )
        x = rotated_by_butterflies(x, BLOCK)
    scale = dynamic_scale(tl.max(magnitude_bits(x), 1), QUANT)[:, None]
    if centre_rows is not None:
        bits = scale.to(tl.int32, bitcast=True) & 0x7FFE0000
        scale = (bits | (choice & 1) << 16 | choice >> 1 << 31).to(tl.float32, bitcast=True)
    tl.store(scales, scale.to(tl.bfloat16), mask=valid_rows)
    codes = scaled(x, scale, QUANT).to(tl.float8e4nv)
    tl.store(rows + channels, codes.to(tl.uint8, bitcast=True), mask=valid)


@triton.jit(do_not_specialize=["length"])
def unpack_kernel(
    codes, strides, scales, scale_strides, centre, centre_strides, out, length,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(length, ROWS)
    flat_head = (tl.program_id(0) // tiles).to(tl.int64)
    batch, head = flat_head // HEADS, flat_head % HEADS
    keys = (tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    channels = tl.arange(0, PADDED)[None, :]
    valid = (keys < length) & (channels < DIM)
    codes += batch * strides[0] + head * strides[1] + keys * strides[2] + channels * strides[3]
    x = tl.load(codes, mask=valid, other=0).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    if BLOCK > 1:
        x = rotated(x, hadamard(BLOCK, tl.float16))
    scales += batch * scale_strides[0] + head * scale_strides[1] + keys * scale_strides[2]
    scale = tl.load(scales, mask=keys < length, other=0.0)
    x = x.to(tl.float32) * scale.to(tl.float32)
    if centre is not None:
        centre += batch * centre_strides[0] + head * centre_strides[1]
        choice, chosen = chosen_centres(scale), tl.zeros_like(x)
        for index in tl.static_range(CENTRES):
            row = centre + index * centre_strides[2] + channels * centre_strides[3]
            chosen = tl.where(choice == index + 1, tl.load(row, channels < DIM, 0.0), chosen)
        x += chosen
    OUT: tl.constexpr = out.dtype.element_ty
    tl.store(out + (flat_head * length + keys) * DIM + channels, saturated(x, OUT).to(OUT), valid)


def unpack(plan: Plan, out: Buffer, codes: Buffer, scales: Buffer, centre: Buffer | None) -> None:
    """``out`` is dense."""
    batch, heads, length, dim = codes.shape
    launch(
        plan, unpack_kernel, (batch * heads * ceil_div(length, _UNPACKED_ROWS),),
        codes, broadcast_strides(codes, 4), scales, broadcast_strides(scales, 4),
        centre, broadcast_strides(centre, 4), out, length,
        HEADS=heads, DIM=dim, PADDED=padded_dim(dim), ROWS=_UNPACKED_ROWS,
        BLOCK=1 if centre is None else cache_rotation(dim), num_warps=4 if dim <= 128 else 8,
    )  # fmt: skip
