"""`fa_kernels.kv_cache.fp8_cache.centre_of` in one launch. A program takes one head."""

from __future__ import annotations

import triton
import triton.language as tl

from fa_kernels.common.layout import broadcast_strides, padded_dim
from fa_kernels.kv_cache.spec import CENTRE_REACH, CENTRE_SAMPLES, END_KEYS
from fa_kernels.kv_cache.triton.fp8_cache import CENTRES
from fa_kernels.quant.triton.steps import finite_or_zero
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.triton_launch import launch

_SAMPLES, _END_KEYS = tl.constexpr(CENTRE_SAMPLES), tl.constexpr(END_KEYS)
_REACH_SQUARED = tl.constexpr(CENTRE_REACH**2)


@triton.jit
def _mean_and_spread(keys, valid):
    samples = finite_or_zero(tl.load(keys, mask=valid, other=0.0).to(tl.float32))
    low, high = tl.min(samples, 0)[None, :], tl.max(samples, 0)[None, :]
    is_inner = (samples > low) & (samples < high)
    count = tl.sum(is_inner.to(tl.float32), 0)[None, :]
    mean = tl.sum(tl.where(is_inner, samples, 0.0), 0)[None, :] / tl.maximum(count, 1.0)
    mean = tl.where(count > 0, mean, tl.where(tl.abs(low) < tl.abs(high), low, high))
    return mean, _distance(samples, mean) / _SAMPLES


@triton.jit
def _distance(a, b):
    return tl.sum((a - b) * (a - b))


@triton.jit
def _is_far(mean, spread, first, second):
    return tl.minimum(_distance(mean, first), _distance(mean, second)) > spread * _REACH_SQUARED


@triton.jit
def _set_if_free(place, valid, new, restarts):
    held = tl.where(restarts, 0.0, tl.load(place, mask=valid, other=0.0))
    centre = tl.where(tl.max(tl.abs(held)) == 0, new, held)
    tl.store(place, centre, mask=valid)
    return centre


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["position"])
def cache_centres_kernel(
    k, strides, centre, position, tokens,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    flat_head = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, PADDED)[None, :]
    valid, steps = channels < DIM, tl.arange(0, _SAMPLES)[:, None].to(tl.int64)
    k += flat_head // HEADS * strides[0] + flat_head % HEADS * strides[1] + channels * strides[3]
    from_edge = tl.minimum(steps % _END_KEYS, tokens - 1)
    of_all, _ = _mean_and_spread(k + steps * tokens // _SAMPLES * strides[2], valid)
    of_end, end_spread = _mean_and_spread(k + (tokens - 1 - from_edge) * strides[2], valid)
    of_start, start_spread = _mean_and_spread(k + from_edge * strides[2], valid)

    restarts = False if position is None else tl.load(position) == 0
    centre += flat_head * (CENTRES * DIM) + channels
    first = _set_if_free(centre, valid, of_all, restarts)
    second = _set_if_free(centre + DIM, valid, of_end, restarts)
    spare = tl.where(_is_far(of_start, start_spread, first, second), of_start, 0.0)
    spare = tl.where(_is_far(of_end, end_spread, first, second), of_end, spare)
    _set_if_free(centre + 2 * DIM, valid, spare, restarts)


def set_centres(plan: Plan, k: Buffer, centre: Buffer, position: Buffer | None) -> None:
    """``centre`` is dense."""
    batch, heads, tokens, dim = k.shape
    launch(
        plan, cache_centres_kernel, (batch * heads,),
        k, broadcast_strides(k, 4), centre, position, tokens,
        HEADS=heads, DIM=dim, PADDED=padded_dim(dim), num_warps=1,
    )  # fmt: skip
