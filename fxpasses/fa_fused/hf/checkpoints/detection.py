"""Finds a model's quantized modules."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from fa_fused.hf.checkpoints.stored import CheckpointLinear
from fa_fused.hf.kv_scales import ScaledAttention
from fa_fused.scaled_linear import ScaledLinear

# Of the tensors by which libraries' modules show that they are quantized.
_SCALES = "_scale_inv", "weight_scale", "qweight", "weight_packed", "_proj_scales", "W_q"
_TENSOR_LIBRARIES = "torchao.", "bitsandbytes.", "optimum.quanto."


def is_quantized_checkpoint(model: nn.Module) -> bool:
    """Whether the model came quantized, converted or not. torchao's weights alone do not count."""
    for module in model.modules():
        config = getattr(module, "config", None)
        is_ours = isinstance(module, CheckpointLinear | ScaledAttention)
        is_theirs = is_quantized(module) and not is_torchao(module)
        if is_ours or is_theirs or getattr(config, "quantization_config", None):
            return True
    return False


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
