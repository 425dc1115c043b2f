"""Launches Triton kernels. This is the only module that knows Triton's private launcher.

``kernel[grid](...)`` takes the host several times as long as a decode kernel runs. So under the
Triton versions whose launcher we know, a step calls that directly.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from fa_kernels.runtime import builds
from fa_kernels.runtime.buffer import Buffer, with_tensors
from fa_kernels.runtime.plan import Plan, Run

KNOWS_LAUNCHER = triton.__version__.startswith(("3.6.", "3.7.", "3.8."))


class TritonLaunch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]  # and options, such as num_warps

    def compile(self) -> Any:
        """None under Triton's interpreter."""
        return self.kernel.warmup(*self.arguments, grid=self.grid, **self.constants)

    def build(self) -> Run:
        if (compiled := self.compile()) is None:
            return self._run_publicly
        compiled[self.grid]  # loads the kernel, and raises if it does not fit the GPU
        builds.note(self.kernel.__name__, compiled)
        return self._direct(compiled) if KNOWS_LAUNCHER else self._run_publicly

    def _run_publicly(self, slots: list[Any], stream: int) -> None:
        arguments = [
            dataclasses.replace(x, base=with_tensors(x.base, slots))
            if isinstance(x, TensorDescriptor)
            else with_tensors(x, slots)
            for x in self.arguments
        ]
        self.kernel[self.grid](*arguments, **self.constants)

    def _direct(self, compiled: Any) -> Run:
        # The three Nones are Triton's profiling hooks, which cost as much as the launch.
        head = *self.grid, 0, compiled.function, compiled.packed_metadata, None, None, None
        named = [self.constants[name] for name in self.kernel.arg_names[len(self.arguments) :]]
        template: list[Any] = [*head, *self.arguments, *named]
        launcher = compiled.run
        pointers = [(i, x.slot) for i, x in enumerate(template) if type(x) is Buffer]
        descriptors = [(i, x) for i, x in enumerate(template) if type(x) is TensorDescriptor]

        def run(slots: list[Any], stream: int) -> None:
            arguments = template.copy()
            arguments[3] = stream
            for index, slot in pointers:
                arguments[index] = slots[slot].data_ptr()
            for index, descriptor in descriptors:  # skips the checks that it has already passed
                arguments[index] = twin = object.__new__(TensorDescriptor)
                twin.__dict__.update(descriptor.__dict__, base=slots[descriptor.base.slot])
            launcher(*arguments)

        return run


def launch(
    plan: Plan, kernel: Any, grid: tuple[int, ...], *args: Any, pdl: bool = True, **constants: Any
) -> None:
    """A kernel that has a constant named PDL is launched with PDL where the GPU can do that."""
    if "PDL" in kernel.arg_names:
        has_pdl = pdl and plan.target is not None and plan.target.has_pdl
        constants |= {"PDL": True, "launch_pdl": True} if has_pdl else {"PDL": False}
    plan.add(TritonLaunch(kernel, (*grid, 1, 1)[:3], args, constants))
