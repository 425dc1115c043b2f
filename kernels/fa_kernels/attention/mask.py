"""Sorts keys into groups that no query mixes, such as the documents of a packed sequence.

Softmax is blind to a shift of a whole row of logits, so each group may have a centre of its own.
A group is a run of keys that the queries' ranges tie together. Under a mask, a query's range runs
from the first key that it sees to the last. A query that sees one key has no use for a centre,
and ties nothing.

For each sequence, the result holds these integers:

- for each key, its group. A key outside all groups is counted with a neighbouring one;
- the number of groups, at least 1;
- for each of `key_group_slots` groups, its first key, the last key at which a query's range
  starts, and its end. Groups beyond these slots join the last one.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_kernels.attention.reference import key_groups as reference
from fa_kernels.attention.schedule import key_group_slots
from fa_kernels.runtime.registration import define
from fa_kernels.runtime.running import by_triton_or_reference


def _group_keys(
    bounds: Tensor | None, mask: Tensor | None, q_len: int, kv_len: int, causal: bool
) -> Tensor:
    """``bounds`` and ``mask`` are as in `AttentionInputs`, and at least one is given."""
    groups = _shape(bounds, mask, q_len, kv_len).zero_()
    arguments = groups, bounds, mask, q_len, kv_len, causal

    def by_triton() -> None:
        from fa_kernels.attention.triton.key_groups import group_keys

        group_keys(*arguments)

    if q_len and kv_len:
        by_triton_or_reference(
            "key grouping", groups, by_triton, lambda: reference.group_keys(*arguments), False
        )
    return groups


def _shape(bounds: Tensor | None, mask: Tensor | None, q_len: int, kv_len: int, *_: Any) -> Tensor:
    given = [x for x in (bounds, mask) if x is not None]
    (batch,) = torch.broadcast_shapes(*(x.shape[:1] for x in given))
    return given[0].new_empty((batch, kv_len + 1 + 3 * key_group_slots(kv_len)), dtype=torch.int32)


GROUP_KEYS = define(
    "group_keys(Tensor? bounds, Tensor? mask, SymInt q_len, SymInt kv_len, bool causal) -> Tensor",
    _group_keys,
    _shape,
)
