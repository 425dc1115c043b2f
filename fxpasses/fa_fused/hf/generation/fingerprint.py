"""All that a CUDA graph of a model has frozen. A graph serves only while this stays equal."""

from __future__ import annotations

import types
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from fa_fused.common import torch_private

_PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device, type})
_FUNCTIONS = types.FunctionType, types.BuiltinFunctionType
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers"}
_DEPTH = 4


def fingerprint(model: Any) -> Hashable:
    """It holds addresses and no tensor, so it keeps no old weights alive."""
    seen: dict[int, Hashable] = {}
    modules = [
        (
            type(module).forward,
            *[
                value if type(value) in _PLAIN else _frozen(value, seen, _DEPTH)
                for name, value in vars(module).items()
                if name not in _BOOKKEEPING and (module is not model or name[:2] in ("_p", "_b"))
            ],
        )
        for module in model.modules()
    ]
    device = model.device.type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return *modules, _frozen(model.config, seen, _DEPTH), autocast


def _frozen(value: Any, seen: dict[int, Hashable], depth: int) -> Hashable:
    if type(value) in _PLAIN or isinstance(value, _FUNCTIONS):
        return value  # type: ignore[no-any-return]
    if isinstance(value, Tensor):
        inner = torch_private.plain_tensors(value)
        return type(value), *[(x.data_ptr(), x.shape, x.stride(), x.dtype) for x in inner]
    if depth == 0 or isinstance(value, nn.Module):
        return type(value)
    if isinstance(value, dict):
        return tuple([(str(key), _frozen(x, seen, depth - 1)) for key, x in value.items()])
    if isinstance(value, list | tuple | set | frozenset):
        return tuple([_frozen(x, seen, depth - 1) for x in value])
    if id(value) not in seen:  # all layers share one config
        parts = [getattr(value, name, None) for name in ("__func__", "func", "__dict__")]
        seen[id(value)] = type(value), _frozen(parts, seen, depth + 1) if depth > 1 else None
    return seen[id(value)]
