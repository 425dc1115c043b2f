"""A transformers cache in FP8."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticCache, StaticLayer, StaticSlidingWindowLayer

from fa_fused.common.torch_private import mark_static
from fa_kernels.kv_cache.fp8_cache import centre_of
from fa_kernels.kv_cache.op import PACK_INTO, UNPACK
from fa_kernels.kv_cache.spec import CACHE_CENTRES


class _Packed(StaticLayer):
    """Keeps codes where its base class keeps K and V, and their scales in a twin of that class."""

    keys: Tensor
    values: Tensor
    scales: Any
    centre: Tensor

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        states = key_states, value_states
        super().lazy_initialization(*(x.to(torch.uint8) for x in states))
        self.scales.lazy_initialization(*(x[..., :1].bfloat16() for x in states))
        batch, heads, _, dim = key_states.shape
        self.centre = key_states.new_zeros((batch, heads, CACHE_CENTRES, dim), dtype=torch.float32)
        if not torch.compiler.is_compiling():
            mark_static(self.centre)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self._check(key_states, value_states)
        k, v, k_scales, v_scales = self._store(key_states.detach(), value_states.detach())
        dtype = key_states.dtype
        return UNPACK(k, k_scales, self.centre, dtype), UNPACK(v, v_scales, None, dtype)

    def _check(self, k: Tensor, v: Tensor) -> None:
        for new, held in ((k, self.keys), (v, self.values)):
            expected = (*held.shape[:2], k.shape[2], held.shape[3])
            if new.shape != expected or new.device != held.device:
                raise ValueError(
                    f"this FP8Cache takes states of shape {expected} on {held.device},"
                    f" not {tuple(new.shape)} on {new.device}; make a new one for another batch"
                )

    def _store(self, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        """Returns the codes and the scales to attend to."""
        # The first keys of each sequence set the centres, so nothing is left of a warm-up run.
        if k.shape[2] > 1:  # or else the op does this
            kept = self.centre.where(self.cumulative_length != 0, 0)
            self.centre.copy_(centre_of(k, kept))
        stores = self.keys, self.values, self.scales.keys, self.scales.values
        PACK_INTO(k, v, *stores, self.centre, self.cumulative_length)
        self.cumulative_length.add_(k.shape[2])
        return stores

    def reset(self) -> None:
        super().reset()
        self.scales.reset()

    def reorder_cache(self, beam_idx: Any) -> None:
        if not self.is_initialized:
            return
        for tensor in (self.keys, self.values, self.scales.keys, self.scales.values, self.centre):
            tensor.copy_(tensor[beam_idx.to(tensor.device)])


class _PackedWindow(_Packed, StaticSlidingWindowLayer):
    """Leaves it to transformers to place the new tokens, and to slide the window."""

    def _store(self, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        if self.get_seq_length() == 0:
            self.centre.zero_()
        if k.shape[2] > 1:
            self.centre.copy_(centre_of(k, self.centre))
        codes = [x.new_empty(x.shape, dtype=torch.uint8) for x in (k, v)]
        scales = [x.new_empty((*x.shape[:3], 1), dtype=torch.bfloat16) for x in (k, v)]
        PACK_INTO(k, v, *codes, *scales, self.centre, None)
        return *StaticSlidingWindowLayer.update(self, *codes), *self.scales.update(*scales)

    def crop(self, *args: Any, **kwargs: Any) -> None:
        super().crop(*args, **kwargs)  # type: ignore[misc]
        self.scales.crop(*args, **kwargs)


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
