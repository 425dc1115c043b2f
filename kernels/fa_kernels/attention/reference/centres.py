"""Which vector K loses before it is rounded to 8 bits.

A key's rounding error grows with its distance from the centre, so the centre has to lie among
the keys that a query sees, whatever the other keys hold. Each of `fa_kernels.attention.mask` takes:

1. the mean of the keys that some query sees, at steps of `mean_step`;
2. or, if that is far from a sample of the group's keys, the sample's mean;
3. or, if that is far from the group's leading keys, their mean. Under a causal mask, all queries
   see the leading keys, and some see no others.

Where ranges start at different keys, as under a window, no keys are seen by all. The leading keys
are then those at the earliest start or at the latest, whichever are shorter, and they count only
if they are shorter than the rest: a bias makes keys longer.

RoPE turns a large bias slowly, which also takes later keys away from the leading ones, and the
mean then serves the sequence best. Turning keeps a key's length, so the third step is taken only
if the lengths differ too.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fa_kernels.attention.numerics import CENTRE_SAMPLES, LEAST_CENTRE_SAMPLES, mean_step
from fa_kernels.attention.spec import AttentionSpec, DenseInputs
from fa_kernels.kv_cache.spec import CENTRE_REACH


class _Sample(NamedTuple):
    """All are ``[batch, heads, groups, 1 or dim]``."""

    mean: Tensor
    spread: Tensor  # the mean squared distance from ``mean``
    is_usable: Tensor

    def is_far_from(self, centre: Tensor) -> Tensor:
        return self.is_usable & ~(_squared(centre - self.mean) <= CENTRE_REACH**2 * self.spread)

    def squared_length(self) -> Tensor:
        return _squared(self.mean) + self.spread


def key_centres(spec: AttentionSpec, inputs: DenseInputs, k: Tensor, used: Tensor) -> Tensor:
    """Broadcasts against ``k``, which holds zeros where it is not ``used``."""
    batch, _, kv_len, _ = k.shape
    if inputs.key_groups is None:
        limit = min(inputs.q.shape[2], kv_len) if spec.mask.causal else kv_len
        table = (torch.arange(3, device=k.device) // 2 * limit)[None, None]
    else:
        table = inputs.key_groups[:, kv_len + 1 :].long().unflatten(1, (-1, 3))
    first, last_start, end = table.expand(batch, -1, -1).split(1, 2)
    steps = torch.arange(CENTRE_SAMPLES, device=k.device)
    usable = used & k.isfinite().all(3, keepdim=True)

    some, counts = (x[:, :, :: mean_step(spec)] for x in (k, used))
    centre = some.where(some.isfinite(), 0).sum(2, True) / counts.sum(2, True).clamp_min(1)
    spaced = first + (2 * steps + 1) * (end - first) // (2 * CENTRE_SAMPLES)
    whole = _sample(k, usable, spaced, end)
    centre = whole.mean.where(whole.is_far_from(centre), centre)
    if spec.hides_keys:
        early, late = (_sample(k, usable, start + steps, end) for start in (first, last_start))
        is_smaller = late.squared_length() < early.squared_length()
        takes_late = late.is_usable & (is_smaller | ~early.is_usable)
        leading = _Sample(*(a.where(takes_late, b) for a, b in zip(late, early, strict=True)))
        growth = whole.squared_length() - leading.squared_length()
        growth = growth.abs().where((first == last_start)[:, None], growth)
        is_turned = 2 * growth < _squared(centre - leading.mean)
        centre = leading.mean.where(leading.is_far_from(centre) & ~is_turned, centre)
    if inputs.key_groups is None:
        return centre
    return centre.gather(2, inputs.key_groups[:, None, :kv_len, None].long().expand_as(k))


def _sample(k: Tensor, usable: Tensor, keys: Tensor, end: Tensor) -> _Sample:
    """Over those ``keys``, of ``[batch, groups, samples]``, that lie before their group's end."""
    index = keys.clamp_max(k.shape[2] - 1).flatten(1)[:, None, :, None]
    x, counts = (t.take_along_dim(index, 2).unflatten(2, keys.shape[1:]) for t in (k, usable))
    counts = counts & (keys < end)[:, None, :, :, None]
    count = counts.sum(3)
    mean = x.where(counts, 0).sum(3) / count.clamp_min(1)
    spread = _squared((x - mean[:, :, :, None]).where(counts, 0)).sum(3) / count.clamp_min(1)
    return _Sample(mean, spread, count >= LEAST_CENTRE_SAMPLES)


def _squared(x: Tensor) -> Tensor:
    return x.square().sum(-1, keepdim=True)
