"""Repeats a sequence of kernel launches without planning it again.

Planning a call and passing it through Triton's dispatcher takes the host several times as long
as a decode kernel runs. The layers of a model make the same call, so the first one is recorded:
its allocations, its compiled kernels and their arguments. The others only allocate and launch.

A recording holds no tensor. It is dropped if the call does anything but allocate, take views
and `launch`, and such a call runs in full each time.
"""

from __future__ import annotations

import contextvars
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fa_kernels.runtime import builds as compiles
from fa_kernels.runtime.context import enter_context, this_thread

_MOST_RECORDINGS = 512  # a cache that grows by a token a step makes a new shape each step
_VIEWS = (Tensor.transpose, Tensor.flatten, Tensor.unflatten, Tensor.unsqueeze, Tensor.view)


def empty_on_current_gpu(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    """`fa_fused.compile.launching` puts a faster one in its place."""
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


class _Launch(NamedTuple):
    run: Callable[..., Any]
    arguments: list[Any]
    pointers: list[tuple[int, int]]  # (argument, slot)
    descriptors: list[tuple[int, int]]


class _Recording(NamedTuple):
    """Slots number the call's inputs, then its allocations."""

    allocations: list[tuple[Any, Any, torch.dtype]]
    launches: list[_Launch]
    results: list[int]

    def replay(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        slots = [*inputs, *itertools.starmap(empty_on_current_gpu, self.allocations)]
        for run, template, pointers, descriptors in self.launches:
            arguments = template.copy()
            for argument, slot in pointers:
                arguments[argument] = slots[slot].data_ptr()
            for argument, slot in descriptors:
                arguments[argument] = _with_base(template[argument], slots[slot])
            run(*arguments)
        return tuple([slots[slot] for slot in self.results])


def _with_base(descriptor: Any, base: Tensor | None) -> Any:
    twin = object.__new__(type(descriptor))
    twin.__dict__.update(descriptor.__dict__, base=base)
    return twin


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor | None]) -> None:
        super().__init__()
        self._slots = list(inputs)
        self._input_count = len(inputs)
        self._slot_by_id = {id(tensor): slot for slot, tensor in enumerate(inputs)}
        self._views: list[Tensor] = []  # kept alive, so that no id is used twice
        self._launches: list[_Launch] = []
        self.is_faithful = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.new_empty:
            self._slot_by_id[id(result)] = len(self._slots)
            self._slots.append(result)
        elif func in _VIEWS and result.data_ptr() == args[0].data_ptr():
            self._slot_by_id[id(result)] = self._slot(args[0])
            self._views.append(result)
        elif isinstance(result, Tensor) or result is None:
            self.is_faithful = False
        return result

    def _slot(self, tensor: Tensor) -> int:
        self.is_faithful &= id(tensor) in self._slot_by_id
        return self._slot_by_id.get(id(tensor), 0)

    def note(self, run: Callable[..., Any], arguments: list[Any]) -> None:
        launch = _Launch(run, arguments, [], [])
        for index, argument in enumerate(arguments):
            if isinstance(argument, Tensor):
                launch.pointers.append((index, self._slot(argument)))
                arguments[index] = None
            elif hasattr(argument, "block_shape"):
                launch.descriptors.append((index, self._slot(argument.base)))
                arguments[index] = _with_base(argument, None)
        self._launches.append(launch)

    def finish(self, results: Sequence[Tensor]) -> _Recording | None:
        slots = [self._slot(result) for result in results]
        # Under `DisableTorchFunction`, a call that only computes with torch seems to do nothing.
        if not self.is_faithful or not self._launches:
            return None
        if any(slot < self._input_count for slot in slots):
            return None
        # A result may be a view of its allocation, which then takes the view's shape.
        made: list[Any] = self._slots
        for slot, result in zip(slots, results, strict=True):
            made[slot] = result
        allocations = [(tuple(t.shape), t.stride(), t.dtype) for t in made[self._input_count :]]
        return _Recording(allocations, self._launches, slots)


_recorder: contextvars.ContextVar[_Recorder | None] = contextvars.ContextVar(
    "recorder", default=None
)
_recordings: dict[Hashable, _Recording | None] = {}


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    """``kernel[grid](*args, **kwargs)``."""
    compiled = kernel[grid](*args, **kwargs)
    compiles.note(kernel.__name__, getattr(compiled, "hash", None))
    if _recorder.get() is not None:
        named = [kwargs[name] for name in kernel.arg_names[len(args) :]]
        note_launch(_launcher(compiled, (*grid, 1, 1)[:3]), [*args, *named])


def _launcher(compiled: Any, grid: tuple[int, ...]) -> Callable[..., None]:
    """``compiled[grid]`` without Triton's profiling hooks, which cost as much as the launch."""
    import triton

    run, fixed = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    current_stream = triton.runtime.driver.active.get_current_stream
    device = torch.cuda.current_device()
    return lambda *arguments: run(*grid, current_stream(device), *fixed, *arguments)


def note_launch(run: Callable[..., Any], arguments: list[Any]) -> None:
    """Says that ``run(*arguments)``, with addresses in place of tensors, repeats a launch."""
    if (recorder := _recorder.get()) is not None:
        recorder.note(run, arguments)


def note_unrepeatable() -> None:
    """Says that something was launched which `note_launch` was not told of."""
    if (recorder := _recorder.get()) is not None:
        recorder.is_faithful = False


def replayed(
    run: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor | None], *options: Hashable
) -> Sequence[Tensor]:
    """``run(tensors, *options)``, which may depend on the tensors' layouts but not their values.

    One of the first two tensors is given.
    """
    first: Any = tensors[1 if tensors[0] is None else 0]
    if not _can_record(first) or _recorder.get() is not None:
        return run(tensors, *options)
    device = first.get_device()
    if device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton launches on the current one
            return replayed(run, tensors, *options)
    if not this_thread.has_context and device >= 0:
        enter_context()
    layouts = [
        None if t is None else (t.shape, t.stride(), t.dtype, t.data_ptr() % 16) for t in tensors
    ]
    key = (run, device, *layouts, *options)
    if (recording := _recordings.get(key)) is not None:
        return recording.replay(tensors)
    if key in _recordings:
        return run(tensors, *options)

    # One tensor may be passed twice now, and two next time: give each slot its own object.
    inputs = [None if tensor is None else tensor.detach() for tensor in tensors]
    recorder = _Recorder(inputs)
    token = _recorder.set(recorder)
    try:
        with recorder:
            results = run(inputs, *options)
    finally:
        _recorder.reset(token)
    if len(_recordings) >= _MOST_RECORDINGS:
        _recordings.clear()
    _recordings[key] = recorder.finish(results)
    return results


def _can_record(tensor: Tensor) -> bool:
    """Triton's interpreter, which takes CPU tensors, has no compiled kernel to keep."""
    return tensor.is_cuda
