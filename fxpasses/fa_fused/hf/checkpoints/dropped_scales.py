"""Refuses a model whose FP8 weights were loaded without their scales."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fa_fused.common import torch_private
from fa_fused.hf.checkpoints.detection import is_quantized
from fa_fused.scaled_linear import E4M3

_LEAST_SCALE = 1e-20


def check_scales_were_loaded(model: nn.Module) -> None:
    """Reads the tensors, as the config may hold no trace of the checkpoint's format."""
    for name, module in model.named_modules():
        if _has_unset_scales(module) if is_quantized(module) else _has_codes_as_weights(module):
            config = getattr(model, "config", None)
            source = getattr(config, "name_or_path", None) or "name_or_folder"
            raise ValueError(
                f"{name or 'the linear'} holds FP8 codes without their scales, so this model gives"
                " garbage. transformers drops the scales of a format that it does not know, such as"
                " ModelOpt's or AutoFP8's. Load the checkpoint with"
                f" fa_fused.hf.from_pretrained({str(source)!r})"
            )


def _has_codes_as_weights(module: nn.Module) -> bool:
    """No trained weight takes many values that are all FP8 numbers, some of them large."""
    weight: Any = dict(module.named_parameters(recurse=False)).get("weight")
    if type(weight) is not nn.Parameter or weight.is_meta or weight.layout != torch.strided:
        return False
    if weight.dim() != 2 or weight.dtype.itemsize == 1 or not weight.is_floating_point():
        return False
    sample = weight.detach()[:16, :256].to("cpu", torch.float32)
    is_fp8 = torch.equal(sample.to(E4M3).float(), sample)
    return is_fp8 and len(sample.unique()) > 40 and bool(weight.detach().abs().amax() >= 32)


def _has_unset_scales(module: nn.Module) -> bool:
    """transformers' own FP8 modules keep uninitialized memory for a scale that the files lack."""
    own = dict(module.named_parameters(recurse=False))
    for name, scale in own.items():
        is_of_weight = name.endswith("_scale_inv")
        codes = own.get(name.removesuffix("_scale_inv") if is_of_weight else "weight")
        if codes is None or codes.dtype != E4M3 or scale.is_meta or scale.dtype.itemsize == 1:
            continue
        if not is_of_weight and name != "activation_scale":
            continue
        if _was_loaded(codes) and not (_was_loaded(scale) or torch_private.version_of(scale)):
            return True
        # A copy of the model has lost the loader's marks, which leaves only the values to go by.
        values = scale.detach()
        if not (values.isfinite() & (values >= 0)).all():
            return True
        if not (values >= _LEAST_SCALE).any() and codes.detach().view(torch.uint8).any():
            return True
    return False


def _was_loaded(parameter: nn.Parameter) -> bool:
    return bool(getattr(parameter, "_is_hf_initialized", False))
