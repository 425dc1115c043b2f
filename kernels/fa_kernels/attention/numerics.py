"""The choices of rounding that the kernels and `reference` have to make alike."""

from __future__ import annotations

import torch

from fa_kernels.attention.spec import AttentionSpec

# P is normalised by its own tile's maximum, times 2**8, so that e4m3's range is spent on each
# tile anew. A tile further than P_REACH (in log2) below the row's maximum no longer matters.
P_SHIFT = 8.0
P_REACH = 48.0

# An additive mask hides a key that lies this far below the largest entry of its row. Such a key
# weighs exactly 0 in fp32 unless the row's logits differ by about as much.
HIDING_GAP = 30000.0
# In fp32, a row of an additive mask that lies wholly below this leaves nothing of the logits.
SWALLOWING_BIAS = -(2.0**50)

# A centre of K is checked against a sample of this many keys. Hidden keys drop out of the sample,
# and it counts only if the least number remain.
CENTRE_SAMPLES, LEAST_CENTRE_SAMPLES = 32, 4
# The mean of this many keys centres as well as that of all, which would cost a pass over K.
LEAST_MEAN_KEYS = 4096

# With fp16 scores, a step is shorter if its tile of K has the scale of the last. So a scale rounds
# up to 8 times a power of 16, which puts keys of unit size midway between two. e4m3 has the range
# for that if no key of the tile is more than this many times as large as another.
STEADY_RANGE = 64


def key_group_slots(kv_len: int) -> int:
    """How many groups of keys can have a centre of their own. The length may be symbolic."""
    return kv_len // 16 + 8


def mean_step(spec: AttentionSpec) -> int:
    """Of each so many keys, the first counts for K's mean. Under a mask, all that are seen do."""
    is_masked = spec.hides_keys or spec.mask.kind is not None
    return 1 if is_masked else max(spec.kv.length // LEAST_MEAN_KEYS, 1)


def has_half_scores(spec: AttentionSpec) -> bool:
    """Whether CUDA prefill adds up Q x K in fp16. INT8 and a soft cap would feel the rounding."""
    return spec.query_dtype == torch.float8_e4m3fn and spec.softcap is None


def scales_masked_keys(spec: AttentionSpec) -> bool:
    """Whether tiles that need a mask read a second copy of K, which has a scale for each key.

    Under its tile's scale, one large key would take the bits of INT8 from the others, even for
    queries that cannot see it. e4m3 has the range to spare, and a code for NaN.
    """
    return spec.query_dtype == torch.int8 and spec.quantizes_values and spec.hides_keys
