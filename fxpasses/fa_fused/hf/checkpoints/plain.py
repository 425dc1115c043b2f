"""Tells whether a module does only what its library's class does, so that ours can stand in."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import nn

from fa_fused.common import module_private
from fa_fused.common.recipes import UnknownSchemeError


class NotConvertedError(Exception):
    """Says why a quantized module keeps its own behaviour."""


LEFT_ERRORS = NotConvertedError, UnknownSchemeError


def is_from(function: Any, package: str) -> bool:
    """By where its code lies, as ``functools.wraps`` copies the names of another function."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith(package + ".")


def check_plain(module: nn.Module, kind: type, tensors: Collection[str]) -> None:
    """``tensors`` are the names of all that a module of this ``kind`` may hold."""
    if type(module) is not kind:
        raise NotConvertedError(f"it is a {type(module).__name__}, and not a plain {kind.__name__}")
    if child := next(module.named_children(), None):
        raise NotConvertedError(f"it has a transform or another module inside, {child[0]}")
    if module_private.hooks_of(module):
        raise NotConvertedError("it has a hook")
    forward = vars(module).get("forward")
    if forward is not None and not is_from(forward, "compressed_tensors.quantization"):
        raise NotConvertedError("it has a forward of its own, as under a device_map")
    for name, x in module.state_dict().items():
        if name not in tensors:
            raise NotConvertedError(f"it also holds a {name}")
        if hasattr(x, "__tensor_flatten__"):
            raise NotConvertedError(f"its {name} is a {type(x).__name__}")


def compressed_group(module: Any) -> dict[str, Any]:
    """The entry of compressed-tensors' ``config_groups`` by which it quantizes this module."""
    if not getattr(module, "quantization_enabled", True):
        raise NotConvertedError("its quantization is switched off")
    return dict(module.quantization_scheme.model_dump())
