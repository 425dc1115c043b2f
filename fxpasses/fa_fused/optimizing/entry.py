"""`optimize`: picks a model's precision, its cache, and how it is compiled."""

from __future__ import annotations

import collections
import sys
from typing import Any, TypeVar

import torch
from torch import nn

from fa_fused.common import torch_private
from fa_fused.common.config import Settings
from fa_fused.common.report import LEFT_ATTRIBUTE
from fa_fused.compile import kept_settings
from fa_fused.compile.backend import Backend
from fa_fused.optimizing.linears import has_our_weight, is_linear, quantize_linears
from fa_fused.optimizing.regions import compile_regions, roots_of_names
from fa_kernels.runtime.log import warn_once

Model = TypeVar("Model")
_DENOISERS = "transformer", "unet"  # a pipeline may have several, such as transformer_2


def optimize(model: Model, fp8: bool = True, **settings: Any) -> Model:
    """Brings the linears of a module or a diffusers pipeline to FP8, and compiles it, in place.

    An FP8 checkpoint keeps its own scheme, and with ``fp8=False`` any model keeps its precision.
    ``fa_fused.report_of`` names what was left as it was. The result is for inference.
    """
    if not isinstance(fp8, bool):
        raise TypeError(f"fp8 must be True or False, not {fp8!r}")
    for module in _modules_of(model):
        _optimize(module, fp8, settings)
    return model


def _modules_of(model: Any) -> list[nn.Module]:
    if isinstance(model, nn.Module):
        if torch_private.is_compiled_wrapper(model):
            raise TypeError("optimize compiles the model itself; pass it without torch.compile")
        if isinstance(model, torch.jit.ScriptModule):
            raise TypeError("optimize cannot compile TorchScript; pass the original module")
        return [model]
    components = getattr(model, "components", {}).items()
    found = [x for name, x in components if name.startswith(_DENOISERS) and x is not None]
    if not found:
        holds_one = isinstance(getattr(model, "model", None), nn.Module)
        raise TypeError(
            "optimize takes a torch.nn.Module, or a diffusers pipeline with a transformer or a"
            f" UNet, not a {type(model).__name__}{'; pass its .model' * holds_one}"
        )
    return [module for each in found for module in _modules_of(each)]


def _optimize(model: nn.Module, fp8: bool, given: dict[str, Any]) -> None:
    backend = Backend(given)
    settings, name = backend.settings(), type(model).__name__
    left: dict[str, str] = dict(vars(model).get(LEFT_ATTRIBUTE, {}))
    is_quantized, is_dequantized = any(map(_has_users_torchao_weight, model.modules())), False
    if "transformers" in sys.modules:  # only it loads the checkpoints that we read
        from fa_fused.hf import checkpoints

        left |= checkpoints.convert_checkpoint(model).left
        is_quantized |= checkpoints.is_quantized_checkpoint(model)
        is_dequantized = checkpoints.was_dequantized(model)
        checkpoints.save_as_dequantized(model)
    why_not = _why_not_fp8(model, settings) if fp8 else None
    takes_fp8 = fp8 and not why_not
    regions = compile_regions(model, backend, takes_fp8 and settings.fp8_attention != "never")
    kept_settings.keep(model, given, regions, roots_of_names(model))
    if takes_fp8 and not is_quantized:
        left = quantize_linears(model, regions)
        why_not = _why_none_took_fp8(model, left)
        if is_dequantized and not why_not:
            warn_once(
                f"transformers has dequantized this {name}, so optimize rounds its weights a second"
                " time, with new scales. To keep an FP8 checkpoint's own, load it with"
                " fa_fused.hf.from_pretrained; to stay in 16 bits, pass fp8=False"
            )
    if not takes_fp8 and any(map(has_our_weight, model.modules())):
        warn_once(f"this {name} keeps the FP8 linears that an earlier optimize gave it")
    elif why_not and not is_quantized:
        warn_once(f"optimize compiles this {name}, but gives it no FP8 linears: {why_not}")
        left = left or {path: why_not for path, x in model.named_modules() if is_linear(x)}
    elif takes_fp8:
        for weight in model.parameters():  # `requires_grad_` refuses a lazy one
            weight.requires_grad = False  # or each call outside no_grad would run in 16 bits
    vars(model)[LEFT_ATTRIBUTE] = left


def _has_users_torchao_weight(module: nn.Module) -> bool:
    kinds = (type(x).__module__ for x in module.parameters(False))
    return any(x.startswith("torchao.") for x in kinds) and not has_our_weight(module)


def _why_none_took_fp8(model: nn.Module, left: dict[str, str]) -> str | None:
    if any(map(has_our_weight, model.modules())):
        return None
    reasons = collections.Counter(left.values()).most_common(1)
    return f"of its linears, most stay because {reasons[0][0]}" if left else "it has none"


def _why_not_fp8(model: nn.Module, settings: Settings) -> str | None:
    weights = list(model.parameters())
    for device in {x.device for x in weights}:
        target, _ = settings.target_for(device)
        if target is None:
            return f"it has weights on {device}; move it to an NVIDIA GPU first"
        if not target.has_fp8:
            return f"{target} has no FP8 instructions"
    if weights and all(x.dtype in (torch.float32, torch.float64) for x in weights):
        return "it is in fp32; cast it to bfloat16 first"
    return None
