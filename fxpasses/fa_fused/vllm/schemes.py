"""vLLM's FP8 quant schemes, and how one travels through its attention op.

That op takes no text, and a cached graph skips our pass. So the shape of the scales tells the
scheme: ``[tokens, groups]``, with a last dimension of 1 added for `GROUP_KERNEL_FLOOR`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

from fa_kernels.quant.scheme import QuantScheme

STATIC = str(QuantScheme("static"))
# The least scale. vLLM's kernel for groups has another than its other quants.
FLOOR, GROUP_KERNEL_FLOOR = 1 / (448 * 512), 1e-10 / 448


def scheme_of(scales_shape: Sequence[int], width: int) -> str:
    return _scheme(tuple(scales_shape[1:]), width)


@functools.cache
def _scheme(shape: tuple[int, ...], width: int) -> str:
    floor = FLOOR if len(shape) == 1 else GROUP_KERNEL_FLOOR
    if shape[0] == 1:
        return str(QuantScheme("token", scale_min=floor))
    return str(QuantScheme("group", group_size=width // shape[0], scale_min=floor))


def token_shape_of(scheme: QuantScheme, width: int) -> tuple[int, ...] | None:
    """The shape of one token's scales, if that can stand for ``scheme``."""
    groups = width // (scheme.group_size or width)
    for shape in ((groups,), (groups, 1)):
        known = QuantScheme.parse(_scheme(shape, width))
        is_close = math.isclose(known.scale_min, scheme.scale_min, rel_tol=1e-6)
        if is_close and dataclasses.replace(scheme, scale_min=known.scale_min) == known:
            return shape
    return None
