"""Compiles both halves of ``generate()``."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from fa_fused.common.torch_private import mark_static
from fa_fused.compile.backend import backend as fused_backend

Model = TypeVar("Model", bound=torch.nn.Module)


def compile_generation(model: Model, *, backend: Any = None, **settings: Any) -> Model:
    """Compiles prefill and decode in place, and returns ``model``.

    ``generate()`` then uses a static cache unless it is given another, and decodes from a static
    cache under CUDA graphs. ``backend`` takes the place of ours, for comparisons.
    """
    if not hasattr(model, "generate"):
        raise TypeError(f"{type(model).__name__} has no generate(); use torch.compile on it")
    backend = backend or fused_backend(**settings)
    owner: Any = model
    # From the class, so that a second call replaces the first one's work and does not wrap it.
    forward, generate = (getattr(type(model), n).__get__(model) for n in ("forward", "generate"))

    # Two functions, so that each half has its own compiled code and its own dynamic sizes.
    def prefill(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    def decode(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    any_step = torch.compile(prefill, backend=backend)
    captured_step = torch.compile(decode, backend=backend, mode="reduce-overhead")

    @functools.wraps(forward)
    def step(*args: Any, **kwargs: Any) -> Any:
        cache = _cache_in(kwargs)
        tokens = kwargs.get("input_ids")
        is_static = cache is not None and cache.is_compileable
        if is_static and cache.is_initialized and tokens is not None and tokens.shape[1] == 1:
            torch.compiler.cudagraph_mark_step_begin()
            return captured_step(*args, **kwargs)
        output = any_step(*args, **kwargs)
        # A cache that compiled code has allocated is not yet known to stay where it is.
        for tensor in _tensors_in(cache) if is_static else ():
            mark_static(tensor)
        return output

    @functools.wraps(generate)
    def generate_compiled(*args: Any, **kwargs: Any) -> Any:
        config = kwargs.get("generation_config") or owner.generation_config
        wants_cache = kwargs.get("use_cache", config.use_cache) is not False
        if wants_cache and _cache_in(kwargs) is None and not config.cache_implementation:
            kwargs.setdefault("cache_implementation", "static")
        return generate(*args, **kwargs | {"disable_compile": True})

    owner.forward, owner.generate = step, generate_compiled
    return model


def _cache_in(arguments: dict[str, Any]) -> Any:
    """Newer versions of transformers have the shorter name."""
    cache = arguments.get("cache")
    return arguments.get("past_key_values") if cache is None else cache


def _tensors_in(holder: Any) -> Iterator[Tensor]:
    for held in holder if isinstance(holder, list) else vars(holder).values():
        if isinstance(held, Tensor):
            yield held
        elif isinstance(held, list) or hasattr(held, "is_compileable"):
            yield from _tensors_in(held)
