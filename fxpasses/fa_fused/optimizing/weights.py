"""Gives a linear layer a torchao FP8 weight, and keeps its ``state_dict`` an ordinary one."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torchao.quantization import Float8MMConfig, Float8Tensor, PerRow, PerTensor
from torchao.quantization.quantize_.common import KernelPreference
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

from fa_fused.common.fp8_linear import fp8_linear
from fa_fused.common.module_private import WrapsWeight
from fa_fused.common.torch_private import never_start_tracing_in, scaled_mm

# torchao finds scales in the model's dtype. Without a floor, a row of zeros would become NaN.
_LEAST_AMAX = {torch.bfloat16: 2.0**-100, torch.float16: 2.0**-12}

# After a graph break a linear may run eagerly, and Dynamo then fails inside torchao's dispatch.
never_start_tracing_in(Float8Tensor.__torch_function__)
# This is advice to torchao's authors. torch's default hash covers all of such a weight's recipe.
warnings.filterwarnings("ignore", "Float8Tensor does not implement _stable_hash_for_caching")


class Linear(WrapsWeight, nn.Linear):
    """It keeps the name, so that a printed model looks as it did."""

    def forward(self, input: Tensor) -> Tensor:
        """Dynamo starts no trace in torch's own code, but here it does if it skips the caller."""
        return fp8_linear(input, self.weight, self.bias)


def quantize_weight(layer: Any) -> None:
    """``layer`` is an ``nn.Linear``, or transformers' ``Conv1D``, whose weight is transposed."""
    if isinstance(layer, nn.Linear):
        layer.__class__ = Linear
    else:
        from fa_fused.hf.conv1d import LinearConv1D

        layer.__class__ = LinearConv1D
    layer.weight = nn.Parameter(_in_fp8(layer, layer.weight.detach()), requires_grad=False)
    layer.register_state_dict_post_hook(_save_in_model_dtype)
    layer.register_load_state_dict_pre_hook(_load_into_fp8)


def _in_fp8(layer: nn.Module, weight: Tensor) -> Any:
    is_transposed = not isinstance(layer, nn.Linear)
    options = {
        "granularity": PerRow() if weight.is_cuda or _cpu_scales_rows() else PerTensor(),
        "hp_value_lb": _LEAST_AMAX[weight.dtype],
        "kernel_preference": KernelPreference.TORCH,  # the passes know these ops, and not mslk's
    }
    rows = Float8Tensor.from_hp(
        (weight.T if is_transposed else weight).contiguous(),
        mm_config=Float8MMConfig(use_fast_accum=True),
        act_quant_kwargs=QuantizeTensorToFloat8Kwargs(**options),
        **options,
    )
    if rows.scale.numel() == 1:  # or torchao takes a weight of 128 x 128 for one scaled by blocks
        rows.block_size = [-1, -1]
    return rows.t() if is_transposed else rows


@functools.cache
def _cpu_scales_rows() -> bool:
    """In torch 2.11, a CPU's FP8 matmul takes only one scale for each operand."""
    codes = torch.zeros(16, 16, device="cpu").to(torch.float8_e4m3fn)
    scales = torch.ones(16, 1, device="cpu", dtype=torch.float32)
    try:
        scaled_mm(codes, codes.T, scales, scales.view(1, 16), out_dtype=torch.bfloat16)
    except RuntimeError:
        return False
    return True


def _save_in_model_dtype(_: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    weight = state[f"{prefix}weight"]
    # A parameter is what `keep_vars` asks for, as tracing does.
    if isinstance(weight, Float8Tensor) and not isinstance(weight, nn.Parameter):
        state[f"{prefix}weight"] = weight.dequantize().contiguous()


def _load_into_fp8(layer: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    own, given = layer.weight, state.get(f"{prefix}weight")
    is_plain = isinstance(given, Tensor) and not isinstance(given, Float8Tensor)
    if is_plain and isinstance(own, Float8Tensor) and given.shape == own.shape:  # type: ignore[union-attr]
        state[f"{prefix}weight"] = _in_fp8(layer, given.detach().to(own.device, own.dtype))  # type: ignore[union-attr]
