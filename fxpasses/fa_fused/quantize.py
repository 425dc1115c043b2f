"""`quantize_fp8`: argument checks, then the quant node."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fa_fused.common.checks import (
    MODEL_DTYPES,
    Scale,
    check_choice,
    check_tensor,
    checked_integer,
    checked_scale,
)
from fa_kernels.quant.op import QUANTIZE
from fa_kernels.quant.scheme import FP8_DTYPES

_GRANULARITIES = ("tensor", "token", "group")
_BACKENDS = ("auto", "triton", "cuda", "reference")


def quantize_fp8(
    x: Tensor,
    scale: Scale = None,
    *,
    granularity: str = "tensor",
    group_size: int = 128,
    scale_ub: Scale = None,
    backend: str = "auto",
    dtype: torch.dtype = torch.float8_e4m3fn,
) -> tuple[Tensor, Tensor]:
    """Returns dense codes shaped like ``x``, and fp32 scales with ``x = codes * scale``.

    Without ``scale``, one is computed as ``min(amax, scale_ub) / largest code``: for the tensor
    (shape ``[]``), each token (``[..., 1]``) or each ``group_size`` neighbours (``[..., groups]``).
    """
    check_tensor("x", x, MODEL_DTYPES)
    check_choice("granularity", granularity, _GRANULARITIES)
    check_choice("backend", backend, _BACKENDS)
    check_choice("dtype", dtype, FP8_DTYPES)
    if scale is not None and (granularity != "tensor" or scale_ub is not None):
        raise ValueError("a given scale is for the whole tensor, and takes no scale_ub")
    width = x.shape[-1] if x.dim() else 1
    words = ["static" if scale is not None else granularity]
    if granularity == "group":
        group_size = checked_integer("group_size", group_size)
        if width % group_size:
            raise ValueError(f"group_size {group_size!r} does not divide the width, {width}")
        words.append(f"group_size={int(group_size)}")
    if dtype == torch.float8_e5m2:
        words.append("dtype=float8_e5m2 divisor=57344.0")

    name = "scale_ub" if scale is None else "scale"
    number = checked_scale(name, scale_ub if scale is None else scale, 1, x.device)
    rows = (x.detach() if x.requires_grad else x).reshape(math.prod(x.shape[:-1]), width)
    codes, scales, _ = QUANTIZE(rows, number, None, None, scheme=" ".join(words), backend=backend)
    if scale is not None:
        scales = number
    elif granularity != "tensor":
        scales = scales.view(*x.shape[:-1], scales.shape[1])
    return codes.view(x.shape), scales
