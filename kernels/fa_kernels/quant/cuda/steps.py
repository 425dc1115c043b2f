"""The host's side of steps.cuh."""

from __future__ import annotations

import math

import torch

from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.nvrtc import Constants


def quant_constants(scheme: QuantScheme | None, model_dtype: torch.dtype) -> Constants:
    """``Out`` is what a kernel stores: the scheme's codes, or without one the model dtype."""
    known = scheme or QuantScheme("static")
    return {
        "Model": model_dtype,
        "Out": scheme.dtype if scheme else model_dtype,
        "QuantScale": known.scale_dtype,
        "QUANT": scheme is not None,
        "QUANT_STATIC": known.is_static,
        "QUANT_GROUP": known.group_size or 1,
        "QUANT_INVERSE": known.inverse,
        "QUANT_BOUNDS": math.isfinite(known.low) or math.isfinite(known.high),
        "QUANT_LOW": float(known.low),
        "QUANT_HIGH": float(known.high),
        "QUANT_DIVISOR": float(known.divisor),
        "QUANT_SCALE_OFFSET": float(known.scale_offset),
        "QUANT_SCALE_MIN": float(known.scale_min),
        "QUANT_HAS_SCALE_MAX": math.isfinite(known.scale_max),
        "QUANT_SCALE_MAX": float(known.scale_max),
        "QUANT_SCALE_FLOOR": known.scale_floor,
    }
