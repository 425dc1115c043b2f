"""Compiles each distinct decoder layer once, with the batch and all lengths dynamic."""

from __future__ import annotations

import dataclasses
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from fa_fused.common import torch_private
from fa_fused.common.report import GraphRecord, first_line
from fa_fused.compile.backend import Backend
from fa_fused.hf.generation.masks import MaskRecipe, Padding, RangeRecipe, recipe_in
from fa_fused.hf.generation.probe import replaced
from fa_fused.hf.generation.views import BufferView, Place, View
from fa_kernels.runtime.log import warn_once

_serial = itertools.count()


class _CompiledError(Exception):
    """Stops a dry run when its graph is ready, ahead of the first launch."""


@dataclasses.dataclass
class _Graph:
    run: Callable[..., Any]  # CUDA graphs launch its kernels, even after torch.compiler.reset()
    records: list[GraphRecord]
    layers: dict[str, None] = dataclasses.field(default_factory=dict)  # that have used it


def run_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], view: Any) -> Any:
    def real(argument: Any) -> Any:
        if not isinstance(argument, (MaskRecipe, RangeRecipe)):
            return argument
        batch, tokens = args[0].shape[:2]
        return argument.build(batch, tokens, view.key_count(tokens), view.place)

    real_args, real_kwargs = replaced(args, kwargs, real)
    return type(layer).forward(layer, *real_args, **real_kwargs)


class LayerCompiler:
    """``backend`` is ours, or any other function that ``torch.compile`` takes."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.graphs: list[_Graph] = []
        self._functions: dict[Any, Callable[..., Any]] = {}
        self._failures: dict[Any, str] = {}
        self.problem: str | None = None  # the last of them that a step met
        self._skipped: dict[str, tuple[str, ...]] = {}
        self._layer, self._is_dry = "", False

    def call(
        self, name: str, layer: nn.Module, args: Any, kwargs: Any, view: View, is_dry: bool = False
    ) -> Any:
        """``args`` and ``kwargs`` are from `Arguments`. A dry run only compiles."""
        is_fp8 = isinstance(view, BufferView) and view.centre is not None
        key = type(view), type(layer), is_fp8, args[0].shape[1] == 1, self._skipped_in(name)
        if key not in self._functions:
            self._functions[key] = self._new_function(key[-1])
        self._layer, self._is_dry = name, is_dry
        if key not in self._failures:
            try:
                return self._functions[key](layer, args, kwargs, view)
            except _CompiledError:
                return None
            except Exception as error:
                is_strict = isinstance(self.backend, Backend) and self.backend.settings().strict
                if is_strict or not torch_private.is_compile_failure(error):
                    raise
                problem = f"{name} failed to compile: {first_line(error)}"
        else:
            problem = self._failures[key]
        result = None if is_dry else run_layer(layer, args, kwargs, view)  # bad input raises here
        self._failures[key] = self.problem = problem
        warn_once(f"layers run uncompiled, as {problem}")
        return result

    def skips_any(self, name: str, layer: nn.Module) -> bool:
        """Whether ``skip_layers`` names the layer, or a part of it."""
        paths = (path for path, _ in layer.named_modules(prefix=name))
        return bool(self._skipped_in(name)) and any(map(self.backend.settings().skips, paths))

    def _skipped_in(self, name: str) -> tuple[str, ...]:
        if name not in self._skipped and isinstance(self.backend, Backend):
            self._skipped[name] = self.backend.settings().skipped_within(name)
        return self._skipped.get(name, ())

    def _new_function(self, skipped: tuple[str, ...]) -> Callable[..., Any]:
        def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            if isinstance(self.backend, Backend):
                options = {"fa_fused.skip_layers": skipped}
                graph = _Graph(*self.backend.compile(module, inputs, None, options))
            else:
                graph = _Graph(self.backend(module, inputs), [])
            self.graphs.append(graph)

            def run(*args: Any) -> Any:
                graph.layers[self._layer] = None
                if self._is_dry:
                    raise _CompiledError
                return graph.run(*args)

            return run

        # Dynamo keeps its graphs, their limit and what it saw of sizes for each piece of code.
        code = run_layer.__code__.replace(co_name=f"run_layer_{next(_serial)}")
        return torch.compile(types.FunctionType(code, globals()), backend=backend)

    def records(self) -> list[GraphRecord]:
        """One for each graph, with a row for each layer that has used it."""
        return [
            record.within(list(graph.layers)) for graph in self.graphs for record in graph.records
        ]


class Arguments:
    """Gives the layers' arguments one form, whatever the sizes. It serves one step."""

    def __init__(self, batch: int, tokens: int) -> None:
        self._sizes = batch, tokens
        self._shared: dict[tuple[int, int], tuple[Any, Any]] = {}

    def of_layer(self, args: Any, kwargs: Any, cache: Any, view: View) -> tuple[Any, Any]:
        if isinstance(view, BufferView):
            view.buffers = [_with_dynamic(x, 0, 2) for x in view.buffers]
            view.centre = None if view.centre is None else _with_dynamic(view.centre, 0)
        rest, kwargs = replaced(
            args[1:], kwargs, lambda x: view if x is cache else self._once(x, view.place)
        )
        return (self._prepared(args[0], view.place), *rest), kwargs

    def _once(self, argument: Any, place: Place) -> Any:
        if not isinstance(argument, Tensor | tuple):
            return argument
        key = id(argument), id(place.slot) if recipe_in(argument) else 0
        if key not in self._shared:
            self._shared[key] = argument, self._prepared(argument, place)
        return self._shared[key][1]

    def _prepared(self, argument: Any, place: Place) -> Any:
        if recipe := recipe_in(argument):
            if self._sizes[1] == 1 and (ranges := recipe.ranges(place)) is not None:
                return RangeRecipe(_with_dynamic(ranges, 0))
            padding = [
                x if x is None else _with_dynamic(x, *range(x.dim())) for x in recipe.padding
            ]
            return MaskRecipe(recipe.make, recipe.rule, Padding(*padding), recipe.options)
        if type(argument) is tuple:
            return tuple([self._prepared(x, place) for x in argument])
        if isinstance(argument, torch_private.DeferredTensor):
            return argument.value
        if not isinstance(argument, Tensor):
            return argument
        batch, tokens = self._sizes
        if argument.shape[:2] not in ((batch, tokens), (1, tokens)):
            return argument
        # Dynamo would tell apart the strides of dimensions of size 1.
        return _with_dynamic(argument.reshape(-1).view(argument.shape), 0, 1)


def _with_dynamic(tensor: Tensor, *dims: int) -> Tensor:
    """An alias, so that the mark stays off the user's own tensor."""
    alias = tensor.detach()
    torch_private.mark_dynamic(alias, dims)
    return alias
