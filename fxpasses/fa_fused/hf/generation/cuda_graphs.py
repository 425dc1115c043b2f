"""Captures a step in a CUDA graph, and finds the graph again for a later call."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from fa_fused.common.report import first_line

State = dict[str, Tensor]
Step = Callable[[State], tuple[Tensor, ...]]

_MOST_GRAPHS = 16
_MOST_TRIALS = 3  # the first steps may wait for the GPU only because they build kernels


class StepGraph:
    """A step that reads and writes ``state``. It runs directly until it is known to be safe."""

    def __init__(self, state: State, trials: int | None = 0, problem: str | None = None) -> None:
        self.state, self.problem = state, problem
        self.trials = trials  # None once a step has run without waiting for the GPU
        self.graph: torch.cuda.CUDAGraph | None = None
        self._failures = 0
        self._outputs: tuple[Tensor, ...] = ()

    def run(self, step: Step, find_pool: Callable[[], Any]) -> tuple[Tensor, ...]:
        """The next step of any graph overwrites the results."""
        if self.problem is None and self.trials is None and self.graph is None:
            self._capture(step, find_pool())
        if self.graph is not None:
            self.graph.replay()
            return self._outputs
        if self.problem or self.trials is None:
            return step(self.state)
        with _noting_waits() as waits:
            outputs = step(self.state)
        self.trials = self.trials + 1 if waits else None
        if self.trials == _MOST_TRIALS:
            self.problem = f"the model waits for the GPU at {waits[0]}"
        return outputs

    def _capture(self, step: Step, pool: Any) -> None:
        """Not through ``torch.cuda.graph``, which waits for the GPU and empties torch's cache."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        side = _capture_stream(torch.cuda.current_device())
        side.wait_stream(current)
        with (
            torch.cuda.stream(side),
            _uncollected(),
            torch.compiler.set_stance("fail_on_recompile"),
        ):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self._outputs, self.graph = step(self.state), graph
            except Exception as error:  # a direct step compiles what is missing, or raises
                self._failures += 1
                self.trials = 0
                if self._failures == _MOST_TRIALS:
                    self.problem = f"a capture failed with {first_line(error)}"
            finally:
                graph.capture_end()
        current.wait_stream(side)


class StepGraphs:
    """The graphs of one model. Those of one stream share their memory, as they run in turn."""

    def __init__(self) -> None:
        self._graphs: dict[tuple[Any, Hashable, Hashable], StepGraph] = collections.OrderedDict()

    def find(self, kind: Hashable, addresses: Hashable, state: State) -> StepGraph:
        """The graph holds no cache. It serves whichever cache lies at these ``addresses``."""
        stream = torch.cuda.current_stream()
        graph = self._graphs.pop((stream, kind, addresses), None)
        if graph is None:
            twins = [each for key, each in self._graphs.items() if key[:2] == (stream, kind)]
            known = (twins[-1].trials, twins[-1].problem) if twins else ()
            graph = StepGraph({name: _own(x) for name, x in state.items()}, *known)
        for name, x in state.items():
            if x.is_cuda:
                graph.state[name].copy_(x)
        self._graphs[stream, kind, addresses] = graph
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        return graph

    def pool(self) -> Any:
        stream = torch.cuda.current_stream()
        graphs = (each.graph for key, each in self._graphs.items() if key[0] == stream)
        return next((graph.pool() for graph in graphs if graph is not None), None)


def _own(x: Tensor) -> Tensor:
    """What a graph writes on the host has to be pinned."""
    return torch.empty(x.shape, dtype=x.dtype, device=x.device, pin_memory=not x.is_cuda)


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One for all graphs, as cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Python's collector might destroy a dead model's graphs, which would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _noting_waits() -> Iterator[list[str]]:
    """Lists where this thread waits for the GPU, which it must not do in a capture."""
    waits: list[str] = []
    thread, mode = threading.get_ident(), torch.cuda.get_sync_debug_mode()

    def show(message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
        if "synchroniz" not in str(message).lower():
            usual(message, category, filename, lineno, *rest)
        elif "called a" in str(message) and threading.get_ident() == thread:
            waits.append(f"{filename.rpartition('/')[2]}:{lineno}")

    with warnings.catch_warnings():
        warnings.filterwarnings("always", "called a synchronizing")
        usual, warnings.showwarning = warnings.showwarning, show  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
