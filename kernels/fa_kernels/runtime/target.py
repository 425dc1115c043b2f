"""The GPU that a graph is planned for."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Target:
    capability: int  # 90 for sm90
    multiprocessors: int
    shared_memory: int  # bytes that one block may use

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_pdl(self) -> bool:
        """Programmatic dependent launch: a kernel may start while the one before it ends."""
        return self.capability >= 90

    def __str__(self) -> str:
        return f"sm{self.capability}"


# A100, L40S, H100, B200 and RTX 5090 stand for their generations.
NAMED_TARGETS = {
    str(target): target
    for target in (
        Target(80, 108, 163 * 1024),
        Target(89, 142, 99 * 1024),
        Target(90, 132, 227 * 1024),
        Target(100, 148, 227 * 1024),
        Target(120, 170, 99 * 1024),
    )
}


def current_target() -> Target | None:
    """Names the device's index, as `target_of` would cache its answer for a plain "cuda"."""
    is_there = torch.cuda.is_available()
    return target_of(torch.device("cuda", torch.cuda.current_device())) if is_there else None


@functools.cache
def target_of(device: torch.device) -> Target | None:
    """The NVIDIA GPU behind ``device``, or None for any other device."""
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return None
    gpu: Any = torch.cuda.get_device_properties(device)
    return Target(
        gpu.major * 10 + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin
    )


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def portable_backends(target: Target | None, needs_fp8: bool = False) -> tuple[str, ...]:
    """What can run the small kernels around attention, which have no CUDA version."""
    fits = target and target.capability >= 80 and (target.has_fp8 or not needs_fp8)
    return ("triton", "reference") if fits and has_triton() else ("reference",)
