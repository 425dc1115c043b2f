"""The cache that the model sees during a call. It stands in for the user's, or transformers'."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, StaticCache

from fa_fused.hf.cache import FP8Cache
from fa_fused.hf.generation.buffers import KNOWN_LAYERS, KVLayout, LayerBuffers
from fa_fused.hf.generation.views import BufferView, CodeView, EmptyView, Place, View


class Clock(NamedTuple):
    """The cache's lengths on the device, where a CUDA graph can advance them."""

    position: Tensor  # of the next token
    offsets: dict[int, Tensor]  # of the buffers, by the size of their window


def why_not_borrowed(cache: Any, layouts: Sequence[KVLayout]) -> str | None:
    if type(cache) not in (DynamicCache, StaticCache, FP8Cache):
        return f"the cache is a {type(cache).__name__}"
    if cache.offloading:
        return "the cache is offloaded"
    if cache.layers and len(cache.layers) != len(layouts):
        return f"the cache has {len(cache.layers)} layers, and the model {len(layouts)}"
    for layer, layout in zip(cache.layers, layouts, strict=False):
        if type(layer) not in KNOWN_LAYERS:
            return f"the cache holds a {type(layer).__name__}"
        window = getattr(layer, "sliding_window", layout.window)
        if layer.is_sliding and not layer.get_max_length() <= (layout.window or 0) == window:
            return "the cache was made for other sliding windows"
        keys = layer.keys if layer.is_initialized else layout.k
        if keys.device != layout.k.device or keys.dtype not in (layout.k.dtype, torch.uint8):
            return f"the cache holds {keys.dtype} on {keys.device}, unlike the model"
    return None


def length_of(cache: Any) -> int | None:
    """None if its layers differ. A static cache counts on the device, and is read once."""
    lengths = [layer.get_seq_length() for layer in cache.layers]
    counters = [x for x in lengths if isinstance(x, Tensor)]
    found = {x for x in lengths if not isinstance(x, Tensor)}
    found.update(torch.stack(counters).flatten().tolist() if counters else ())
    return None if len(found) > 1 else max(found, default=0)


class WorkingCache(Cache):
    """``origin`` keeps its length until `give_back`, so a call that fails leaves it as it was."""

    layers: Any
    _is_user_defined = True  # or transformers' loop may run a step past the end

    def __init__(
        self,
        origin: Any,
        layouts: Sequence[KVLayout],
        batch: int,
        length: int,
        packs: Sequence[bool],
    ) -> None:
        """``packs`` tells which layers of an empty dynamic cache are kept in FP8 meanwhile."""
        origin.layers = origin.layers or [DynamicLayer() for _ in layouts]
        parts = zip(origin.layers, layouts, packs, strict=True)
        super().__init__([LayerBuffers(*each, batch, length) for each in parts])
        self.origin, self.is_borrowed, self._device = origin, True, layouts[0].k.device
        self._limit = min((x.limit for x in self.layers if x.limit), default=None)
        self._clock: Clock | None = None  # during a step that has earlier keys

    @property
    def length(self) -> int:
        return int(self.layers[-1].length)

    @property
    def is_in_place(self) -> bool:
        """Whether all buffers are the origin's own tensors, and so outlast this call."""
        return all(layer.limit for layer in self.layers)

    @property
    def is_fp8(self) -> bool:
        """Whether a layer has the format of an `FP8Cache`."""
        return any(layer.centre is not None for layer in self.layers)

    @property
    def holds_codes(self) -> bool:
        """Whether a layer is in FP8 under a checkpoint's static scales."""
        return any(layer.holds_codes for layer in self.layers)

    def expect(self, total: int) -> None:
        """Lets the buffers grow ahead of need, up to the most tokens that the call can come to."""
        for layer in self.layers:
            layer.expected = total

    def check_room(self, total: int) -> None:
        if self._limit is not None and total > self._limit:
            raise ValueError(
                f"this {type(self.origin).__name__} holds {self._limit} tokens, and the call needs"
                f" {total}; give it a larger max_cache_len, or generate fewer tokens"
            )

    def make_room(self, tokens: int) -> None:
        self.check_room(self.length + tokens)
        for layer in self.layers:
            layer.make_room(tokens)

    @property
    def room(self) -> int:
        """For how many more tokens all buffers stay where they are."""
        return int(min(layer.capacity - layer.used for layer in self.layers))

    def clock(self) -> Clock:
        offsets = {x.layout.window: x.offset for x in self.layers if x.is_sliding}
        return Clock(self._scalar(self.length), {w: self._scalar(offsets[w]) for w in offsets})

    def _scalar(self, number: int) -> Tensor:
        return torch.full((), number, device=self._device)

    def begin_step(self, tokens: int, clock: Clock | None = None) -> None:
        """With a ``clock``, the caller makes room, and counts the token."""
        self._tokens, self._counts = tokens, clock is None
        if clock is None:
            self.check_room(self.length + tokens)
            if self.length or tokens == 1:
                self.make_room(tokens)
                clock = self.clock()
        self._clock = clock
        self._slots = {w: clock.position - x for w, x in clock.offsets.items()} if clock else {}

    def end_step(self) -> None:
        self._clock, self._slots = None, {}

    def view(self, index: int) -> View:
        layer, clock = self.layers[index], self._clock
        if clock is None:
            return EmptyView()
        window = layer.layout.window
        slot, offset = self._slots.get(window, clock.position), clock.offsets.get(window)
        place = Place(slot, offset, window if layer.drops_keys else None)
        if self._unpacks(layer):
            return BufferView(layer.unpacked_with_room(self._tokens), None, place)
        return (CodeView if layer.holds_codes else BufferView)(layer.tensors, layer.centre, place)

    def _unpacks(self, layer: LayerBuffers) -> bool:
        return layer.is_fp8 and self._tokens > 1

    def commit(self, index: int, view: View) -> None:
        """After the layer has run on ``view``."""
        layer = self.layers[index]
        if isinstance(view, EmptyView):
            layer.store(*view.new)
        elif self._unpacks(layer):
            layer.store(*(x[:, :, layer.used :] for x in view.buffers))
        elif self._counts:
            layer.length += self._tokens

    def advance(self, tokens: int) -> None:
        for layer in self.layers:
            layer.length += tokens

    def give_back(self) -> Any:
        for layer in self.layers if self.is_borrowed else ():
            layer.give_back()
        self.is_borrowed = False
        return self.origin

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """As for a static cache, a tensor in the steps that a CUDA graph may capture."""
        return self._clock.position if self._clock and not self._counts else self.length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, Any]:
        layer = self.layers[layer_idx]
        if self._clock is None:
            return query_length, 0
        keys = layer.used + query_length if self._unpacks(layer) else layer.capacity
        return keys, self._clock.offsets.get(layer.layout.window, 0)

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self._limit or -1
