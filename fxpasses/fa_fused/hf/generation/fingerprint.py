"""All that a CUDA graph of a model has frozen. A graph serves only while this stays equal."""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

_PLAIN = bool, int, float, str, type(None), torch.dtype, torch.device, enum.Enum, type
_CODE = types.FunctionType, types.BuiltinFunctionType, types.ModuleType
_OF_CALLABLES = "__func__", "__self__", "func", "args", "keywords"
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers"}
# transformers keeps these on the model. They do not reach a forward pass, and may vary by call.
_OF_GENERATE = {"forward", "generate", "generation_config", "_previous_max_cache_length"}

Seen = dict[int, Any]  # by the id of an object, as all layers share one config


def fingerprint(model: Any) -> Hashable:
    """It holds addresses and no tensor, so it keeps no old weights alive."""
    seen: Seen = {}

    def of(module: nn.Module) -> Hashable:
        left_out = _BOOKKEEPING | _OF_GENERATE if module is model else _BOOKKEEPING
        attributes = [x for name, x in vars(module).items() if name not in left_out]
        return type(module).forward, _of_items(attributes, seen)

    return *map(of, model.modules()), autocast_dtype(model)


def autocast_dtype(model: Any) -> torch.dtype | None:
    device = model.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


@functools.cache
def _reader(kind: Any) -> Callable[[Any, Seen], Any] | None:
    """None for a value that stands for itself."""
    if issubclass(kind, (*_PLAIN, *_CODE)):
        return None
    if issubclass(kind, Tensor) and not hasattr(kind, "__tensor_flatten__"):
        return lambda x, _: (kind, x.data_ptr(), x.shape, x.stride(), x.dtype)
    if issubclass(kind, nn.Module):
        return lambda *_: kind
    if issubclass(kind, dict):
        return lambda x, seen: (tuple(x), _of_items(x.values(), seen)) if x else ()
    if issubclass(kind, types.MethodType | functools.partial):
        return lambda x, seen: _of_items([getattr(x, name, None) for name in _OF_CALLABLES], seen)
    return _of_items if issubclass(kind, list | tuple | set | frozenset) else _of_object


def _of_items(items: Any, seen: Seen) -> Hashable:
    reader: Any = _reader  # mypy takes a type for unhashable
    return tuple([x if (read := reader(type(x))) is None else read(x, seen) for x in items])


def _of_object(value: Any, seen: Seen) -> Any:
    """Such as a config, or one of torchao's weights with its tensors and its recipe."""
    if id(value) not in seen:
        seen[id(value)] = None  # for an object that holds itself
        seen[id(value)] = type(value), _of_items(getattr(value, "__dict__", {}).values(), seen)
    return seen[id(value)]
