"""FP8 quantization in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.quant.spec import Producer, QuantInputs, QuantOutputs

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


def saturating_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to nearest even. Clamps first, because torch's own cast overflows to NaN."""
    if dtype == torch.int8:
        return x.round().clamp(-127, 127).to(dtype)
    limit = torch.finfo(dtype).max
    return x.clamp(-limit, limit).to(dtype)


def cast_without_overflow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Finite numbers saturate. An infinity came from the inputs, and stays."""
    return saturating_cast(x, dtype).where(x.isfinite(), x.to(dtype))


def dynamic_scale(amax: Tensor, scheme: QuantScheme) -> Tensor:
    # A tensor divisor: CUDA turns division by a Python scalar into an inexact multiplication.
    scale = amax / torch.full_like(amax, scheme.divisor) + scheme.scale_offset
    scale = scale.clamp(scheme.scale_min, scheme.scale_max).to(scheme.scale_dtype)
    return scale.float().clamp_min(scheme.scale_floor)


def quantize(
    x: Tensor, scheme: QuantScheme, scale_or_bound: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Quantizes ``[*rows, width]``. Returns contiguous codes, and the scales it computed."""
    scale_shape = scheme.scale_shape(tuple(x.shape[:-1]), x.shape[-1])
    values = x.float().contiguous()
    if x.numel() == 0:
        return values.to(scheme.dtype), dynamic_scale(values.new_zeros(scale_shape), scheme)
    if scheme.is_static:
        assert scale_or_bound is not None
        scale = scale_or_bound.float().reshape(())
        scaled = values * scale if scheme.inverse else values / scale
        scales = values.new_empty(scale_shape)
    else:
        groups = values.reshape(*scale_shape, -1)
        amax = groups.abs().amax(-1)
        if scale_or_bound is not None:
            amax = amax.minimum(scale_or_bound.reshape(()))
        scales = dynamic_scale(amax, scheme)
        scaled = (groups / scales[..., None]).reshape(x.shape)
    return saturating_cast(scaled.clamp(scheme.low, scheme.high), scheme.dtype), scales


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    """In fp32."""
    normed = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
    return normed if weight is None else normed * (weight.float() + weight_offset)


def _by_row(by_run: Tensor | None, rows: int) -> Tensor | None:
    if by_run is None:
        return None
    by_run = by_run.float()
    return by_run if by_run.dim() == 1 else by_run.repeat_interleave(rows // len(by_run), 0)


def produced(inputs: QuantInputs, producer: Producer, total: Tensor | None) -> Tensor:
    x, other = inputs.x, inputs.other
    if producer.is_norm:
        weight, gate, shift = (_by_row(each, len(x)) for each in inputs[3:6])
        if other is not None and total is not None:
            x = total.copy_(x + (other if gate is None else other * gate))
        values = x.float()
        values = values - values.mean(1, keepdim=True) if producer.kind == "layer_norm" else values
        values = rms_norm(values, weight, producer.eps, producer.weight_offset)
        values = values if shift is None else values + shift
    else:
        values = _ACTIVATIONS[producer.kind](x.float())
        values = values if other is None else values * other
        values = values if inputs.prefix is None else torch.cat([inputs.prefix, values], 1)
    return values.to(x.dtype) if producer.rounds else values


def quantize_into(
    outputs: QuantOutputs, inputs: QuantInputs, scheme: QuantScheme, producer: Producer | None
) -> None:
    x = produced(inputs, producer, outputs.total) if producer else inputs.x
    codes, scales = quantize(x.flatten(2) if x.dim() == 4 else x, scheme, inputs.scale_or_bound)
    outputs.codes.copy_(codes.view(outputs.codes.shape))
    outputs.scales.copy_(scales.view(outputs.scales.shape))
