"""One layer's keys and values, borrowed from a transformers cache into buffers that stay put.

A static cache lends its own tensors. A dynamic one is copied into buffers with room to spare. So is
a sliding window, whose buffers move their keys to the front when they are full, and not each step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    StaticLayer,
    StaticSlidingWindowLayer,
)

from fa_fused.hf.cache import FP8Layer, FP8WindowLayer, no_centres, pack, unpacked
from fa_fused.hf.kv_scales import ScaledAttention
from fa_fused.scaled_linear import E4M3, from_codes
from fa_kernels.common.layout import ceil_div

DYNAMIC_LAYERS = DynamicLayer, DynamicSlidingWindowLayer
KNOWN_LAYERS = *DYNAMIC_LAYERS, StaticLayer, StaticSlidingWindowLayer, FP8Layer, FP8WindowLayer
_LEAST_GROWTH, _WINDOW_SLACK = 1024, 256  # in tokens


class KVLayout(NamedTuple):
    k: Tensor  # [1, heads, 0, head size]
    v: Tensor
    window: int | None
    scaled: ScaledAttention | None = None  # if the checkpoint has scales for this cache


def rounded_up(tokens: int) -> int:
    """To one of four sizes for each power of two, so that calls can share CUDA graphs."""
    step = max(128, 1 << max(tokens.bit_length() - 3, 0))
    return ceil_div(tokens, step) * step


class LayerBuffers:
    is_compileable = is_croppable = False

    def __init__(self, origin: Any, layout: KVLayout, packs: bool, batch: int, length: int) -> None:
        self._origin, self._borrowed_length, self.expected = origin, length, 0
        self.layout, self.length, self.is_sliding = layout, length, layout.window is not None
        if not origin.is_initialized or not (length or isinstance(origin, StaticLayer)):
            empty = [x.expand(batch, -1, -1, -1) for x in layout[:2]]
            origin.lazy_initialization(*empty)
        is_static = isinstance(origin, StaticLayer)
        self.centre: Tensor | None = getattr(origin, "centre", None)
        self.tensors = self._tensors_of_origin() if length or is_static else empty
        self.holds_codes = packs and layout.scaled is not None
        if self.holds_codes:
            self.tensors = [x.to(E4M3) for x in empty]
        elif packs:
            scales = [x[..., :1].bfloat16() for x in empty]
            self.tensors, self.centre = [*(x.byte() for x in empty), *scales], no_centres(empty[0])
        if len(self.tensors[0]) != batch:
            raise ValueError(
                f"this cache holds a batch of {len(self.tensors[0])}, not {batch};"
                " make a new one for another batch"
            )
        self.drops_keys = origin.is_sliding
        self._window = layout.window if self.drops_keys else None
        # A static cache that is shorter than the window would drop keys that are still in it.
        self._is_in_place = is_static and not (self._window and self._window <= self.capacity)
        self.limit = self.capacity if self._is_in_place else None
        self._is_own = False
        if not self._is_in_place:
            self.tensors = [x[:, :, :length] for x in self.tensors]
        self.offset = 0 if self._is_in_place else length - self.capacity
        if getattr(origin, "record_past", False):  # assisted decoding takes tokens back later
            self._window = None

    def _tensors_of_origin(self) -> list[Tensor]:
        stores = [self._origin] if self.centre is None else [self._origin, self._origin.scales]
        return [x for store in stores for x in (store.keys, store.values)]

    @property
    def capacity(self) -> int:
        return self.tensors[0].shape[2]

    @property
    def used(self) -> int:
        return self.length - self.offset

    def make_room(self, tokens: int) -> None:
        if self.used + tokens <= self.capacity:
            return
        kept = min(self.used, self._window or self.used)
        needed = kept + tokens
        spare = _WINDOW_SLACK if self._window else max(_LEAST_GROWTH, needed // 4)
        capacity = needed + min(spare, max(self.expected - self.length - tokens, 0))
        live = [x[:, :, self.used - kept : self.used] for x in self.tensors]
        if self._is_own and capacity <= self.capacity < 2 * rounded_up(capacity):
            live = [x.clone() for x in live]  # they overlap their new place
        else:  # zeros, as torch's attention lets a NaN behind the mask through
            capacity = rounded_up(capacity)
            self.tensors = [x.new_zeros(*x.shape[:2], capacity, x.shape[3]) for x in live]
        for buffer, x in zip(self.tensors, live, strict=True) if kept else ():
            buffer[:, :, :kept] = x
        self._is_own, self.offset = True, self.length - kept
        if type(self._origin) is DynamicLayer and self._borrowed_length:  # which frees its tensors
            self._origin.keys, self._origin.values = self._up_to(self._borrowed_length)

    def _up_to(self, end: int, count: int | None = None) -> list[Tensor]:
        return [
            x[:, :, max(end - (end if count is None else count), 0) : end] for x in self.tensors
        ]

    def store(self, k: Tensor, v: Tensor) -> None:
        """Writes new tokens, which a layer has already attended to, and counts them."""
        is_first = self.length == 0
        if self._window and k.shape[2] > self._window:
            self.length += k.shape[2] - self._window
            self.offset, k, v = self.length, k[:, :, -self._window :], v[:, :, -self._window :]
        self.make_room(k.shape[2])
        places = self._up_to(self.used + k.shape[2], k.shape[2])
        if self.holds_codes:  # the layer has rounded them, so this is exact and stays in range
            for place, x, scale in zip(places, (k, v), self._static_scales(), strict=True):
                place.copy_(x / scale)
        elif self.centre is None:
            places[0].copy_(k)
            places[1].copy_(v)
        else:
            pack(k, v, places, self.centre, is_first)
        self.length += k.shape[2]

    @property
    def is_fp8(self) -> bool:
        return self.holds_codes or self.centre is not None

    def _static_scales(self) -> tuple[Tensor, Tensor]:
        assert self.layout.scaled is not None
        return self.layout.scaled.k_scale, self.layout.scaled.v_scale

    def _in_model_dtype(self, stores: list[Tensor]) -> Sequence[Tensor]:
        dtype = self.layout.k.dtype
        if self.holds_codes:
            return [from_codes(*x, dtype) for x in zip(stores, self._static_scales(), strict=True)]
        return stores if self.centre is None else unpacked(stores, self.centre, dtype)

    def unpacked_with_room(self, tokens: int) -> list[Tensor]:
        """The live part of an FP8 cache in the model dtype, and zeros for ``tokens`` more."""
        live = self._in_model_dtype(self._up_to(self.used))
        return [torch.nn.functional.pad(x, (0, 0, 0, tokens)) for x in live]

    def get_seq_length(self) -> int:
        return self.length

    def reorder_cache(self, beams: Tensor) -> None:
        for x in (*self._up_to(self.used), self.centre):
            if x is not None:
                x.copy_(x[beams.to(x.device)])

    def give_back(self) -> None:
        """Leaves the cache as its own ``update`` would have."""
        origin = self._origin
        if not isinstance(origin, StaticLayer):
            count = self._window and self._window - 1
            origin.keys, origin.values = self._in_model_dtype(self._up_to(self.used, count))
            if origin.is_sliding:
                origin.cumulative_length = self.length
            return
        if not self._is_in_place:
            live = self._up_to(self.used, self._window)
            for held, x in zip(self._tensors_of_origin(), live, strict=True):
                held[:, :, : x.shape[2]] = x
        for store in (origin, origin.scales) if type(origin) is FP8WindowLayer else (origin,):
            store.cumulative_length.fill_(min(self.length, store.max_cache_len))
            if origin.is_sliding:
                store.cumulative_length_int = self.length
