"""Traces a model once, and then runs it with other layers rewritten each time."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from fa_fused.common import torch_private
from fa_fused.common.config import Settings
from fa_fused.common.report import GraphRecord
from fa_fused.comparison.calls import Call
from fa_fused.comparison.graphs import Start, TracedGraph
from fa_fused.compile import marking, regions
from fa_fused.compile.recording import MARKING_SLOT, MarkingPass

# Runs one call of a graph: given the graph, its inputs, and the name of the module that calls it.
_Step = Callable[[TracedGraph, list[Any], str], Any]


class Runs:
    """Its methods are for use inside `session`."""

    def __init__(self, call: Call, settings: Settings) -> None:
        self._call, self.settings = call, settings
        self._entry = _with_own_code(call.model)
        # One object, as Dynamo compiles again for another backend.
        self._compiled = torch.compile(self._entry, backend=self._backend(), dynamic=False)
        self._step: _Step
        self._note_code: Callable[[], None]
        self._start = Start()
        self.names: set[str] = set()  # all that a pattern in skip_layers could match

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """The graph of a model without breaks lasts from one session to the next."""
        with torch_private.throwaway_compile(keeping=self._entry.__code__) as self._note_code:
            try:
                yield
            finally:
                self._start = Start()

    def rewritten(self, skipped: tuple[str, ...] = ()) -> tuple[Any, list[GraphRecord]]:
        """The output with these patterns skipped too, and what became of each layer."""
        whole = dataclasses.replace(self.settings, skip_layers=self.settings.skip_layers + skipped)
        records: dict[tuple[TracedGraph, str], list[GraphRecord]] = {}

        def step(graph: TracedGraph, inputs: list[Any], caller: str) -> Any:
            settings = _within(whole, caller)
            self.names |= graph.names(settings, caller)
            records[graph, caller] = [x.within([caller]) for x in graph.records(settings)]
            return graph.run(inputs, settings)

        return self._run(step), [record for each in records.values() for record in each]

    def with_only(self, layer: str | None) -> Any:
        """The output if no other layer's attention is rewritten. It is quickest in their order."""
        calls, is_changed = 0, False

        def step(graph: TracedGraph, inputs: list[Any], caller: str) -> Any:
            nonlocal calls, is_changed
            calls, settings = calls + 1, _within(self.settings, caller)
            names = {site.layer for x in graph.records(settings) for site in x.sites}
            chosen = {name for name in names if f"{caller}.{name}".lstrip(".") == layer}
            start = None
            if chosen and not is_changed:  # so the inputs are those of the last run
                call = calls, graph, settings
                start = self._start = self._start if self._start.call == call else Start(call)
                is_changed = True
            return graph.run_with(inputs, settings, chosen, start)

        return self._run(step)

    def _run(self, step: _Step) -> Any:
        self._step = step
        return self._call.run(self._compiled)

    def _backend(self) -> Callable[..., Any]:
        def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            self._note_code()
            if marking.needs_gradients(module.graph):  # the real backend leaves it alone too
                return module.forward
            marker = MarkingPass(self.settings, module.graph)
            patches: dict[str, Any] = {"fallback_random": True}  # to draw what eager draws
            if not torch_private.has_early_user_pass({}):
                marking.mark_attention(module)
                patches[MARKING_SLOT] = marker

            def take(traced: fx.GraphModule) -> Callable[[list[Any]], Any]:
                traced.graph.eliminate_dead_code()
                graph = TracedGraph(traced, marker.unmatched)
                return lambda args: self._step(graph, args, regions.running_name())

            return torch_private.compile_up_to_our_pass(module, inputs, patches, take)

        return backend


@functools.lru_cache(1024)
def _within(settings: Settings, caller: str) -> Settings:
    """As the backend reads ``skip_layers`` for a graph that ``caller`` runs."""
    patterns = settings.skip_layers + settings.skipped_within(caller)
    return dataclasses.replace(settings, skip_layers=patterns)


def _with_own_code(model: Callable[..., Any]) -> types.FunctionType:
    """Dynamo keeps graphs with the code that it starts from, so that must not be the model's."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    # A function is copied and not wrapped, as layers are named from its own variables.
    source: Any = model if isinstance(model, types.FunctionType) else call
    parts = source.__globals__, source.__name__, source.__defaults__, source.__closure__
    copied = types.FunctionType(source.__code__.replace(), *parts)
    copied.__kwdefaults__ = source.__kwdefaults__
    return copied
