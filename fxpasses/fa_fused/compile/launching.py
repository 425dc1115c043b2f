"""Makes our ops as cheap for the host to launch as Inductor's own kernels."""

from __future__ import annotations

from fa_fused.common import torch_private
from fa_kernels.runtime import registration as library
from fa_kernels.runtime import replay


def use_shortcuts() -> None:
    """Call this once all ops are defined."""
    replay.empty_on_current_gpu = torch_private.empty_strided_cuda
    for op, run in library.IMPLEMENTATIONS.items():
        torch_private.call_directly(op, run)
