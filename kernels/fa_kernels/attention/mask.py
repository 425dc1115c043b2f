"""The ops that prepare a mask once, for all the layers that share it.

`summarize_mask` lists the tiles that attention has to visit. `reference.mask` states the format.

`group_keys` sorts keys into groups that no query mixes, such as the documents of a packed
sequence. Softmax is blind to a shift of a whole row of logits, so each group may have a centre of
its own. A group is a run of keys that the queries' ranges tie together. Under a mask, a query's
range runs from the first key that it sees to the last. A query that sees one key has no use for a
centre, and ties nothing. For each sequence, the result holds these integers:

- for each key, its group. A key outside all groups is counted with a neighbouring one;
- the number of groups, at least 1;
- for each of `key_group_slots` groups, its first key, the last key at which a query's range
  starts, and its end. Groups beyond these slots join the last one.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_kernels.attention.numerics import key_group_slots
from fa_kernels.attention.reference.key_groups import group_keys
from fa_kernels.attention.reference.mask import summarize_mask
from fa_kernels.attention.schedule import summary_size
from fa_kernels.common.layout import Empty
from fa_kernels.runtime.buffer import Buffer, Operand
from fa_kernels.runtime.execute import planned
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.registration import define
from fa_kernels.runtime.target import portable_backends


def _empty_summary(empty: Empty, mask: Operand, rows: int, keys: int) -> tuple[Any, Any]:
    batch, _, q_len, kv_len = mask.shape
    tiles = empty([summary_size(batch, q_len, kv_len, rows, keys)], dtype=torch.int32)
    return tiles, empty((batch, kv_len), dtype=torch.bool)


def plan_summary(plan: Plan, mask: Buffer, rows: int, keys: int) -> tuple[Buffer, Buffer]:
    summary = _empty_summary(plan.empty, mask, rows, keys)
    if mask.numel() == 0:
        return summary
    if plan.choose("mask summary", mask.dtype, portable_backends(plan.target)) == "triton":
        from fa_kernels.attention.triton import mask_summary

        mask_summary.summarize_mask(plan, *summary, mask, rows, keys)
    else:
        plan.call(summarize_mask, *summary, mask, rows, keys)
    return summary


def _empty_groups(empty: Empty, bounds: Operand, mask: Operand, kv_len: int) -> Any:
    (batch,) = torch.broadcast_shapes(*(x.shape[:1] for x in (bounds, mask) if x is not None))
    return empty((batch, kv_len + 1 + 3 * key_group_slots(kv_len)), dtype=torch.int32)


def plan_groups(
    plan: Plan, bounds: Operand, mask: Operand, q_len: int, kv_len: int, causal: bool
) -> Buffer:
    """``bounds`` and ``mask`` are as in `DenseInputs`, and at least one is given."""
    backend = plan.choose("key grouping", mask and mask.dtype, portable_backends(plan.target))
    groups = _empty_groups(plan.empty, bounds, mask, kv_len)
    plan.call(Tensor.zero_, groups)
    if 0 in (groups.numel(), q_len, kv_len):
        return groups
    if backend == "triton":
        from fa_kernels.attention.triton import key_groups

        key_groups.group_keys(plan, groups, bounds, mask, q_len, kv_len, causal)
    else:
        plan.call(group_keys, groups, bounds, mask, q_len, kv_len, causal)
    return groups


def _groups_shape(bounds: Any, mask: Any, q_len: int, kv_len: int, causal: bool) -> Tensor:
    return _empty_groups((mask if bounds is None else bounds).new_empty, bounds, mask, kv_len)


SUMMARIZE_MASK = define(
    "summarize_mask(Tensor mask, int rows, int keys) -> (Tensor, Tensor)",
    planned(plan_summary),
    lambda mask, rows, keys: _empty_summary(mask.new_empty, mask, rows, keys),
)
GROUP_KEYS = define(
    "group_keys(Tensor? bounds, Tensor? mask, SymInt q_len, SymInt kv_len, bool causal) -> Tensor",
    planned(plan_groups),
    _groups_shape,
)
