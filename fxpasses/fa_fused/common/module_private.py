"""The private parts of ``nn.Module``: its hooks, and how it moves and saves its tensors."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch


def hooks_of(module: torch.nn.Module) -> list[Any]:
    """All that a call of ``module`` runs around its forward."""
    shared = torch.nn.modules.module
    own = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return [
        *own,
        *shared._global_forward_pre_hooks.values(),
        *shared._global_forward_hooks.values(),
    ]


def has_keyword_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks_with_kwargs or module._forward_hooks_with_kwargs)


def keyword_pre_hooks(module: torch.nn.Module) -> dict[int, Any]:
    """The forward pre-hooks that take keyword arguments, by their ids."""
    return {key: module._forward_pre_hooks[key] for key in module._forward_pre_hooks_with_kwargs}


def remove_keyword_pre_hooks(module: torch.nn.Module) -> None:
    """For hooks whose handles were not kept."""
    for key in keyword_pre_hooks(module):
        del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]


@contextlib.contextmanager
def without_hooks(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    names = "_forward_pre_hooks", "_forward_hooks"
    held = [(vars(x), name, vars(x)[name]) for x in modules for name in names if vars(x)[name]]
    for attributes, name, hooks in held:
        attributes[name] = type(hooks)()
    try:
        yield
    finally:
        for attributes, name, hooks in held:
            attributes[name] = hooks


class KeepsDtypes(torch.nn.Module):
    """The tensors that ``fixed_dtypes`` names follow ``.to(device)``, but not ``.to(dtype)``."""

    fixed_dtypes: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        fixed = [getattr(self, name, None) for name in self.fixed_dtypes]

        def without_cast(x: torch.Tensor) -> torch.Tensor:
            result = fn(x)
            is_cast = result.dtype != x.dtype and any(x is each for each in fixed)
            return x.to(result.device) if is_cast else result

        return super()._apply(without_cast, recurse)


class WrapsWeight(torch.nn.Module):
    """A layer whose weight is a tensor subclass, and which moves and saves as a plain one does."""

    weight: Any

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        # torch moves such a weight by `swap_tensors`, which the weak references of a trace stop.
        if hasattr(self.weight, "__tensor_flatten__") and weakref.getweakrefs(self.weight):
            self.weight = torch.nn.Parameter(self.weight.detach(), self.weight.requires_grad)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, *args: Any) -> None:
        with torch.inference_mode(False):  # in which torchao cannot detach a weight
            super()._save_to_state_dict(*args)
