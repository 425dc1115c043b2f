"""Picks the centres of K, as `reference.centres` explains, for the Triton and the CUDA kernels."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fa_kernels.attention.numerics import CENTRE_SAMPLES, LEAST_CENTRE_SAMPLES, key_group_slots
from fa_kernels.attention.schedule import MOST_STATISTICS_CHUNKS
from fa_kernels.attention.spec import AttentionSpec, DenseInputs
from fa_kernels.attention.triton.steps import key_is_used, key_span
from fa_kernels.common.layout import broadcast_strides, ceil_div, padded_dim
from fa_kernels.common.triton.pdl import let_next_kernel_start, wait_for_earlier_kernels
from fa_kernels.kv_cache.spec import CENTRE_REACH
from fa_kernels.runtime.buffer import Buffer, Operand
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.triton_launch import launch

_SAMPLES = tl.constexpr(CENTRE_SAMPLES)
_LEAST_SAMPLES = tl.constexpr(LEAST_CENTRE_SAMPLES)
_SQUARED_REACH = tl.constexpr(CENTRE_REACH**2)
_CHUNKS = tl.constexpr(MOST_STATISTICS_CHUNKS)


@triton.jit
def _load(k, stride, keys, first, end, key_mask, DIM: tl.constexpr, PADDED: tl.constexpr):
    used = key_is_used(keys, first, end, key_mask)
    channels = tl.arange(0, PADDED)[None, :]
    rows = k + keys.to(tl.int64)[:, None] * stride
    return tl.load(rows + channels, used[:, None] & (channels < DIM), 0.0), used


@triton.jit
def _squared(x):
    return tl.sum(x * x)


@triton.jit
def _sample(x, used):
    """The mean of the finite keys, their mean squared distance from it, and if they are enough."""
    x = x.to(tl.float32)
    counts = used & (tl.sum(x * 0.0, 1) == 0.0)
    count = tl.sum(counts.to(tl.float32), 0)
    mean = tl.sum(tl.where(counts[:, None], x, 0.0), 0) / tl.maximum(count, 1.0)
    spread = _squared(tl.where(counts[:, None], x - mean[None, :], 0.0)) / tl.maximum(count, 1.0)
    return mean, spread, count >= _LEAST_SAMPLES


@triton.jit
def _is_far(squared_distance, spread):
    return (squared_distance > spread * _SQUARED_REACH) | (squared_distance != squared_distance)


@triton.jit(
    do_not_specialize=["key_limit", "key_mask_stride", "chunks", "groups_stride", "kv_len", "slots"]
)
def centres_kernel(
    k, k_strides, span, span_strides, key_mask, key_mask_stride, key_limit, stats, chunks,
    groups, groups_stride, kv_len, centres, slots,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, STATS: tl.constexpr,
    COUNT_AT: tl.constexpr, HIDES_KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The grid's rows share out the groups of one head.

    The kernel that writes ``stats`` has waited for all else that this one reads. So the samples are
    taken while it still runs.
    """
    let_next_kernel_start(PDL)
    flat_head = tl.program_id(0).to(tl.int64)
    batch = flat_head // KV_HEADS
    k += batch * k_strides[0] + flat_head % KV_HEADS * k_strides[1]
    span_first, span_end = key_span(span, span_strides, batch, key_limit)
    if key_mask is not None:
        key_mask += batch * key_mask_stride
    group_count = 1
    if groups is not None:
        groups += batch * groups_stride + kv_len
        group_count = tl.load(groups)
    channels, steps, chunk = tl.arange(0, PADDED), tl.arange(0, _SAMPLES), tl.arange(0, _CHUNKS)
    parts = stats + (flat_head * chunks + chunk) * STATS

    for group in range(tl.program_id(1), group_count, tl.num_programs(1)):
        first, last_start, end = 0, 0, key_limit
        if groups is not None:
            entry = groups + 1 + 3 * group
            first, last_start, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        # All loads come first, because this kernel's time is their latency.
        stop = tl.minimum(end, span_end)
        spaced = first + (2 * steps + 1).to(tl.int64) * (end - first) // (2 * _SAMPLES)
        x, x_used = _load(k, k_strides[2], spaced, span_first, stop, key_mask, DIM, PADDED)
        if HIDES_KEYS:
            a, a_used = _load(
                k, k_strides[2], first + steps, span_first, stop, key_mask, DIM, PADDED
            )
            if groups is not None:
                keys = last_start + steps
                b, b_used = _load(k, k_strides[2], keys, span_first, stop, key_mask, DIM, PADDED)
        whole_mean, whole_spread, whole_is_usable = _sample(x, x_used)
        if HIDES_KEYS:
            mean, spread, is_usable = _sample(a, a_used)
            length = _squared(mean) + spread
            if groups is not None:
                late_mean, late_spread, late_is_usable = _sample(b, b_used)
                late_length = _squared(late_mean) + late_spread
                takes_late = late_is_usable & ((late_length < length) | (is_usable == 0))
                mean = tl.where(takes_late, late_mean, mean)
                spread = tl.where(takes_late, late_spread, spread)
                length = tl.where(takes_late, late_length, length)
                is_usable |= late_is_usable
            growth = _squared(whole_mean) + whole_spread - length

        wait_for_earlier_kernels(PDL)
        sums = tl.load(parts[:, None] + channels[None, :], chunk[:, None] < chunks, 0.0)
        counts = tl.load(parts + COUNT_AT, chunk < chunks, 0.0)
        centre = tl.sum(sums, 0) / tl.maximum(tl.sum(counts, 0), 1.0)
        moves = whole_is_usable & _is_far(_squared(centre - whole_mean), whole_spread)
        centre = tl.where(moves, whole_mean, centre)
        if HIDES_KEYS:
            distance = _squared(centre - mean)
            is_turned = 2 * tl.where(first == last_start, tl.abs(growth), growth) < distance
            moves = is_usable & _is_far(distance, spread) & (is_turned == 0)
            centre = tl.where(moves, mean, centre)
        tl.store(centres + (flat_head * slots + group) * PADDED + channels, centre)


class UsedKeys(NamedTuple):
    """What tells a kernel whether some query sees a key."""

    span: Buffer | None
    span_strides: tuple[int, ...]
    key_mask: Buffer | None
    key_mask_stride: int
    key_limit: int


def used_keys(spec: AttentionSpec, inputs: DenseInputs) -> UsedKeys:
    span, flags = inputs.span, inputs.key_mask
    limit = min(spec.queries.length, spec.kv.length) if spec.mask.causal else spec.kv.length
    return UsedKeys(span, broadcast_strides(span, 2), flags, broadcast_strides(flags, 2)[0], limit)


def key_centres(plan: Plan, spec: AttentionSpec, inputs: DenseInputs, stats: Buffer) -> Operand:
    """``[batch * kv_heads, groups, padded head size]``, or None if K is not centred.

    The last two dimensions of ``stats`` hold, for each chunk of a head's keys, the sums of K, the
    amax of V, and the count. It has to come from the launch just before this one.
    """
    if not spec.centres_keys:
        return None
    k, groups = inputs.k, inputs.key_groups
    batch, kv_heads, kv_len, dim = k.shape
    slots, padded = 1 if groups is None else key_group_slots(kv_len), padded_dim(dim)
    centres = plan.empty((batch * kv_heads, slots, padded), torch.float32)
    programs = ceil_div(2 * spec.gpu.multiprocessors, batch * kv_heads)  # for each head's groups
    launch(
        plan, centres_kernel, (batch * kv_heads, min(slots, programs)),
        k, broadcast_strides(k, 4)[:3], *used_keys(spec, inputs), stats, stats.shape[-2],
        groups, broadcast_strides(groups, 2)[0], kv_len, centres, slots,
        KV_HEADS=kv_heads, DIM=dim, PADDED=padded, STATS=stats.shape[-1],
        COUNT_AT=padded + padded_dim(spec.value_dim), HIDES_KEYS=spec.hides_keys,
        num_warps=4 if padded <= 128 else 8,
    )  # fmt: skip
    return centres
