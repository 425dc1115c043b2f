"""Finds a decoder's layers, and runs a few tokens through them to see how they use the cache."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache
from transformers.modeling_layers import GradientCheckpointingLayer

from fa_fused.common import module_private
from fa_fused.common.report import first_line
from fa_fused.hf.generation.buffers import DYNAMIC_LAYERS, KVLayout
from fa_fused.hf.generation.masks import MaskRecipe, deferring_masks, padding_of, recipe_in
from fa_fused.hf.generation.views import Place
from fa_fused.hf.kv_scales import ScaledAttention

_TOKENS, _SPARE_SLOTS = 8, 24


class UnsupportedError(Exception):
    """Says why the model runs as it did before."""


class Structure(NamedTuple):
    layouts: list[KVLayout]
    tuple_length: int  # of a layer's result, or 0 for a bare tensor
    output_type: Any  # None if a step gives more than logits and the cache
    is_causal: bool = False  # no token of a prompt sees a later one


def decoder_layers(model: Any) -> dict[str, nn.Module]:
    decoder = model.get_decoder()
    prefix = next((name for name, module in model.named_modules() if module is decoder), None)
    inside = () if prefix is None else decoder.named_modules(prefix=prefix)
    return {name: x for name, x in inside if isinstance(x, GradientCheckpointingLayer)}


@contextlib.contextmanager
def intercepting(layers: Sequence[nn.Module], call: Callable[..., Any]) -> Iterator[None]:
    """On this thread, ``call(index, args, kwargs)`` takes the place of each layer's forward."""
    thread = threading.get_ident()

    def forward(index: int, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or threading.get_ident() != thread:
            return type(layers[index]).forward(layers[index], *args, **kwargs)
        return call(index, args, kwargs)

    for index, layer in enumerate(layers):
        vars(layer)["forward"] = functools.partial(forward, index)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


class _Recorder:
    """A cache of which only ``update`` may be used."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self.updates: list[tuple[int, Tensor, Tensor]] = []

    def update(self, k: Tensor, v: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        self.updates.append((layer_idx, k, v))
        return self._cache.update(k, v, layer_idx, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        raise UnsupportedError(f"its layers use the cache's {name}")


class _SpareSlots:
    """A cache with room for more tokens, which the mask hides."""

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
        return [torch.nn.functional.pad(x, (0, 0, 0, _SPARE_SLOTS)) for x in (k, v)]


def _run(layer: nn.Module, args: Any, kwargs: Any, cache: Any, keys: int) -> Any:
    def real(argument: Any) -> Any:
        if recipe := recipe_in(argument):
            return recipe.build(1, _TOKENS, keys, Place())
        return cache if isinstance(argument, Cache) else argument

    args, kwargs = replaced(args, kwargs, real)
    return type(layer).forward(layer, *args, **kwargs)


def _agree(hidden: Tensor, *results: Any) -> bool:
    """Up to rounding, of what the layer adds and of the sum."""
    a, b = ((x[0] if isinstance(x, tuple) else x).float() for x in results)
    return not (a - b).norm() > max(0.15 * (b - hidden).norm(), 0.01 * b.norm())


def probe(
    model: Any, forward: Callable[..., Any], layers: list[nn.Module], cache_name: str
) -> Structure:
    config = model.config.get_text_config(decoder=True)
    layouts: list[KVLayout] = []
    masks: set[MaskRecipe] = set()
    cache, results = DynamicCache(config=config), []
    if others := {type(x).__name__ for x in cache.layers if type(x) not in DYNAMIC_LAYERS}:
        raise UnsupportedError(f"its cache holds a {min(others)}")

    def call(index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (args and isinstance(args[0], Tensor) and args[0].shape[:2] == (1, _TOKENS)):
            raise UnsupportedError("its layers do not take [batch, tokens, ...] first")
        if not (recipes := [*filter(None, map(recipe_in, (*args, *kwargs.values())))]):
            raise UnsupportedError("it makes its attention mask in a way of its own")
        masks.update(recipes)
        layer, recorder = layers[index], _Recorder(cache)
        results.append(_run(layer, args, kwargs, recorder, _TOKENS))
        if [update[0] for update in recorder.updates] != [index] or index != len(layouts):
            raise UnsupportedError("its layers do not each keep keys and values of their own")
        if type(layer) not in map(type, layers[:index]):
            roomy = _run(layer, args, kwargs, _SpareSlots(), _TOKENS + _SPARE_SLOTS)
            if not _agree(args[0], roomy, results[-1]):
                raise UnsupportedError("its layers depend on the size of the cache")
        k, v = (x.new_empty(1, x.shape[1], 0, x.shape[3]) for x in recorder.updates[0][1:])
        window = getattr(cache.layers[index], "sliding_window", None)
        scaled = [x for x in layer.modules() if isinstance(x, ScaledAttention)]
        if len(scaled) > 1:
            raise UnsupportedError("its layers have several attentions with scales for a cache")
        layouts.append(KVLayout(k, v, window, *scaled))
        return results[-1]

    tokens = torch.arange(_TOKENS, device=model.device)[None]
    padding = padding_of(None, 1, _TOKENS, model.device)
    with (
        torch.no_grad(),
        module_private.without_hooks(model.modules()),
        intercepting(layers, call),
        deferring_masks(config, (1, _TOKENS), lambda _: padding),
    ):
        try:
            inputs = {"input_ids": tokens, "attention_mask": tokens >= 0, cache_name: cache}
            output = forward(**inputs, use_cache=True, return_dict=True)
        except UnsupportedError:
            raise
        except Exception as error:  # the user's own call may well work
            problem = first_line(error)
            raise UnsupportedError(f"a trial on a few tokens failed with {problem}") from error
    if not layouts or len(layouts) != len(cache.layers) or len(layouts) != len(layers):
        raise UnsupportedError("its layers do not each keep keys and values of their own")
    is_plain = set(output) == {"logits", cache_name}
    tuple_length = len(results[0]) if isinstance(results[0], tuple) else 0
    is_causal = not any(map(_shows_later_tokens, masks))
    return Structure(layouts, tuple_length, type(output) if is_plain else None, is_causal)


def _shows_later_tokens(recipe: MaskRecipe) -> bool:
    mask = recipe.build(1, _TOKENS, _TOKENS, Place())
    return bool((mask if mask.dtype == torch.bool else mask == 0).triu(1).any())


def replaced(
    args: tuple[Any, ...], kwargs: dict[str, Any], change: Callable[[Any], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tuple([change(x) for x in args]), {name: change(x) for name, x in kwargs.items()}
