"""Lets a short kernel start while the one before it ends, which hides about 1 us of its launch."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fa_kernels.runtime.target import target_of


@triton.jit
def wait_for_earlier_kernels(OVERLAPS: tl.constexpr):
    """Call this before touching memory."""
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()


def overlapping(tensor: Tensor) -> dict[str, bool]:
    """The keywords that launch such a kernel on the tensor's device."""
    target = target_of(tensor.device)
    if target and target.capability >= 90:
        return {"OVERLAPS": True, "launch_pdl": True}
    return {"OVERLAPS": False}
