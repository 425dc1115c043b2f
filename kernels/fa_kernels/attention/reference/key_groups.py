"""The groups that `fa_kernels.attention.mask` describes, in plain PyTorch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fa_kernels.attention.numerics import SWALLOWING_BIAS, key_group_slots
from fa_kernels.attention.reference.mask import key_ranges, live_entries


def group_keys(
    groups: Tensor,
    bounds: Tensor | None,
    mask: Tensor | None,
    q_len: int,
    kv_len: int,
    causal: bool,
) -> None:
    first, end = key_ranges(bounds, q_len, kv_len, causal, groups.device)
    if mask is not None:
        mask_first, mask_end = _outermost_keys(mask)
        first, end = first.maximum(mask_first), end.minimum(mask_end)

    # For each key: how far the ranges that start at it reach, and how far all earlier ones do.
    keys, slots = torch.arange(kv_len, device=groups.device), key_group_slots(kv_len)
    reach = first.new_zeros(len(groups), kv_len)
    reach.scatter_reduce_(1, first.clamp_max(kv_len - 1), end * (end - first > 1), "amax")
    covered = F.pad(reach, (1, -1)).cummax(1).values
    opens = (reach > 0) & (covered <= keys)
    rank = opens.cumsum(1) - 1

    listed = (reach > 0) & (rank < slots)
    entries = torch.stack([keys * opens, keys.expand_as(reach), reach], 2) * listed[..., None]
    group = rank.clamp(0, slots - 1)
    table = reach.new_zeros(len(groups), slots, 3)
    table.scatter_reduce_(1, group[..., None].expand_as(entries), entries, "amax")
    groups.copy_(torch.cat([group, group[:, -1:] + 1, table.flatten(1)], 1))


def _outermost_keys(mask: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the first key that some head sees, and the end of those keys."""
    live = live_entries(mask)
    if mask.dtype != torch.bool:
        live = live & ~(mask.amax(-1, keepdim=True).float() < SWALLOWING_BIAS)
    live = live.any(1).byte()
    end = mask.shape[3] - live.flip(2).argmax(2)
    return live.argmax(2), end * live.amax(2)
