"""FP8 quantization in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_kernels.scheme import QuantScheme


def saturating_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to nearest even. Clamps first, because torch's own cast overflows to NaN."""
    if dtype == torch.int8:
        return x.round().clamp(-127, 127).to(dtype)
    limit = torch.finfo(dtype).max
    return x.clamp(-limit, limit).to(dtype)


def dynamic_scale(amax: Tensor, scheme: QuantScheme) -> Tensor:
    # A tensor divisor: CUDA turns division by a Python scalar into an inexact multiplication.
    scale = amax / torch.full_like(amax, scheme.divisor) + scheme.scale_offset
    scale = scale.clamp(scheme.scale_min, scheme.scale_max).to(scheme.scale_dtype)
    return scale.float().clamp_min(scheme.scale_floor)


def quantize(x: Tensor, scheme: QuantScheme, static_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Quantizes ``[*rows, width]``. Returns contiguous codes, and the scales that it computed."""
    scale_shape = scheme.scale_shape(tuple(x.shape[:-1]), x.shape[-1])
    values = x.float().contiguous()
    if x.numel() == 0:
        return values.to(scheme.dtype), dynamic_scale(values.new_zeros(scale_shape), scheme)
    if scheme.is_static:
        assert static_scale is not None
        given = static_scale.float().reshape(())
        scaled = values * given if scheme.inverse else values / given
        scales = values.new_empty(scale_shape)
    else:
        groups = values.reshape(*scale_shape, -1)
        scales = dynamic_scale(groups.abs().amax(-1), scheme)
        scaled = (groups / scales[..., None]).reshape(x.shape)
    return saturating_cast(scaled.clamp(scheme.low, scheme.high), scheme.dtype), scales
