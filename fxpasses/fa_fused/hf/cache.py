"""A transformers cache in FP8."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticCache, StaticLayer, StaticSlidingWindowLayer

from fa_fused.common.torch_private import mark_static
from fa_kernels.kv_cache.op import PACK_INTO, SET_CENTRES, UNPACK
from fa_kernels.kv_cache.spec import CACHE_CENTRES
from fa_kernels.runtime.log import warn_once


def no_centres(k: Tensor) -> Tensor:
    """The centres of an empty cache for keys like ``k``."""
    batch, heads, _, dim = k.shape
    return k.new_zeros((batch, heads, CACHE_CENTRES, dim), dtype=torch.float32)


def pack(k: Tensor, v: Tensor, places: list[Tensor], centre: Tensor, is_first: bool) -> None:
    """``places`` take the codes of K and V, and then their scales."""
    if is_first:
        centre.zero_()
    if k.shape[2] > 1:  # a lone key becomes a centre as it is packed
        SET_CENTRES(k, centre, None)
    PACK_INTO(k, v, *places, centre, None)


def unpacked(stores: Sequence[Tensor], centre: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    k, v, k_scales, v_scales = stores
    return UNPACK(k, k_scales, centre, dtype), UNPACK(v, v_scales, None, dtype)


class FP8Layer(StaticLayer):
    """Keeps codes where its base class keeps K and V, and their scales in a twin of that class."""

    keys: Tensor
    values: Tensor
    scales: Any
    centre: Tensor

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        states = key_states, value_states
        super().lazy_initialization(*(x.to(torch.uint8) for x in states))
        self.scales.lazy_initialization(*(x[..., :1].bfloat16() for x in states))
        self.centre = no_centres(key_states)
        if not torch.compiler.is_compiling():
            mark_static(self.centre)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self._check(key_states, value_states)
        stores = self._store(key_states.detach(), value_states.detach())
        return unpacked(stores, self.centre, key_states.dtype)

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
            SET_CENTRES(k, self.centre, self.cumulative_length)
        stores = self.keys, self.values, self.scales.keys, self.scales.values
        PACK_INTO(k, v, *stores, self.centre, self.cumulative_length)
        self.cumulative_length.add_(k.shape[2])
        return stores

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes minus the count of tokens, not {tokens_to_remove}")
        self.cumulative_length.add_(tokens_to_remove)

    def reset(self) -> None:
        super().reset()
        self.scales.reset()

    def reorder_cache(self, beam_idx: Any) -> None:
        if not self.is_initialized:
            return
        for tensor in (self.keys, self.values, self.scales.keys, self.scales.values, self.centre):
            tensor.copy_(tensor[beam_idx.to(tensor.device)])


class FP8WindowLayer(FP8Layer, StaticSlidingWindowLayer):
    """Leaves it to transformers to place the new tokens, and to slide the window."""

    def _store(self, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        codes = [x.new_empty(x.shape, dtype=torch.uint8) for x in (k, v)]
        scales = [x.new_empty((*x.shape[:3], 1), dtype=torch.bfloat16) for x in (k, v)]
        pack(k, v, codes + scales, self.centre, self.get_seq_length() == 0)
        return *StaticSlidingWindowLayer.update(self, *codes), *self.scales.update(*scales)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove and self.get_seq_length() > self.max_cache_len:
            raise ValueError(
                "an FP8Cache cannot take tokens back once its sliding window has moved;"
                " use a DynamicCache for assisted decoding"
            )
        super().crop(tokens_to_remove)
        self.scales.cumulative_length.copy_(self.cumulative_length)
        for store in (self, self.scales):
            store.cumulative_length_int += tokens_to_remove


_FP8_FORMS = {StaticLayer: FP8Layer, StaticSlidingWindowLayer: FP8WindowLayer}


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
            if type(layer) in _FP8_FORMS:
                layer.scales, layer.__class__ = copy.copy(layer), _FP8_FORMS[type(layer)]
                layer.scales.cumulative_length = layer.cumulative_length.clone()
        # A recurrent layer has no keys, so there is nothing to say of it.
        others = [x for x in layers if hasattr(x, "keys") and not isinstance(x, FP8Layer)]
        if others:
            warn_once(
                f"FP8Cache leaves {len(others)} of {len(layers)} layers in 16 bits,"
                f" as it has no FP8 form of {type(others[0]).__name__}"
            )
