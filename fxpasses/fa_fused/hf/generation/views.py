"""What a compiled layer gets in place of the cache: the tensors of its own keys and values.

A view knows no layer index and no length, so one compiled graph serves all layers at all times.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_fused.hf.cache import unpacked
from fa_kernels.kv_cache.op import PACK_INTO


class EmptyView:
    """For the first prompt. The layer attends to its new keys, and the caller stores them."""

    slot, offset = 0, None
    new: tuple[Tensor, Tensor]

    def key_count(self, tokens: int) -> int:
        return tokens

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.new = k, v
        return k, v


class BufferView:
    """The new keys go to ``slot`` and on. ``offset`` is the position of slot 0, if that slides."""

    def __init__(
        self, buffers: list[Tensor], centre: Tensor | None, slot: Tensor, offset: Tensor | None
    ) -> None:
        self.buffers, self.centre, self.slot, self.offset = buffers, centre, slot, offset

    def key_count(self, tokens: int) -> int:
        return self.buffers[0].shape[2]

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self.centre is None:
            keys, values = self.buffers
            slots = torch.arange(k.shape[2], device=k.device) + self.slot
            return keys.index_copy_(2, slots, k), values.index_copy_(2, slots, v)
        PACK_INTO(k, v, *self.buffers, self.centre, self.slot)
        return unpacked(self.buffers, self.centre, k.dtype)


View = EmptyView | BufferView
