"""One call of a model, which can be made again and again, and leaves no trace."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fa_fused.common import torch_private
from fa_fused.comparison.state import restoring, weights_of

_DEVICE_TYPES = "cpu", "cuda"
_METHODS = "forward", "generate"


class Call:
    """It keeps its own copy of the arguments, the random state, and the autocast in force."""

    def __init__(self, model: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.model = model = _unwrapped(model)
        self._held = _behind(model)
        self.models = [x for x in self._held if isinstance(x, nn.Module)]
        roots = [*self._held, *args, *kwargs.values()]
        found = (x for root in roots if isinstance(root, nn.Module) for x in root.modules())
        self._modules = list({id(x): x for x in found}.values())
        self._arguments = self._copied((args, kwargs))
        self._is_inference = torch.is_inference_mode_enabled()
        self._autocasts = {
            kind: torch.get_autocast_dtype(kind)
            for kind in _DEVICE_TYPES
            if torch.is_autocast_enabled(kind)
        }
        self._gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        self._random = torch.get_rng_state(), [*map(torch.cuda.get_rng_state, self._gpus)]
        self._weights = weights_of(self._modules)

    @property
    def arguments(self) -> dict[str, Any]:
        """By name, as far as the model's signature tells."""
        args, kwargs = self._arguments
        inner = [x for x in self._modules if hasattr(type(x), "get_output_embeddings")]
        function = getattr(inner[0] if inner else self.model, "forward", self.model)
        with contextlib.suppress(TypeError, ValueError):
            return dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs
        return dict(kwargs)

    def eager(self) -> Any:
        with torch.compiler.set_stance("force_eager"):
            output = self.run(self.model)
        self._weights = weights_of(self._modules)
        return output

    def check_unchanged(self) -> None:
        if weights_of(self._modules) != self._weights:
            raise RuntimeError("the model's weights have changed since compare ran; run it again")

    def run(self, function: Callable[..., Any]) -> Any:
        """``function`` is the model, or stands for it."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._is_inference))
            stack.enter_context(torch.no_grad())
            for kind in _DEVICE_TYPES:
                if (dtype := self._autocasts.get(kind)) or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            stack.enter_context(torch.random.fork_rng(self._gpus))
            torch.set_rng_state(self._random[0])
            torch.cuda.set_rng_state_all(self._random[1])
            stack.enter_context(uncompiled(self._modules))
            state = stack.enter_context(restoring(self._modules, self._held))
            args, kwargs = self._copied(self._arguments)
            output = function(*args, **kwargs)

            def kept(x: Tensor) -> Tensor:  # it may be a buffer that is about to be put back
                is_plain = type(x) is Tensor and x.layout == torch.strided
                is_state = is_plain and any(torch_private.share_memory(x, y) for y in state)
                return x.clone() if is_state else x

            return torch_private.map_tensors(kept, output)

    def _copied(self, arguments: Any) -> Any:
        with _Detaching():
            return copy.deepcopy(arguments, {id(x): x for x in self._modules})


class _Detaching(TorchFunctionMode):
    """Lets ``deepcopy`` take tensors that were computed with gradients on."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return copy.deepcopy(args[0].detach(), args[1])
        return func(*args, **kwargs or {})


def _unwrapped(model: Any) -> Any:
    if isinstance(model, nn.Module):
        return torch_private.uncompiled_module(model)
    return model.__wrapped__ if hasattr(model, "fa_fused_report") else _plain_function(model)


def _plain_function(function: Any) -> Any:
    """``functools.wraps`` copies the mark of a compiled function to a decorator around it."""
    inner = torch_private.uncompiled(function)
    return inner if inner is getattr(function, "__wrapped__", None) else function


def _behind(model: Any) -> list[Any]:
    """The model, or what a method, a partial or a function refers to."""
    if inspect.isfunction(model):
        found = inspect.getclosurevars(model)
        return [*found.nonlocals.values(), *found.globals.values()]
    if inspect.ismethod(model):
        return [model.__self__]
    if isinstance(model, functools.partial):
        return [*_behind(model.func), *model.args, *model.keywords.values()]
    return [model]


@contextlib.contextmanager
def uncompiled(modules: list[nn.Module]) -> Iterator[None]:
    """Takes off what ``optimize``, ``compile_generation`` and ``torch.compile`` have put on."""
    changes = []
    for module in modules:
        own = {name: _unwrapped(x) for name, x in vars(module).items() if name in _METHODS}
        plain = own | torch_private.without_compile(module)
        changes += [(vars(module), name, vars(module)[name], x) for name, x in plain.items()]
    for attributes, name, _, plain_value in changes:
        attributes[name] = plain_value
    try:
        yield
    finally:
        for attributes, name, original, _ in changes:
            attributes[name] = original
