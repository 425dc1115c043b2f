"""Where our CUDA matmul gains."""

from __future__ import annotations

from fa_kernels.linear.spec import LinearSpec


def most_rows(spec: LinearSpec) -> int:
    return 128


def gains_by_quantizing(rows: int, depth: int, width: int) -> bool:
    return 0 < rows <= 4 and rows * depth <= 16384
