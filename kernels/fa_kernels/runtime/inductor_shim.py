"""The private shortcuts by which Inductor's own code allocates and launches.

They save the host time on every call. Where a torch lacks one, the public route takes its place.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch


def allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], torch.Tensor]:
    """Takes a shape, strides and a dtype. A GPU has to be the current one."""
    with contextlib.suppress(AttributeError):
        if device.type == "cuda":
            return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


def stream_getter(device: torch.device) -> Callable[[], int]:
    if device.type != "cuda":
        return lambda: 0
    with contextlib.suppress(AttributeError):
        return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
    return lambda: torch.cuda.current_stream(device).cuda_stream


def direct_call(op: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    """Skips torch's dispatcher, which takes longer than a launch, unless a profiler is on."""
    profiler = torch.autograd.profiler
    if not hasattr(profiler, "_is_profiler_enabled"):
        return op
    return lambda *args, **kwargs: (op if profiler._is_profiler_enabled else run)(*args, **kwargs)


@functools.cache
def generate_direct_calls(op: Any) -> None:
    """Has the code that Inductor generates from now on call ``op.direct`` in place of ``op``."""

    def write_call(node: Any, _: Any) -> None:
        node.python_kernel_name += ".direct"
        generate(V.graph.wrapper_code, node)

    with contextlib.suppress(ImportError, AttributeError):
        from torch._inductor.codegen import custom_extern_kernel_codegen as registry
        from torch._inductor.codegen.wrapper import PythonWrapperCodegen
        from torch._inductor.virtualized import V

        generate = PythonWrapperCodegen.generate_fallback_kernel
        registry.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = registry.CustomCodegen(
            write_call
        )
