"""Puts our ``forward`` and ``generate`` on a model, in a form that can be copied and saved."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fa_fused.common import torch_private
from fa_fused.common.report import GraphRecord, Report
from fa_fused.compile.backend import Backend
from fa_fused.compile.patterns import warn_of_unused
from fa_fused.hf.checkpoints.stored import share_input_scales
from fa_fused.hf.generation.decoder import Decoder
from fa_fused.hf.generation.forward import Forward
from fa_fused.hf.generation.generate import Generate
from fa_fused.hf.generation.probe import UnsupportedError, decoder_layers

Model = TypeVar("Model", bound=torch.nn.Module)
_NAMES = "forward", "generate"


def compile_generation(
    model: Model, *, backend: Any = None, fp8_cache: bool = False, **settings: Any
) -> Model:
    """Compiles the model's layers in place, and returns ``model``.

    ``generate()`` then decodes under CUDA graphs. What cannot be compiled runs as before, and
    ``fa_fused.report_of(model)`` says why. ``backend`` takes the place of ours, for comparisons.
    With ``fp8_cache``, a ``generate()`` that is given no cache keeps its keys and values in FP8.
    """
    if not hasattr(model, "generate"):
        raise TypeError(f"{type(model).__name__} has no generate(); use torch.compile on it")
    backend = torch_private.named_backend(backend or Backend(settings))
    # A wrapper, such as PEFT's, hands its calls on to the transformers model inside.
    decoders = (each for each in model.named_modules() if hasattr(type(each[1]), "_prefill"))
    path, inner = next(decoders, ("", model))
    if isinstance(backend, Backend) and (given := backend.settings()).skip_layers:
        warn_of_unused(given, model, (name for name, _ in inner.named_modules()))
        if path:  # a pattern may start at the wrapper too
            backend = backend.skipping(given.skip_layers + given.skipped_within(path))
    share_input_scales(inner)  # a move to another device has given each linear its own
    originals = [_unwrapped(getattr(inner, name)) for name in _NAMES]
    vars(inner).update(_Installation(inner, backend, fp8_cache, *originals).methods)
    return model


def compiled_layers(model: Any) -> list[torch.nn.Module]:
    """The layers that `compile_generation` runs compiled for ``model``, as it now is."""
    decoder = model.forward._installation.decoder
    try:
        with torch.no_grad():
            decoder.check_model()
    except UnsupportedError:
        return []
    return list(decoder_layers(model).values())


def _unwrapped(method: Any) -> Any:
    """So that a second call replaces the first one's work, or that of ``torch.compile``."""
    return method.__wrapped__ if isinstance(method, _Method) else torch_private.uncompiled(method)


class _Installation:
    def __init__(
        self, model: Any, backend: Any, fp8_cache: bool, forward: Any, generate: Any
    ) -> None:
        self.model, self._arguments = model, (backend, fp8_cache, forward, generate)
        self.decoder = Decoder(model, forward, backend, fp8_cache)
        ours = Forward(self.decoder)
        self._generate = Generate(self.decoder, ours, generate)
        parts = zip(_NAMES, (ours, self._generate), (forward, generate), strict=True)
        self.methods = {name: _Method(self, name, *functions) for name, *functions in parts}

    def report(self, others: list[GraphRecord]) -> Report:
        return Report.of(
            [*others, *self.decoder.compiler.records()], generation=self._generate.last
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> _Installation:
        """The copy of a model is compiled too, and shares nothing with this one."""
        backend, fp8_cache, *originals = self._arguments
        model, *originals = copy.deepcopy([self.model, *originals], memo)
        return memo.get(id(self)) or _Installation(model, backend, fp8_cache, *originals)


class _Method:
    __wrapped__: Callable[..., Any]

    def __init__(self, installation: _Installation, name: str, run: Any, original: Any) -> None:
        functools.update_wrapper(self, original, updated=())  # transformers reads the signature
        self._installation, self._name, self.run = installation, name, run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the user compiles the whole model
            return self.__wrapped__(*args, **kwargs)
        return self.run(*args, **kwargs)

    @property
    def __code__(self) -> Any:
        """torch.export reads it."""
        return self.__wrapped__.__code__

    def fa_fused_report(self, others: list[GraphRecord]) -> Report:
        """``others`` are the records of the parts that are compiled on their own."""
        return self._installation.report(others)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Method:
        return copy.deepcopy(self._installation, memo).methods[self._name]

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved model is a plain one, which loads without this package."""
        if getattr(self.__wrapped__, "__self__", None) is self._installation.model:
            return getattr, (self._installation.model, self._name)
        return functools.partial, (self.__wrapped__,)
