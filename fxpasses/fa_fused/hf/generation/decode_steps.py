"""The decode steps of one ``generate()``, each of which is one replay of a CUDA graph."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Protocol

import torch
from torch import Tensor

from fa_fused.hf.generation.buffers import rounded_up
from fa_fused.hf.generation.cuda_graphs import State, StepGraph, StepGraphs
from fa_fused.hf.generation.decoder import STEP_LOCK, Decoder
from fa_fused.hf.generation.masks import Padding
from fa_fused.hf.generation.working_cache import Clock, WorkingCache

NO_GPU = "the model is not on a CUDA GPU"


class Tail(Protocol):
    """What a step does with the logits."""

    key: Hashable  # all that a graph would freeze of it

    def __call__(self, logits: Tensor, state: State) -> tuple[Tensor, ...]: ...


class DecodeSteps:
    """``state`` holds the next step's ``tokens`` and ``positions``, and what the tail needs.

    ``frozen`` is the model's fingerprint. ``padding`` covers at least the tokens in the cache.
    Without a ``tail``, a step gives its logits.
    """

    def __init__(
        self,
        decoder: Decoder,
        graphs: StepGraphs,
        frozen: Hashable,
        cache: WorkingCache,
        padding: Padding,
        has_mask: bool,
        state: State,
        tail: Tail | None = None,
    ) -> None:
        self._decoder, self._graphs, self._cache, self._tail = decoder, graphs, cache, tail
        self._device, self._frozen = decoder.model.device, frozen
        self._padding, self._has_mask = padding, has_mask
        self._graph = StepGraph(state, problem=NO_GPU)
        self.room = 0  # steps until the buffers move, and with them the graph

    @property
    def state(self) -> State:
        """Call `make_room` first: it may move to another graph."""
        return self._graph.state

    @property
    def problem(self) -> str | None:
        """Why the steps run without a CUDA graph."""
        return self._graph.problem

    def make_room(self) -> None:
        if self.room:
            return
        cache = self._cache
        cache.make_room(1)
        self.room, clock = cache.room, cache.clock()
        state = self.state | {"position": clock.position} | self._padding_state()
        state |= {f"offset {window}": offset for window, offset in clock.offsets.items()}
        if self._device.type != "cuda":
            self._graph.state = state
            return
        held = [
            x for layer in cache.layers for x in (*layer.tensors, layer.centre) if x is not None
        ]
        layouts = [(x.shape, x.stride(), x.dtype) for x in held]
        layouts += [(name, x.shape, x.dtype) for name, x in state.items()]  # type: ignore[misc]
        mode = torch.is_inference_mode_enabled(), self._tail and self._tail.key
        kind: Any = self._frozen, *mode, *layouts
        with STEP_LOCK:
            self._graph = self._graphs.find(kind, tuple([x.data_ptr() for x in held]), state)

    def _padding_state(self) -> State:
        """The model gets a 2-D mask of a fixed width, as it would with a static cache."""
        starts, flags = self._padding
        capacity = max(layer.capacity for layer in self._cache.layers)
        if starts is not None and not self._has_mask:
            return {"starts": starts}
        if starts is not None:
            mask = torch.arange(capacity, device=self._device) >= starts[:, None]
            return {"starts": starts, "mask": mask}
        assert flags is not None
        more = max(capacity, rounded_up(flags.shape[1])) - flags.shape[1]
        return {"mask": torch.nn.functional.pad(flags, (0, more), value=True)}

    def run(self) -> tuple[Tensor, ...]:
        """Hold `STEP_LOCK` until the results are copied, as the next step overwrites them."""
        self.make_room()
        results = self._graph.run(self._step, self._graphs.pool)
        self._cache.advance(1)
        self.room -= 1
        return results

    def _step(self, state: State) -> tuple[Tensor, ...]:
        windows = {layer.layout.window for layer in self._cache.layers} - {None}
        clock = Clock(state["position"], {w: state[f"offset {w}"] for w in sorted(windows)})
        mask, starts = state.get("mask"), state.get("starts")
        padding = Padding(starts, mask if starts is None else None)
        inputs = self._decoder.step_inputs(
            state["tokens"], state.get("positions"), mask, self._cache
        )
        output: Any = self._decoder.step(inputs, clock, padding)
        clock.position.add_(1)
        return self._tail(output.logits, state) if self._tail else (output.logits,)
