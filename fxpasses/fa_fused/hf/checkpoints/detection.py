"""Finds a model's quantized modules, and weights that have lost their scales."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn

from fa_fused.hf.checkpoints.stored import CheckpointLinear
from fa_fused.hf.kv_scales import ScaledAttention
from fa_fused.scaled_linear import E4M3, ScaledLinear

# Of the tensors by which libraries' modules show that they are quantized.
_SCALES = "_scale_inv", "weight_scale", "qweight", "weight_packed", "_proj_scales", "W_q"
_TENSOR_LIBRARIES = "torchao.", "bitsandbytes.", "optimum.quanto."


def is_quantized_checkpoint(model: nn.Module) -> bool:
    """Whether the model came quantized, in any format, converted or not."""
    for module in model.modules():
        config = getattr(module, "config", None)
        is_ours = isinstance(module, CheckpointLinear | ScaledAttention)
        if is_ours or getattr(config, "quantization_config", None) or is_quantized(module):
            return True
    return _without_scales(model) is not None


def is_quantized(module: nn.Module) -> bool:
    """Whether a library other than ours quantizes this module itself."""
    if isinstance(module, ScaledLinear):
        return False
    if hasattr(module, "quantization_scheme") or hasattr(module, "weight_quantizer"):
        return True
    own = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
    if any(type(x).__module__.startswith(_TENSOR_LIBRARIES) for _, x in own):
        return True
    has_codes = any(x.dtype.itemsize == 1 or not x.is_floating_point() for _, x in own)
    return has_codes and any(name.endswith(_SCALES) for name, _ in own)


def is_torchao(module: nn.Module) -> bool:
    return type(getattr(module, "weight", None)).__module__.startswith("torchao.")


def uses_mslk(module: Any) -> bool:
    """Whether torchao gives this linear's quant and matmul to mslk, as it does for ``PerRow``."""
    weight = module.weight
    inputs = getattr(weight, "act_quant_kwargs", None)
    if type(weight).__name__ != "Float8Tensor" or inputs is None:
        return False
    preference = weight.kernel_preference.name
    if preference != "AUTO":
        return preference == "MSLK"
    is_by_row = type(inputs.granularity).__name__ == "PerRow"
    return is_by_row and "mslk" in sys.modules and sys.modules["torchao.utils"].is_sm_at_least_90()


def check_scales_were_loaded(model: nn.Module) -> None:
    if (name := _without_scales(model)) is not None:
        source = getattr(getattr(model, "config", None), "name_or_path", None) or "name_or_folder"
        raise ValueError(
            f"{name} holds FP8 codes without their scales, so this model gives garbage."
            " transformers drops the scales of a format that it does not know, such as ModelOpt's."
            f" Load the checkpoint with fa_fused.hf.from_pretrained({str(source)!r})"
        )


def _without_scales(model: nn.Module) -> str | None:
    """Reads the weights, as an older ModelOpt checkpoint leaves no trace in the config."""
    for name, module in model.named_modules():
        is_plain = type(module) is nn.Linear and not is_quantized(module)
        if is_plain and _are_codes(module.weight):
            return name or "the linear"
    return None


def _are_codes(weight: Any) -> bool:
    """No trained weight takes many values that are all FP8 numbers, some of them large."""
    if type(weight) is not nn.Parameter or weight.is_meta or weight.dtype.itemsize == 1:
        return False
    sample = weight.detach()[:16, :256].to("cpu", torch.float32)
    is_fp8 = torch.equal(sample.to(E4M3).float(), sample)
    return is_fp8 and len(sample.unique()) > 40 and bool(weight.detach().abs().amax() >= 32)
