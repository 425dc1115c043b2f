"""A transformers cache in FP8."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticCache, StaticLayer, StaticSlidingWindowLayer

from fa_fused.torch_private import mark_static
from fa_kernels.packed import UNPACK, centre_of, pack


class _Packed(StaticLayer):
    """Keeps codes where its base class keeps K and V, and their scales in a twin of that class."""

    scales: Any
    centre: Tensor

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        states = key_states, value_states
        super().lazy_initialization(*(x.to(torch.uint8) for x in states))
        self.scales.lazy_initialization(*(x[..., :1].bfloat16() for x in states))
        batch, heads, _, dim = key_states.shape
        self.centre = key_states.new_zeros((batch, heads, 1, dim), dtype=torch.float32)
        if not torch.compiler.is_compiling():
            mark_static(self.centre)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        key_states, value_states = key_states.detach(), value_states.detach()
        # The first keys of each sequence set the centre, so nothing is left of a warm-up run.
        is_empty = self.get_seq_length() == 0
        if isinstance(is_empty, Tensor):
            self.centre.copy_(centre_of(key_states).where(is_empty, self.centre))
        elif is_empty:
            self.centre.copy_(centre_of(key_states))
        (k, k_scales), (v, v_scales) = pack(key_states, self.centre), pack(value_states, None)
        k, v = super().update(k, v)
        k_scales, v_scales = self.scales.update(k_scales, v_scales)
        dtype = key_states.dtype
        return UNPACK(k, k_scales, self.centre, dtype), UNPACK(v, v_scales, None, dtype)

    def reset(self) -> None:
        super().reset()
        self.scales.reset()

    def crop(self, *args: Any, **kwargs: Any) -> None:
        super().crop(*args, **kwargs)  # type: ignore[misc]
        self.scales.crop(*args, **kwargs)

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        self.scales.reorder_cache(beam_idx)
        if self.is_initialized:
            self.centre.copy_(self.centre[beam_idx.to(self.centre.device)])


class _PackedWindow(_Packed, StaticSlidingWindowLayer):
    pass


_PACKED = {StaticLayer: _Packed, StaticSlidingWindowLayer: _PackedWindow}


class FP8Cache(StaticCache):
    """A `StaticCache` in half the memory, which compiled decode steps read as it is.

    It needs no calibration, and works eagerly too. It holds no gradients.
    """

    def __init__(self, config: Any, max_cache_len: int) -> None:
        if max_cache_len < 1:
            raise ValueError(f"max_cache_len must be positive, not {max_cache_len}")
        super().__init__(config, max_cache_len)
        layers: list[Any] = self.layers
        for layer in layers:
            if type(layer) in _PACKED:
                layer.scales, layer.__class__ = copy.deepcopy(layer), _PACKED[type(layer)]
