"""A plan: the allocations and the launches of one call, worked out from layouts alone.

An operator's planner gets a `Buffer` for each tensor, and adds steps. It touches no GPU, so a
plan can also be made just to size its scratch memory. A plan holds no tensor.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fa_kernels.runtime import builds, inductor_shim
from fa_kernels.runtime.buffer import Buffer, dense_strides, with_tensors
from fa_kernels.runtime.target import Target

# Takes the slots, which hold the call's arguments and then its allocations, and the raw stream.
Run = Callable[[list[Any], int], None]


class Step(Protocol):
    def build(self) -> Run:
        """Compiles and loads the step's kernel on the current GPU."""


class Call(NamedTuple):
    """A step that calls a Python function, such as a torch op or a vendor's kernel."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    result: Buffer | None

    def build(self) -> Run:
        return self._run

    def _run(self, slots: list[Any], stream: int) -> None:
        value = self.function(*[with_tensors(argument, slots) for argument in self.arguments])
        if (result := self.result) is None:
            return
        if slots[result.slot] is not None:  # the caller's own output
            slots[result.slot].copy_(value)
        elif value.dtype == result.dtype and result.has_strides(value.stride()):
            slots[result.slot] = value
        else:  # later kernels were built for the planned layout, which autocast may not give
            copy = value.new_empty_strided(result.shape, result.strides, dtype=result.dtype)
            slots[result.slot] = copy.copy_(value)


class Plan:
    """``planner(plan, *buffers, **options)`` returns a buffer, a sequence of them, or None."""

    def __init__(
        self,
        planner: Callable[..., Any],
        arguments: Sequence[Any],
        options: dict[str, Any],
        target: Target | None,
        strict: bool = False,
    ) -> None:
        self.target, self.strict = target, strict
        self.steps: list[tuple[Step, builds.Choice | None]] = []
        # The backend that is blamed if the step now being added, built or run fails.
        self.choice: builds.Choice | None = None
        self._first_slot = len(arguments)
        self._buffers: list[Buffer] = []
        self._made_by_steps: set[int] = set()
        self._reserved_bytes = 0
        buffers = [
            Buffer(slot, tuple(x.shape), x.stride(), x.dtype, x.data_ptr() % 16)
            if isinstance(x, Tensor)
            else x
            for slot, x in enumerate(arguments)
        ]
        results = planner(self, *buffers, **options)
        self._returns_list = isinstance(results, list)
        self._results = [results] if isinstance(results, Buffer) else list(results or ())
        for result in self._results:
            if result.slot >= self._first_slot:  # if it is a view, it is allocated as that view
                self._buffers[result.slot - self._first_slot] = result

    def choose(self, what: str, kind: Hashable, backends: Sequence[str]) -> str:
        """The backend for the steps that follow: the first not known to fail on this ``kind``."""
        self.choice = builds.choose(what, kind, backends, self.strict)
        return self.choice.backend

    def empty(self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] = ()) -> Buffer:
        slot = self._first_slot + len(self._buffers)
        self._buffers.append(Buffer(slot, tuple(shape), dense_strides(shape, order), dtype))
        return self._buffers[-1]

    def use(self, out: Buffer, instead_of: Buffer) -> Buffer:
        """Takes the caller's own output in place of one from `empty`."""
        is_alike = (out.shape, out.dtype) == (instead_of.shape, instead_of.dtype)
        if not is_alike or out.misalignment or not out.has_strides(instead_of.strides):
            raise ValueError(
                f"out must be {instead_of.dtype}, of shape {instead_of.shape} with strides"
                f" {instead_of.strides}, and aligned to 16 bytes"
            )
        self._buffers[instead_of.slot - self._first_slot] = instead_of.view(0)
        return out

    def add(self, step: Step) -> None:
        self.steps.append((step, self.choice))

    def call(
        self, function: Callable[..., Any], *args: Any, result: Any = None, scratch: int = 0
    ) -> None:
        """The tensor that ``function`` returns becomes the buffer ``result``.

        ``scratch`` is the most that it allocates besides, in bytes.
        """
        self.add(Call(function, args, result))
        self._reserved_bytes += scratch
        if result is not None:
            self._made_by_steps.add(result.slot)

    def copy(self, x: Buffer, dtype: torch.dtype | None = None) -> Buffer:
        """A contiguous and aligned copy."""
        copy = self.empty(x.shape, dtype or x.dtype)
        self.call(Tensor.copy_, copy, x)
        return copy

    @property
    def scratch_bytes(self) -> int:
        """What a run allocates beyond its results."""
        scratch = [buffer for buffer in self._buffers if buffer not in self._results]
        return self._reserved_bytes + sum(math.prod(x.shape) * x.dtype.itemsize for x in scratch)

    def build(self, device: torch.device) -> Callable[[Sequence[Any]], Any]:
        """Builds every kernel, and returns a function that runs the plan on a call's arguments."""
        runs = []
        with builds.strictly(self.strict):
            for step, choice in self.steps:
                self.choice = choice
                runs.append(step.build())
        self.choice = self.steps[0][1] if self.steps else None
        allocations = [
            (x.slot, x.shape, x.strides, x.dtype)
            for x in self._buffers
            if x.slot not in self._made_by_steps
        ]
        unfilled, result_slots = [None] * len(self._buffers), [x.slot for x in self._results]
        pick_results = operator.itemgetter(*result_slots) if result_slots else lambda _: None
        returns_list = self._returns_list
        empty, current_stream = inductor_shim.allocator(device), inductor_shim.stream_getter(device)

        def run(arguments: Sequence[Any]) -> Any:
            slots, stream = [*arguments, *unfilled], current_stream()
            for slot, shape, strides, dtype in allocations:
                slots[slot] = empty(shape, strides, dtype)
            for step in runs:
                step(slots, stream)
            return [slots[i] for i in result_slots] if returns_list else pick_results(slots)

        return run
