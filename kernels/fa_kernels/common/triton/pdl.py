"""PDL lets a kernel start while the one before it ends, which hides about 1 us of its launch."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_earlier_kernels(PDL: tl.constexpr):
    """Call this before touching memory that an earlier kernel may still use."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def let_next_kernel_start(PDL: tl.constexpr):
    """Called ahead of the wait, it lets the next kernel overlap the one before this one too."""
    if PDL:
        gdc_launch_dependents()
