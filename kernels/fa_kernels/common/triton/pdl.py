"""PDL lets a kernel start while the one before it ends, which hides about 1 us of its launch."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_earlier_kernels(PDL: tl.constexpr):
    """Call this before touching memory."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
