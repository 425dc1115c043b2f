"""All that a CUDA graph of a model has frozen. A graph serves only while this stays equal."""

from __future__ import annotations

import enum
import types
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

_PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_BY_IDENTITY = types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, enum.Enum
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers"}
# transformers keeps these on the model. They do not reach a forward pass, and may vary by call.
_OF_GENERATE = {"forward", "generate", "generation_config", "_previous_max_cache_length"}
_DEPTH = 4


def fingerprint(model: Any) -> Hashable:
    """It holds addresses and no tensor, so it keeps no old weights alive."""
    seen: dict[int, Hashable] = {}

    def of(module: nn.Module) -> Hashable:
        left_out = _BOOKKEEPING | _OF_GENERATE if module is model else _BOOKKEEPING
        return type(module).forward, *[
            value if type(value) in _PLAIN else _frozen(value, seen, _DEPTH)
            for name, value in vars(module).items()
            if name not in left_out
        ]

    return *map(of, model.modules()), autocast_dtype(model)


def autocast_dtype(model: Any) -> torch.dtype | None:
    device = model.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def _frozen(value: Any, seen: dict[int, Any], depth: int) -> Any:
    if type(value) in _PLAIN or isinstance(value, _BY_IDENTITY):
        return value
    if isinstance(value, Tensor):
        if type(value) in (Tensor, nn.Parameter) or not hasattr(value, "__tensor_flatten__"):
            return type(value), value.data_ptr(), value.shape, value.stride(), value.dtype
        return type(value), _frozen(
            vars(value), seen, _DEPTH
        )  # torchao's hold tensors and a recipe
    if depth == 0 or isinstance(value, nn.Module):
        return type(value)
    if isinstance(value, dict):
        return tuple([(str(key), _frozen(x, seen, depth - 1)) for key, x in value.items()])
    if isinstance(value, list | tuple | set | frozenset):
        return tuple([_frozen(x, seen, depth - 1) for x in value])
    if id(value) not in seen:  # all layers share one config
        seen[id(value)] = type(value)  # for an object that holds itself
        parts = [getattr(value, name, None) for name in ("__func__", "func", "__dict__")]
        seen[id(value)] = type(value), *[_frozen(part, seen, depth) for part in parts]
    return seen[id(value)]
