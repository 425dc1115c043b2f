"""Combines the splits of a decode call, and quantizes the result.

A partial is a split's unnormalised sum with its maximum logit and its total weight. The last two
stay apart, because a log-sum-exp would lose the total under an additive mask of ``finfo.min``.
A program takes one head or a few, or all heads of a token where a per-token scale needs them.
"""

from __future__ import annotations

import triton
import triton.language as tl

from fa_kernels.attention.spec import AttentionSpec, Outputs, Partials
from fa_kernels.attention.triton.steps import LOG2E, NEG_INF, log_sum_exp, normalized
from fa_kernels.common.layout import broadcast_strides, ceil_div, power_of_two
from fa_kernels.common.triton.pdl import wait_for_earlier_kernels
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.quant.triton.steps import FLOAT_TYPES, quant_constant, store_output
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.triton_launch import launch

_VALUES_AT_ONCE = 1 << 15


@triton.jit
def store_partials(sums, stats, slots, valid_rows, acc, row_max, total):
    channels = tl.arange(0, acc.shape[1])[None, :]
    tl.store(sums + slots[:, None] * acc.shape[1] + channels, acc, mask=valid_rows[:, None])
    tl.store(stats + 2 * slots, row_max, mask=valid_rows)
    tl.store(stats + 2 * slots + 1, total, mask=valid_rows)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    sums, stats, spans, splits, out, out_strides, out_scales, lse, static_scale,
    Q_LEN: tl.constexpr, HEADS: tl.constexpr, V_DIM: tl.constexpr, V_PADDED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_SPLITS: tl.constexpr, NATURAL: tl.constexpr,
    MODEL_DTYPE: tl.constexpr, QUANT: tl.constexpr, QUANT_GROUP: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(PDL)
    UNIT: tl.constexpr = LOG2E if NATURAL else 1.0
    HEAD_BLOCKS: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    token = tl.program_id(0).to(tl.int64) // HEAD_BLOCKS
    heads = tl.program_id(0) % HEAD_BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    token_heads = token * HEADS + heads
    first_slot = token * HEADS * splits
    if spans is not None:
        first_slot = tl.load(spans + 2 * token).to(tl.int64) * HEADS
        own_splits = tl.load(spans + 2 * token + 1)
        if (splits == 1) & (own_splits == 1):  # the decode kernel has finished this token
            return
        splits = own_splits

    acc = tl.zeros((BLOCK_HEADS, V_PADDED), tl.float32)
    row_max = tl.full((BLOCK_HEADS,), NEG_INF, tl.float32)
    total = tl.zeros((BLOCK_HEADS,), tl.float32)
    for first_split in range(0, splits, BLOCK_SPLITS):
        parts = first_split + tl.arange(0, BLOCK_SPLITS)[None, :]
        slots = first_slot + heads[:, None] * splits + parts
        valid = (heads[:, None] < HEADS) & (parts < splits)
        part_sums = tl.load(
            sums + slots[:, :, None] * V_PADDED + tl.arange(0, V_PADDED)[None, None, :],
            mask=valid[:, :, None],
            other=0.0,
        )
        part_max = tl.load(stats + 2 * slots, mask=valid, other=NEG_INF)
        part_total = tl.load(stats + 2 * slots + 1, mask=valid, other=0.0)
        new_max = tl.maximum(row_max, tl.max(part_max, 1))
        base = tl.where(new_max == NEG_INF, 0.0, new_max)
        rescale = tl.exp2((row_max - base) * UNIT)
        weights = tl.exp2((part_max - base[:, None]) * UNIT)
        acc = acc * rescale[:, None] + tl.sum(part_sums * weights[:, :, None], 1)
        total = total * rescale + tl.sum(part_total * weights, 1)
        row_max = new_max

    if lse is not None:
        own = lse + (token // Q_LEN * HEADS + heads) * Q_LEN + token % Q_LEN
        tl.store(own, log_sum_exp(row_max, total, NATURAL), heads < HEADS)
    out += token // Q_LEN * out_strides[0] + token % Q_LEN * out_strides[2]
    store_output(
        normalized(acc, total), out + heads.to(tl.int64) * out_strides[1], heads < HEADS,
        out_scales, token if QUANT_GROUP == 0 else token_heads, static_scale,
        V_DIM, MODEL_DTYPE, QUANT, QUANT_GROUP,
    )  # fmt: skip


def merge(
    plan: Plan,
    spec: AttentionSpec,
    partials: Partials,
    splits: int,
    outputs: Outputs,
    quant: QuantScheme | None,
    static_scale: Buffer | None,
) -> None:
    tokens, heads, v_padded = spec.tokens, spec.heads, partials.sums.shape[1]
    q_len = 1 if spec.is_paged else spec.queries.length
    by_token = quant is not None and quant.granularity in ("token", "tensor")
    block_heads, block_splits = 1, power_of_two(splits)
    if partials.spans is not None:  # most tokens have few splits, but any may have many
        block_heads, block_splits = 4 if splits <= 2 else 1, max(block_splits, 16)
    block_heads = power_of_two(heads) if by_token else block_heads
    block_splits = min(block_splits, _VALUES_AT_ONCE // (block_heads * v_padded))
    out_strides = (*broadcast_strides(outputs.out, 4)[:-1], 0)[:3]
    launch(
        plan, merge_kernel, (tokens * ceil_div(heads, block_heads),),
        *partials, splits, outputs.out, out_strides, outputs.scales, outputs.lse, static_scale,
        Q_LEN=q_len, HEADS=heads, V_DIM=spec.value_dim, V_PADDED=v_padded,
        BLOCK_HEADS=block_heads, BLOCK_SPLITS=block_splits, NATURAL=spec.mask.kind == "bias",
        MODEL_DTYPE=FLOAT_TYPES[spec.dtype], QUANT=quant_constant(quant),
        QUANT_GROUP=quant.group_size if quant else 0,
        num_warps=min(max(block_heads * block_splits * v_padded // 1024, 1), 16),
    )  # fmt: skip
