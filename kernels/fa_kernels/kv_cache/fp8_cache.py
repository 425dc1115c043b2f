"""An FP8 cache that needs no calibration: each token of each head has a scale of its own.

Codes are e4m3, held as bytes so that any indexing op takes them. Scales are bf16.

K first loses a centre, which takes out a large bias, and is rotated, which spreads its outlier
channels. The cache cannot tell padding or an outlier from the keys that matter. So a head has
`CACHE_CENTRES` centres, and each key takes the nearest, or none if zero is nearer. The choice is
a number from 0 (none) to 3, whose high bit is the sign of the key's scale, and whose low bit is
that scale's last. Attention adds the query's product with the chosen centre back to the logit.

A centre of all zeros is free, and no key chooses it. `centre_of` sets free ones from several keys,
and a key that is written alone becomes the first free one. They stay until the sequence restarts.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fa_kernels.kv_cache.spec import CENTRE_REACH, CENTRE_SAMPLES, END_KEYS


def centre_of(k: Tensor, held: Tensor | None = None) -> Tensor:
    """``[batch, heads, 3, dim]``: those ``held``, with free ones set from several new keys.

    The first is the centre of all keys, and the second that of the last few, which are real if
    padding is on the left. The third stays free until keys at either end lie far from both.
    """
    tokens, steps = k.shape[2], torch.arange(CENTRE_SAMPLES, device=k.device)
    first = (steps % END_KEYS).clamp_max(tokens - 1)
    picks = torch.stack([steps * tokens // CENTRE_SAMPLES, tokens - 1 - first, first])
    samples = k[:, :, picks].float().nan_to_num(0, 0, 0)
    new = _trimmed_mean(samples)
    held = torch.zeros_like(new) if held is None else held
    is_set = (held != 0).any(3, keepdim=True)
    main, ends = held.where(is_set, new)[:, :, :2], new[:, :, 1:]
    spread = (samples[:, :, 1:] - ends[:, :, :, None]).square().sum(4).mean(3, True)
    distance = (ends[:, :, :, None] - main[:, :, None]).square().sum(4).amin(3, True)
    is_far = distance > CENTRE_REACH**2 * spread
    spare = ends[:, :, :1].where(is_far[:, :, :1], ends[:, :, 1:].where(is_far[:, :, 1:], 0))
    return held.where(is_set, torch.cat([main, spare], 2))


def _trimmed_mean(samples: Tensor) -> Tensor:
    """Over dimension 3. No single outlier can move it."""
    # Few tokens are sampled several times, so every copy of an extreme is left out.
    is_inner = (samples > samples.amin(3, True)) & (samples < samples.amax(3, True))
    count = is_inner.sum(3)
    inner_mean = samples.where(is_inner, 0).sum(3) / count.clamp_min(1)
    low, high = samples.amin(3), samples.amax(3)
    return inner_mean.where(count > 0, low.where(low.abs() < high.abs(), high))
