"""Puts K's centre back into a log-sum-exp.

All keys that a query sees have lost the same centre, so its logits all lack ``scale * q . centre``.
"""

from __future__ import annotations

import triton
import triton.language as tl

from fa_kernels.attention.spec import AttentionSpec, DenseInputs, Outputs
from fa_kernels.attention.triton.operands import load_rows
from fa_kernels.attention.triton.steps import NEG_INF, key_ranges
from fa_kernels.common.layout import broadcast_strides, ceil_div
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.triton_launch import launch

_ROWS = 32


@triton.jit(do_not_specialize=["q_len", "kv_len", "slots", "groups_stride"])
def lse_kernel(
    lse, q, q_strides, centres, slots, groups, groups_stride, bounds, bounds_strides, scale,
    q_len, kv_len,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    row_tiles = tl.cdiv(q_len, ROWS)
    flat_head = (tl.program_id(0) // row_tiles).to(tl.int64)
    batch, first_row = flat_head // HEADS, tl.program_id(0) % row_tiles * ROWS
    rows = first_row + tl.arange(0, ROWS)
    q += batch * q_strides[0] + flat_head % HEADS * q_strides[1]
    x = load_rows(q, q_strides[2], first_row, rows < q_len, DIM, PADDED)
    centres += flat_head // GROUP * slots * PADDED + tl.arange(0, PADDED)[None, :]
    if groups is not None:
        queries = tl.minimum(rows, q_len - 1)
        first, _ = key_ranges(bounds, bounds_strides, batch, queries, kv_len, False)
        group = tl.load(groups + batch * groups_stride + tl.minimum(first, kv_len - 1))
        centres += group.to(tl.int64)[:, None] * PADDED
    shift = tl.sum(x.to(tl.float32) * tl.load(centres), 1) * scale
    own = lse + flat_head * q_len + rows
    centred = tl.load(own, rows < q_len, NEG_INF)
    tl.store(own, centred + shift, centred != NEG_INF)


def with_centres_restored(
    plan: Plan, spec: AttentionSpec, inputs: DenseInputs, centres: Buffer | None, outputs: Outputs
) -> Outputs:
    """``centres`` is what `key_centres` gave for this call."""
    if outputs.lse is None or centres is None:
        return outputs
    q, groups, bounds = inputs.q, inputs.key_groups, inputs.bounds
    batch, heads, q_len, dim = q.shape
    launch(
        plan, lse_kernel, (batch * heads * ceil_div(q_len, _ROWS),),
        outputs.lse, q, broadcast_strides(q, 4)[:3], centres, centres.shape[1],
        groups, broadcast_strides(groups, 2)[0], bounds, broadcast_strides(bounds, 3), spec.scale,
        q_len, spec.kv.length,
        HEADS=heads, GROUP=spec.group, DIM=dim, PADDED=centres.shape[2], ROWS=_ROWS,
    )  # fmt: skip
    return outputs
