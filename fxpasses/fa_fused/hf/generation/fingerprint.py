"""All that a CUDA graph of a model has frozen. A graph serves only while this stays equal."""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor, nn

_PLAIN = bool, int, float, str, type(None), torch.dtype, torch.device, enum.Enum, type
_CODE = types.FunctionType, types.BuiltinFunctionType, types.ModuleType
_OF_CALLABLES = "__func__", "__self__", "func", "args", "keywords"
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers"}
_BOOKKEEPING |= {"extra_repr"}  # torchao gives each linear its own, which is slow to walk
# transformers keeps these on the model. They do not reach a forward pass, and may vary by call.
_OF_GENERATE = {"forward", "generate", "generation_config", "_previous_max_cache_length"}

# Gives what a value is by itself, and the values that it holds.
Reader = Callable[[Any], tuple[Hashable, Collection[Any]]]


def fingerprint(model: Any) -> Hashable:
    """It holds addresses and no tensor, so it keeps no old weights alive.

    Each ``generate()`` waits for this, so it is one flat loop.
    """
    found: list[Any] = [autocast_dtype(model)]
    for module in model.modules():
        left_out = _BOOKKEEPING | _OF_GENERATE if module is model else _BOOKKEEPING
        found.append(type(module).forward)
        found += [x for name, x in vars(module).items() if name not in left_out]
    readers: dict[type, Reader | None] = {}
    places: dict[int, int] = {}  # all layers share one config, and a value may hold itself
    for index, x in enumerate(found):  # it grows
        if (kind := type(x)) not in readers:
            readers[kind] = _reader(kind)
        if (read := readers[kind]) is None:
            continue
        own, held = read(x)
        if held and (first := places.setdefault(id(x), index)) != index:
            found[index] = "as at", first
        else:
            found[index] = own, len(held)
            found += held
    return tuple(found)


def autocast_dtype(model: Any) -> torch.dtype | None:
    device = model.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def _reader(kind: Any) -> Reader | None:
    """None for a value that stands for itself."""
    if issubclass(kind, (*_PLAIN, *_CODE)):
        return None
    if issubclass(kind, Tensor) and not hasattr(kind, "__tensor_flatten__"):
        return lambda x: ((kind, x.data_ptr(), x.shape, x.stride(), x.dtype), ())
    if issubclass(kind, nn.Module):
        return lambda _: (kind, ())
    if issubclass(kind, dict):
        return lambda x: (tuple(x), x.values())
    if issubclass(kind, types.MethodType | functools.partial):
        return lambda x: (kind, [getattr(x, name, None) for name in _OF_CALLABLES])
    if issubclass(kind, list | tuple | set | frozenset):
        return lambda x: (kind, x)
    # Such as a config, or one of torchao's weights with its tensors and its recipe.
    return lambda x: (kind, getattr(x, "__dict__", {}).values())
