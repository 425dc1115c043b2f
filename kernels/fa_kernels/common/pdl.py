"""Which passes over memory are launched with PDL."""

from __future__ import annotations

from fa_kernels.runtime.buffer import Buffer

_MOST_BYTES = 128 << 20


def starts_early(*inputs: Buffer) -> bool:
    """That saves a few microseconds, but leaves the kernel the small L1 of a matmul before it."""
    return sum([x.numel() * x.dtype.itemsize for x in inputs]) <= _MOST_BYTES
