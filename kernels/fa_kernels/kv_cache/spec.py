"""The work on Q, K and V ahead of attention: QK-norm, RoPE, and quantizing into a cache."""

from __future__ import annotations

import dataclasses
from typing import Literal, NamedTuple

import torch

from fa_kernels.common.hadamard import ROTATION_BLOCK
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.buffer import Operand

# The constants of the FP8 cache, which `fp8_cache` describes.
CACHE_CENTRES = 3  # for each head
# The decode kernel divides weights by the least scale, so that cannot be smaller.
CACHE_SCHEME = QuantScheme("token", scale_min=2.0**-60, scale_dtype=torch.bfloat16)
# A centre is too far from keys beyond this many times their spread. It would then add about 40%
# to attention's error.
CENTRE_REACH = 2.0
CENTRE_SAMPLES = 16  # keys that a centre is found from
END_KEYS = 4  # of them, how many differ for the centre of the first or the last keys


def cache_rotation(dim: int) -> int:
    """The size of the blocks in which an FP8 cache's K is rotated. Below 16, none is worth it."""
    block = min(dim & -dim, ROTATION_BLOCK)
    return block if block >= 16 else 1


@dataclasses.dataclass(frozen=True)
class Rotation:
    """Turns each of the first ``pairs`` pairs (a, b) into (a cos - b sin, b cos + a sin).

    A pair is channels i and i + pairs, or if ``interleaved`` 2i and 2i + 1. The tables have an
    entry for each of those channels, or if ``compact`` for each pair. With an ``eps``, a norm over
    each head comes first: an RMS norm, or a LayerNorm.
    """

    pairs: int
    interleaved: bool = False
    compact: bool = False
    eps: float | None = None
    weight_offset: float = 0.0
    layer_norm: bool = False
    spans_heads: bool = False  # the norm is over a token's heads together, as are weight and bias


class Tables(NamedTuple):
    rotation: Rotation
    cos: Operand  # [batch or 1, heads or 1, tokens or 1, entries]
    sin: Operand  # both are None if nothing is rotated


class Write(NamedTuple):
    """``x`` is ``[batch, heads, tokens, dim]``, and its token (b, t) goes to:

    - "same": ``out[b, :, t]``;
    - "position": ``out[b, :, slots[t]]``, which has to exist, as under torch's indexing;
    - "run": the same with ``slots + t``, where ``slots`` is one number;
    - "slot": slot ``slots[t]`` of a paged cache, if that exists.

    An ``out`` of bytes is an FP8 cache. Its ``scale`` is then written too, at the same place.
    A single token becomes its first free ``centre``. A run of one at position 0 first frees all.
    """

    x: Operand
    out: Operand
    place: Literal["same", "position", "run", "slot"]
    scale: Operand = None  # to divide by: one, or one for each head
    weight: Operand = None  # of the norm
    centre: Operand = None  # dense, and only for the K of an FP8 cache
    bias: Operand = None  # of the norm

    @property
    def packs(self) -> bool:
        return self.out.dtype == torch.uint8
