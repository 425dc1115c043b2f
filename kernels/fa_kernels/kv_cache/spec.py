"""The work on Q, K and V ahead of attention: QK-norm, RoPE, and quantizing into a cache."""

from __future__ import annotations

import dataclasses
from typing import Literal, NamedTuple

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Rotation:
    """Turns each of the first ``pairs`` pairs (a, b) into (a cos - b sin, b cos + a sin).

    A pair is channels i and i + pairs, or if ``interleaved`` 2i and 2i + 1. The tables have an
    entry for each of those channels, or if ``compact`` for each pair. With an ``eps``, an RMS norm
    over each head comes first.
    """

    pairs: int
    interleaved: bool = False
    compact: bool = False
    eps: float | None = None
    weight_offset: float = 0.0


class Tables(NamedTuple):
    rotation: Rotation
    cos: Tensor  # [batch or 1, 1, tokens or 1, entries]
    sin: Tensor


class Write(NamedTuple):
    """``x`` is ``[batch, heads, tokens, dim]``, and its token (b, t) goes to:

    - "same": ``out[b, :, t]``;
    - "position": ``out[b, :, slots[t]]``, which has to exist, as under torch's indexing;
    - "run": the same with ``slots + t``, where ``slots`` is one number;
    - "slot": slot ``slots[t]`` of a paged cache, if that exists.

    An ``out`` of bytes is a packed cache. Its ``scale`` is then written too, at the same place.
    A single token becomes its first free ``centre``. A run of one at position 0 first frees all.
    """

    x: Tensor
    out: Tensor
    place: Literal["same", "position", "run", "slot"]
    scale: Tensor | None = None  # to divide by: one, or one for each head
    weight: Tensor | None = None  # of the norm
    centre: Tensor | None = None  # dense, and only for a packed K

    @property
    def packs(self) -> bool:
        return self.out.dtype == torch.uint8
