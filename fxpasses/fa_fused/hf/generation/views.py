"""What a compiled layer gets in place of the cache: the tensors of its own keys and values.

A view knows no layer index and no length, so one compiled graph serves all layers at all times.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_fused.hf.cache import unpacked
from fa_fused.hf.kv_scales import CodeStore
from fa_kernels.kv_cache.op import PACK_INTO


class Place(NamedTuple):
    """Where a step's tokens lie among the keys of a view."""

    slot: Any = 0  # of the first new token
    offset: Tensor | None = None  # the position of slot 0, if the buffers slide
    # Set if the cache that we stand in for drops older keys. Some masks count on that.
    window: int | None = None


class EmptyView:
    """For the first prompt. The layer attends to its new keys, and the caller stores them."""

    place = Place()
    new: tuple[Tensor, Tensor]

    def key_count(self, tokens: int) -> int:
        return tokens

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.new = k, v
        return k, v


class BufferView:
    """The layer writes its new keys to the buffers, and attends to those."""

    def __init__(self, buffers: list[Tensor], centre: Tensor | None, place: Place) -> None:
        self.buffers, self.centre, self.place = buffers, centre, place

    def key_count(self, tokens: int) -> int:
        return self.buffers[0].shape[2]

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self.centre is None:
            keys, values = self.buffers
            slots = torch.arange(k.shape[2], device=k.device) + self.place.slot
            return keys.index_copy_(2, slots, k), values.index_copy_(2, slots, v)
        PACK_INTO(k, v, *self.buffers, self.centre, self.place.slot)
        return unpacked(self.buffers, self.centre, k.dtype)


class CodeView(BufferView, CodeStore):
    """Its buffers hold FP8 codes, whose static scales the layer's attention applies."""

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.buffers
        where = [None, None, torch.arange(k.shape[2], device=k.device) + self.place.slot]
        # index_copy_ takes no FP8, and an assignment would drop a batch of 1 from the shape.
        put = torch.ops.aten.index_put_.default
        return put(keys, where, k), put(values, where, v)


View = EmptyView | BufferView
