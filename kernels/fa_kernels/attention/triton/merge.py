"""Combines the splits of a decode call, and quantizes the result.

A partial is a split's unnormalised sum with its maximum logit and its total weight. The last two
stay apart, because a log-sum-exp would lose the total under an additive mask of ``finfo.min``.
A program takes one head, or all heads of a token where a per-token scale needs them.
"""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa_kernels.attention.schedule import padded_dim, power_of_two
from fa_kernels.attention.spec import (
    AttentionCall,
    AttentionOutputs,
    PagedInputs,
    empty_paged_outputs,
)
from fa_kernels.attention.triton.steps import LOG2E, NEG_INF, normalized
from fa_kernels.common.strides import TRITON_DTYPES, broadcast_strides
from fa_kernels.common.triton.pdl import overlapping, wait_for_earlier_kernels
from fa_kernels.quant.dispatch import quantize_into
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.quant.spec import QuantInputs, QuantOutputs
from fa_kernels.quant.triton.steps import quant_constant, store_output
from fa_kernels.runtime.replay import launch

# Beyond this many fp32 values a token, one program is slower than two launches.
_TOKEN_VALUES = 1 << 15
_VALUES_AT_ONCE = 1 << 14
_QUANT_GROUPS = tuple(1 << power for power in range(9))  # those that `store_output` can finish


class Partials(NamedTuple):
    sums: Tensor  # [batch, q_len, heads, splits, padded value_dim]
    stats: Tensor  # [batch, q_len, heads, splits, 2]


@triton.jit
def store_partials(sums, stats, slots, valid_rows, acc, row_max, total):
    channels = tl.arange(0, acc.shape[1])[None, :]
    tl.store(sums + slots[:, None] * acc.shape[1] + channels, acc, mask=valid_rows[:, None])
    tl.store(stats + 2 * slots, row_max, mask=valid_rows)
    tl.store(stats + 2 * slots + 1, total, mask=valid_rows)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    sums, stats, splits, out, out_strides, out_scales, static_scale,
    Q_LEN: tl.constexpr, HEADS: tl.constexpr, V_DIM: tl.constexpr, V_PADDED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_SPLITS: tl.constexpr, NATURAL: tl.constexpr,
    MODEL_DTYPE: tl.constexpr, QUANT: tl.constexpr, QUANT_GROUP: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(OVERLAPS)
    UNIT: tl.constexpr = LOG2E if NATURAL else 1.0
    HEAD_BLOCKS: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    token = tl.program_id(0).to(tl.int64) // HEAD_BLOCKS
    heads = tl.program_id(0) % HEAD_BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    token_heads = token * HEADS + heads

    acc = tl.zeros((BLOCK_HEADS, V_PADDED), tl.float32)
    row_max = tl.full((BLOCK_HEADS,), NEG_INF, tl.float32)
    total = tl.zeros((BLOCK_HEADS,), tl.float32)
    for first_split in range(0, splits, BLOCK_SPLITS):
        parts = first_split + tl.arange(0, BLOCK_SPLITS)[None, :]
        slots = token_heads[:, None] * splits + parts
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

    out += token // Q_LEN * out_strides[0] + token % Q_LEN * out_strides[2]
    store_output(
        normalized(acc, total), out + heads.to(tl.int64) * out_strides[1], heads < HEADS,
        out_scales, token if QUANT_GROUP == 0 else token_heads, static_scale,
        V_DIM, MODEL_DTYPE, QUANT, QUANT_GROUP,
    )  # fmt: skip


def empty_partials(q: Tensor, value_dim: int, splits: int) -> Partials:
    """``q`` is ``[batch, heads, q_len, dim]``, or ``[tokens, heads, dim]``."""
    shape = (q.shape[0], q.shape[2] if q.dim() == 4 else 1, q.shape[1], splits)
    return Partials(
        q.new_empty((*shape, padded_dim(value_dim)), dtype=torch.float32),
        q.new_empty((*shape, 2), dtype=torch.float32),
    )


def scheme_within_head(
    call: AttentionCall, groups: Container[int] = _QUANT_GROUPS
) -> QuantScheme | None:
    """The output quant, if a kernel that handles these group sizes can finish it head by head."""
    scheme = call.output_quant
    if scheme is None or scheme.is_static:
        return scheme
    return (
        scheme if scheme.group_size in groups and call.value_dim % scheme.group_size == 0 else None
    )


def fused_scheme(call: AttentionCall, splits: int) -> QuantScheme | None:
    """The output quant, if the last attention kernel can finish it; a light pass takes the rest."""
    scheme = call.output_quant
    if scheme is None or scheme_within_head(call):
        return scheme
    one_token = call.batch == 1 and call.q_len == 1
    by_token = scheme.granularity == "token" or (scheme.granularity == "tensor" and one_token)
    values = power_of_two(call.heads) * padded_dim(call.value_dim)
    return scheme if by_token and splits > 1 and values * splits <= _TOKEN_VALUES else None


def merge(
    call: AttentionCall,
    partials: Partials,
    outputs: AttentionOutputs,
    quant: QuantScheme | None,
    static_scale: Tensor | None,
) -> None:
    batch, q_len, heads, splits, v_padded = partials.sums.shape
    by_token = quant is not None and quant.granularity in ("token", "tensor")
    block_heads = power_of_two(heads) if by_token else 1
    block_splits = min(power_of_two(splits), _VALUES_AT_ONCE // (block_heads * v_padded))
    out_strides = (*broadcast_strides(outputs.out, 4)[:-1], 0)[:3]
    launch(
        merge_kernel, (batch * q_len * (1 if by_token else heads),),
        *partials, splits, outputs.out, out_strides, outputs.scales, static_scale,
        Q_LEN=q_len, HEADS=heads, V_DIM=call.value_dim, V_PADDED=v_padded,
        BLOCK_HEADS=block_heads, BLOCK_SPLITS=block_splits, NATURAL=call.mask_kind == "bias",
        MODEL_DTYPE=TRITON_DTYPES[call.dtype], QUANT=quant_constant(quant),
        QUANT_GROUP=quant.group_size if quant else 0,
        num_warps=min(max(block_heads * block_splits * v_padded // 1024, 1), 16),
        **overlapping(partials.sums),
    )  # fmt: skip


class PagedResults:
    """Where a paged kernel writes, and the launches that finish the call after it.

    The kernel fills ``partials`` if there are any, or else ``outputs``, quantized by ``fused``.
    ``groups`` are the sizes of quant group that it can finish itself.
    """

    def __init__(
        self,
        call: AttentionCall,
        inputs: PagedInputs,
        splits: int,
        groups: Container[int] = _QUANT_GROUPS,
    ) -> None:
        self._call, self._inputs = call, inputs
        self.fused = fused_scheme(call, splits) if splits > 1 else scheme_within_head(call, groups)
        self.outputs = empty_paged_outputs(inputs.q, call.value_dim, self.fused)
        self.partials = empty_partials(inputs.q, call.value_dim, splits) if splits > 1 else None

    def finish(self) -> AttentionOutputs:
        call, inputs = self._call, self._inputs
        if self.partials:
            merge(call, self.partials, self.outputs, self.fused, inputs.out_scale)
        if call.output_quant is None or self.fused:
            return self.outputs
        outputs = empty_paged_outputs(inputs.q, call.value_dim, call.output_quant)
        tokens = QuantInputs(self.outputs.out.flatten(1), inputs.out_scale)
        quantize_into(QuantOutputs(*outputs), tokens, call.output_quant)
        return outputs
