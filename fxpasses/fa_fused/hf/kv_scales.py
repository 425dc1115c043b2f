"""Attention that rounds K and V, and perhaps Q, to FP8 with a checkpoint's static scales."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fa_fused.common.module_private import KeepsDtypes
from fa_fused.scaled_linear import from_codes, rounded, to_codes

_CACHE_NAMES = "cache", "past_key_values", "past_key_value"
_ROUNDS_QUERIES = "fa_fused_rounded_queries"


class CodeStore:
    """A cache whose ``update`` takes and returns FP8 codes."""


class ScaledAttention(KeepsDtypes):
    """Goes ahead of a model's own attention class. Each scale is one, or ``[heads, 1, 1]``."""

    fixed_dtypes = "q_scale", "k_scale", "v_scale"
    k_scale: Tensor
    v_scale: Tensor
    original_class: Any
    cache_name: str
    cache_index: int  # among the positional arguments

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        index = self.cache_index
        if index < len(args):
            args = *args[:index], _RoundingCache(args[index], self), *args[index + 1 :]
        else:
            name = next((x for x in _CACHE_NAMES if kwargs.get(x) is not None), self.cache_name)
            kwargs[name] = _RoundingCache(kwargs.get(name), self)
        return self.original_class.forward(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The class is made at run time, so pickle cannot find it by name."""
        return _blank, (self.original_class,), vars(self)


def cache_argument(attention: type[nn.Module]) -> tuple[str, int] | None:
    """Its name and its position in ``forward``."""
    names = list(inspect.signature(attention.forward).parameters)[1:]
    return next(((name, names.index(name)) for name in _CACHE_NAMES if name in names), None)


def round_keys_and_values(attention: Any) -> None:
    """``attention`` holds ``k_scale`` and ``v_scale``, and has a `cache_argument`.

    A hook could do this too, but would have to be compiled for each layer.
    """
    attention.__class__ = _scaled_class(attention.__class__)


def round_queries(attention: Any) -> None:
    """``attention`` holds ``q_scale``, and finds its function through ``AttentionInterface``."""
    attention.config = _QueryRoundingConfig(attention.config)


@functools.cache
def _scaled_class(original: Any) -> Any:
    """It keeps the name, by which transformers and accelerate know a module."""
    name, index = cache_argument(original) or ("", 0)
    members = {"original_class": original, "cache_name": name, "cache_index": index}
    return type(original.__name__, (ScaledAttention, original), members)


def _blank(original: type) -> Any:
    return object.__new__(_scaled_class(original))


class _RoundingCache:
    def __init__(self, cache: Any, attention: ScaledAttention) -> None:
        self._cache, self._scales = cache, (attention.k_scale, attention.v_scale)

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        cache, (k_scale, v_scale) = self._cache, self._scales
        if isinstance(cache, CodeStore):
            codes = to_codes(k.float(), k_scale), to_codes(v.float(), v_scale)
            keys, values = self._cache.update(*codes)
            return from_codes(keys, k_scale, k.dtype), from_codes(values, v_scale, v.dtype)
        k, v = rounded(k, k_scale, k.dtype), rounded(v, v_scale, v.dtype)
        return (k, v) if cache is None else cache.update(k, v, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


class _QueryRoundingConfig:
    """Names our attention function to one module. The rest of the model still sees its own."""

    _attn_implementation = _ROUNDS_QUERIES

    def __init__(self, shared: Any) -> None:
        self.shared = shared

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copy and pickle ask before there is a `shared`
            raise AttributeError(name)
        return getattr(self.shared, name)


def _with_rounded_queries(module: Any, q: Tensor, *args: Any, **kwargs: Any) -> Any:
    name = module.config.shared._attn_implementation
    if name == "eager":  # each model's file has its own
        attend = inspect.getmodule(module.original_class).eager_attention_forward  # type: ignore[union-attr]
    else:
        attend = ALL_ATTENTION_FUNCTIONS[name]
    return attend(module, rounded(q, module.q_scale, q.dtype), *args, **kwargs)


AttentionInterface.register(_ROUNDS_QUERIES, _with_rounded_queries)
