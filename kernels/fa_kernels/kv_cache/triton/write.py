"""Norms and rotates Q and K, and quantizes K and V into a cache, in one launch.

A program takes a few heads of one token of Q, K or V. It holds the first and the second channel
of each rotated pair apart, and the channels that are not rotated as a third piece. Packing joins
them, and so needs all channels of a power of two to be rotated, or none.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import triton
import triton.language as tl

from fa_kernels.common.layout import broadcast_strides, ceil_div, head_stride, power_of_two
from fa_kernels.common.pdl import starts_early
from fa_kernels.common.triton.pdl import wait_for_earlier_kernels
from fa_kernels.kv_cache.spec import CACHE_SCHEME, Rotation, Tables, Write, cache_rotation
from fa_kernels.kv_cache.triton.fp8_cache import CENTRES, store_packed
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.quant.triton.steps import quant_constant, saturated, scaled, without_overflow
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.triton_launch import launch

_BLOCK_HEADS = 8  # unless a norm spans all


@triton.jit
def _load_pairs(rows, stride, valid, PAIRS: tl.constexpr, PADDED: tl.constexpr, STEP: tl.constexpr):
    """A STEP of 0 gives both of a pair the same entry, 1 splits the row in half, 2 interleaves."""
    if STEP == 2:
        channels = tl.arange(0, 2 * PADDED)[None, :]
        both = tl.load(rows + channels * stride, mask=valid & (channels < 2 * PAIRS), other=0.0)
        return tl.split(tl.reshape(both.to(tl.float32), (both.shape[0], PADDED, 2)))
    else:
        channels = tl.arange(0, PADDED)[None, :]
        first = tl.load(rows + channels * stride, mask=valid & (channels < PAIRS), other=0.0)
        channels = channels + STEP * PAIRS
        second = tl.load(rows + channels * stride, valid & (channels < (STEP + 1) * PAIRS), 0.0)
        return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _store(rows, channels, valid, values, divisor, MODEL: tl.constexpr, QUANT: tl.constexpr):
    OUT: tl.constexpr = rows.dtype.element_ty
    values = without_overflow(values, MODEL).to(MODEL).to(tl.float32)
    if divisor is not None:
        if OUT.primitive_bitwidth == 8:
            values = scaled(values, divisor, QUANT)
        else:
            values = tl.math.div_rn(values, tl.broadcast_to(divisor, values.shape))
    if divisor is not None or OUT != MODEL:
        values = saturated(values, OUT)
    tl.store(rows + channels, values.to(OUT), mask=valid)


@triton.jit
def _mean(terms, DIM: tl.constexpr, HEADS: tl.constexpr, SPANS: tl.constexpr):
    """What these terms add to a mean over the channels of a norm."""
    if SPANS:
        return tl.sum(terms) * (1.0 / (HEADS * DIM))
    else:
        return tl.sum(terms, 1, keep_dims=True) * (1.0 / DIM)


@triton.jit
def _offset(weight, OFFSET: tl.constexpr):
    return weight if OFFSET == 0 else weight + OFFSET  # the compiler keeps an addition of zero


@triton.jit
def _write_heads(
    x, x_strides, out, out_strides, scale, scale_strides, weight, bias, centre, limit,
    batch, token, tokens, block, slots, cos, cos_strides, sin, sin_strides, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, PLACE: tl.constexpr, PAGE: tl.constexpr,
    PAIRS: tl.constexpr, PADDED_PAIRS: tl.constexpr, PADDED_REST: tl.constexpr, PACKS: tl.constexpr,
    STEP: tl.constexpr, TABLE_STEP: tl.constexpr, WEIGHT_OFFSET: tl.constexpr, QUANT: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, SPANS: tl.constexpr, LAYER_NORM: tl.constexpr,
    TABLES_BY_HEAD: tl.constexpr,
):  # fmt: skip
    MODEL: tl.constexpr = x.dtype.element_ty
    heads = (block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]).to(tl.int64)
    valid = heads < HEADS
    rows = x + batch * x_strides[0] + heads * x_strides[1] + token * x_strides[2]
    others = 2 * PAIRS + tl.arange(0, PADDED_REST)[None, :]
    rest = tl.load(rows + others * x_strides[3], valid & (others < DIM), 0.0).to(tl.float32)
    one = tl.full((1, 1), True, tl.int1)
    if PAIRS > 0:
        a, b = _load_pairs(rows, x_strides[3], valid, PAIRS, PADDED_PAIRS, STEP)
        # Ahead of the norm's barriers, so that the tables come from memory along with the heads.
        has_table = valid if TABLES_BY_HEAD else one
        if TABLES_BY_HEAD:
            cos, sin = cos + heads * cos_strides[1], sin + heads * sin_strides[1]
        cos_a, cos_b = _load_pairs(cos, cos_strides[3], has_table, PAIRS, PADDED_PAIRS, TABLE_STEP)
        sin_a, sin_b = _load_pairs(sin, sin_strides[3], has_table, PAIRS, PADDED_PAIRS, TABLE_STEP)
    if LAYER_NORM:
        mean = _mean(rest, DIM, HEADS, SPANS) if 2 * PAIRS < DIM else 0.0
        if PAIRS > 0:
            mean += _mean(a + b, DIM, HEADS, SPANS)
        # The padding has to stay zero, or it would add to the variance.
        rest = tl.where(valid & (others < DIM), rest - mean, 0.0)
        if PAIRS > 0:
            is_pair = valid & (tl.arange(0, PADDED_PAIRS)[None, :] < PAIRS)
            a, b = tl.where(is_pair, a - mean, 0.0), tl.where(is_pair, b - mean, 0.0)
    if eps is not None:
        squares = _mean(rest * rest, DIM, HEADS, SPANS) if 2 * PAIRS < DIM else 0.0
        if PAIRS > 0:
            squares += _mean(a * a + b * b, DIM, HEADS, SPANS)
        factor = tl.rsqrt(squares + eps)
        rest *= factor
    has_weight = valid if SPANS else one
    if weight is not None:
        if SPANS:
            weight += heads * DIM
        for_rest = tl.load(weight + others, has_weight & (others < DIM), 0.0)
        rest *= _offset(for_rest.to(tl.float32), WEIGHT_OFFSET)
    if bias is not None:
        if SPANS:
            bias += heads * DIM
        rest += tl.load(bias + others, has_weight & (others < DIM), 0.0).to(tl.float32)
    if PAIRS > 0:
        if eps is not None:
            a, b = a * factor, b * factor
        if weight is not None:
            for_a, for_b = _load_pairs(weight, 1, has_weight, PAIRS, PADDED_PAIRS, STEP)
            a, b = a * _offset(for_a, WEIGHT_OFFSET), b * _offset(for_b, WEIGHT_OFFSET)
        if bias is not None:
            for_a, for_b = _load_pairs(bias, 1, has_weight, PAIRS, PADDED_PAIRS, STEP)
            a, b = a + for_a, b + for_b
        a, b = a * cos_a - b * sin_a, b * cos_b + a * sin_b

    if PLACE != "same":
        token = tl.load(slots).to(tl.int64) + (token if PLACE == "run" else 0)
        if PLACE == "slot":
            valid &= (token >= 0) & (token // PAGE < limit)
            batch, token = token // PAGE, token % PAGE
        else:
            token = tl.where(token < 0, token + limit, token)
            tl.device_assert((token >= 0) & (token < limit), "a cache position is out of bounds")
            valid &= (token >= 0) & (token < limit)
    rows = out + batch * out_strides[0] + heads * out_strides[1] + token * out_strides[2]
    if PACKS > 0:
        whole = rest
        if PAIRS > 0:
            both = tl.join(a, b) if STEP == 2 else tl.permute(tl.join(a, b), (0, 2, 1))
            whole = without_overflow(tl.reshape(both, (BLOCK_HEADS, DIM)), MODEL)
            whole = whole.to(MODEL).to(tl.float32)
        if centre is not None:
            centre += (batch * HEADS + heads) * (CENTRES * DIM)
        scale += batch * scale_strides[0] + heads * scale_strides[1] + token * scale_strides[2]
        restarts = (token == 0) & (tokens == (1 if PLACE == "run" else 0))
        store_packed(whole, rows, valid, scale, centre, tokens == 1, restarts, DIM, PACKS, QUANT)
    else:
        divisor = None
        if scale is not None:
            divisor = tl.load(scale + heads * scale_strides, mask=valid, other=1.0).to(tl.float32)
        if 2 * PAIRS < DIM:
            _store(rows, others, valid & (others < DIM), rest, divisor, MODEL, QUANT)
        if PAIRS > 0 and STEP == 2:
            channels = tl.arange(0, 2 * PADDED_PAIRS)[None, :]
            both = tl.reshape(tl.join(a, b), (BLOCK_HEADS, 2 * PADDED_PAIRS))
            _store(rows, channels, valid & (channels < 2 * PAIRS), both, divisor, MODEL, QUANT)
        elif PAIRS > 0:
            channels = tl.arange(0, PADDED_PAIRS)[None, :]
            _store(rows, channels, valid & (channels < PAIRS), a, divisor, MODEL, QUANT)
            _store(rows + PAIRS, channels, valid & (channels < PAIRS), b, divisor, MODEL, QUANT)


@triton.jit(
    do_not_specialize=["slots_stride", "tokens", "q_limit", "k_limit", "v_limit"],
    do_not_specialize_on_alignment=["slots"],
)
def heads_kernel(
    q, q_strides, q_out, q_out_strides, q_scale, q_scale_strides, q_weight, q_bias, q_limit,
    k, k_strides, k_out, k_out_strides, k_scale, k_scale_strides, k_weight, k_bias, k_limit,
    v, v_strides, v_out, v_out_strides, v_scale, v_scale_strides, v_weight, v_bias, v_limit,
    centre, slots, slots_stride, cos, cos_strides, sin, sin_strides, tokens, eps,
    Q: tl.constexpr, K: tl.constexpr, V: tl.constexpr, Q_BLOCKS: tl.constexpr,
    KV_BLOCKS: tl.constexpr, BLOCKS: tl.constexpr, PAIRS: tl.constexpr, PADDED_PAIRS: tl.constexpr,
    STEP: tl.constexpr, TABLE_STEP: tl.constexpr, WEIGHT_OFFSET: tl.constexpr, QUANT: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, SPANS: tl.constexpr, LAYER_NORM: tl.constexpr,
    TABLES_BY_HEAD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(PDL)
    block, flat_token = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS
    batch, token = (flat_token // tokens).to(tl.int64), (flat_token % tokens).to(tl.int64)
    if slots is not None:
        slots += token * slots_stride
    if cos is not None:
        cos += batch * cos_strides[0] + token * cos_strides[2]
        sin += batch * sin_strides[0] + token * sin_strides[2]
    if block < Q_BLOCKS:
        if q is not None:
            _write_heads(
                q, q_strides, q_out, q_out_strides, q_scale, q_scale_strides, q_weight, q_bias,
                None, q_limit, batch, token, tokens, block, slots,
                cos, cos_strides, sin, sin_strides, eps,
                Q.heads, Q.dim, tl.constexpr(Q.place), Q.page, PAIRS, PADDED_PAIRS, Q.padded_rest,
                Q.packs, STEP, TABLE_STEP, WEIGHT_OFFSET, QUANT, BLOCK_HEADS, SPANS, LAYER_NORM,
                TABLES_BY_HEAD,
            )  # fmt: skip
    elif block < Q_BLOCKS + KV_BLOCKS:
        _write_heads(
            k, k_strides, k_out, k_out_strides, k_scale, k_scale_strides, k_weight, k_bias, centre,
            k_limit, batch, token, tokens, block - Q_BLOCKS, slots,
            cos, cos_strides, sin, sin_strides, eps,
            K.heads, K.dim, tl.constexpr(K.place), K.page, PAIRS, PADDED_PAIRS, K.padded_rest,
            K.packs, STEP, TABLE_STEP, WEIGHT_OFFSET, QUANT, BLOCK_HEADS, SPANS, LAYER_NORM,
            TABLES_BY_HEAD,
        )  # fmt: skip
    elif v is not None:
        _write_heads(
            v, v_strides, v_out, v_out_strides, v_scale, v_scale_strides, v_weight, v_bias, None,
            v_limit, batch, token, tokens, block - Q_BLOCKS - KV_BLOCKS, slots,
            None, 0, None, 0, None,
            V.heads, V.dim, tl.constexpr(V.place), V.page, 0, 1, V.padded_rest,
            V.packs, 0, 0, 0.0, QUANT, BLOCK_HEADS, False, False, False,
        )  # fmt: skip


@dataclasses.dataclass(frozen=True)
class _Shape:
    heads: int
    dim: int
    place: str
    page: int
    padded_rest: int
    packs: int  # the block of `cache_rotation`, or 0


def _arguments(write: Write | None, pairs: int) -> tuple[tuple[Any, ...], _Shape | None]:
    if write is None:
        return (*[None] * 8, 0), None
    x, out, place, scale, weight, _, bias = write
    pages, heads, page, dim = out.shape
    x_strides, out_strides = broadcast_strides(x, 4), broadcast_strides(out, 4)[:3]
    limit = pages if place == "slot" else page
    packs = cache_rotation(dim) * write.packs
    shape = _Shape(
        heads, dim, place, page * (place == "slot"), power_of_two(dim - 2 * pairs), packs
    )
    scale_strides = broadcast_strides(scale, 4)[:3] if packs else head_stride(scale)
    return (x, x_strides, out, out_strides, scale, scale_strides, weight, bias, limit), shape


def write_heads(
    plan: Plan,
    q: Write | None,
    k: Write,
    v: Write | None,
    slots: Buffer | None,
    tables: Tables | None,
) -> None:
    """Only Q and K are rotated. Rows of each ``out``, and each weight and bias, are dense."""
    rotation, cos, sin = tables or Tables(Rotation(0), None, None)
    tables_by_head = any(table is not None and table.shape[1] > 1 for table in (cos, sin))
    block_heads, warps = _BLOCK_HEADS, 2
    if rotation.spans_heads:
        block_heads = power_of_two(max(k.x.shape[1], q.x.shape[1] if q else 0))
        # Tables by head take registers for each channel that a warp holds.
        per_warp = 512 if tables_by_head else 2048
        warps = min(max(block_heads * power_of_two(k.x.shape[3]) // per_warp, 2), 16)
    writes = zip((q, k, v), (rotation.pairs, rotation.pairs, 0), strict=True)
    arguments, shapes = zip(*(_arguments(*pair) for pair in writes), strict=True)
    blocks = [ceil_div(shape.heads, block_heads) if shape else 0 for shape in shapes]
    batch, _, tokens, _ = k.x.shape
    assert k.centre is None or k.centre.shape[2] == CENTRES.value
    step = 2 if rotation.interleaved else 1
    launch(
        plan, heads_kernel, (batch * tokens * sum(blocks),),
        *arguments[0], *arguments[1], *arguments[2], k.centre,
        slots, 0 if slots is None or k.place == "run" else slots.strides[0],
        cos, broadcast_strides(cos, 4), sin, broadcast_strides(sin, 4), tokens, rotation.eps,
        Q=shapes[0], K=shapes[1], V=shapes[2], Q_BLOCKS=blocks[0], KV_BLOCKS=blocks[1],
        BLOCKS=sum(blocks), PAIRS=rotation.pairs, PADDED_PAIRS=power_of_two(rotation.pairs),
        STEP=step, TABLE_STEP=0 if rotation.compact else step,
        WEIGHT_OFFSET=rotation.weight_offset, BLOCK_HEADS=block_heads, SPANS=rotation.spans_heads,
        LAYER_NORM=rotation.layer_norm, TABLES_BY_HEAD=tables_by_head,
        QUANT=quant_constant(CACHE_SCHEME if k.packs else QuantScheme("static")),
        num_warps=4 if k.packs else warps, pdl=starts_early(*[w.x for w in (q, k, v) if w]),
        debug=k.place in ("position", "run"), sanitize_overflow=False,
    )  # fmt: skip
