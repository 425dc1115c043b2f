"""Teaches transformers' loader the FP8 checkpoints that NVIDIA's ModelOpt and AutoFP8 export."""

from __future__ import annotations

import logging
import re
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fa_fused.common.recipes import Scheme, UnknownSchemeError, is_modelopt, read_recipe
from fa_fused.hf.checkpoints.stored import (
    CheckpointLinear,
    Stored,
    allow_casts,
    keep_format,
    share_input_scales,
)
from fa_fused.hf.kv_scales import ScaledAttention, cache_argument, round_keys_and_values
from fa_fused.scaled_linear import E4M3

# A name of our own, so that transformers' own calls load these checkpoints as they did.
_METHOD = "fa_fused_exported"
_OF_QUANTIZATION = re.compile(r"(scale|scale_2|scale_inv|\.[kv]_bias|amax)$")
_CACHE_SCALE = re.compile(r"\.[kv]_proj\.([kv]_scale)$")


def loading_config(described: dict[str, Any]) -> dict[str, Any]:
    """From ``hf_quant_config.json``, or the ``quantization_config`` in ``config.json``."""
    if is_modelopt(described):
        published = {"quant_method": "modelopt", **described.get("quantization", described)}
    elif described.get("weight_block_size"):
        raise ValueError("this checkpoint names its block scales weight_scale, which is not known")
    else:  # without this key, it is not taken for fine-grained FP8
        published = {key: x for key, x in described.items() if key != "weight_block_size"}
    try:
        read_recipe(published)
    except UnknownSchemeError as reason:
        raise ValueError(f"this checkpoint cannot be loaded: {reason}") from None
    return {"quant_method": _METHOD, "published": published}


@register_quantization_config(_METHOD)
class _Config(QuantizationConfigMixin):
    def __init__(self, quant_method: str, published: dict[str, Any]) -> None:
        self.quant_method, self.published = quant_method, published


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    """The files' own tensors say what is quantized, so no list of exclusions can mislead it."""

    is_trainable, is_compileable = False, True

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        recipe = read_recipe(self.quantization_config.published)
        scheme = next((x for _, x in recipe.schemes), None)
        tensors = _tensors_in(checkpoint_files or [], model)
        for name, module in list(model.named_modules()):
            weight = tensors.get(f"{name}.weight")
            if type(module) is nn.Linear and weight and weight.dtype == E4M3 and scheme:
                model.set_submodule(name, _empty_linear(module, name, scheme, tensors))
        if recipe.has_fp8_cache:
            _scale_caches(model, tensors)
        _check_nothing_is_dropped(model, tensors)

    def get_weight_conversions(self) -> list[Any]:
        """Attention holds the cache's scales, which ModelOpt keeps with the projections."""
        return [WeightRenaming(rf"\.{x}_proj\.{x}_scale$", f".{x}_scale") for x in "kv"]

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        published = self.quantization_config.published
        for module in model.modules():
            if isinstance(module, CheckpointLinear):
                static = module.input_scale
                stored = static is not None and Stored("input_scale", static.shape, static.dtype)
                keep_format(module, {"input_scale": stored} if stored else {}, {})
            elif isinstance(module, ScaledAttention):
                _finish_cache_scales(module, is_modelopt(published))
        share_input_scales(model)
        allow_casts(model)
        model.config.quantization_config = published
        model.quantization_method = published["quant_method"]
        self.quantization_config.quant_method = published["quant_method"]

    def is_serializable(self) -> bool:
        logging.getLogger("fa_fused").warning(
            "fa_fused: the weights of this checkpoint are not saved, as transformers would"
            " load them without their scales; copy the checkpoint's own folder"
        )
        return False


def _tensors_in(files: list[str], model: Any) -> dict[str, Stored]:
    """Reads only the files' headers. The keys are the names that the model has for the tensors."""
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        raise ValueError("this checkpoint can be loaded only from safetensors files")
    changes, prefix = get_model_conversion_mapping(model), f"{model.base_model_prefix}."
    children, found = dict(model.named_children()), {}
    for file in files:
        with safe_open(file, "pt") as opened:
            parts = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
            forms = {key: (x.get_shape(), x.get_dtype() == "F8_E4M3") for key, x in parts.items()}
        for key, (shape, is_fp8) in forms.items():
            name = _CACHE_SCALE.sub(r".\1", key)
            for change in changes:
                name, match = change.rename_source_key(name)
                if is_fp8 and match is not None and isinstance(change, WeightConverter):
                    raise ValueError(
                        f"{key} cannot be loaded: transformers merges or splits this FP8 weight,"
                        " as it does with experts, and would lose its scale"
                    )
            if name.partition(".")[0] not in children:  # the model has a head more, or less
                name = name.removeprefix(prefix) if name.startswith(prefix) else prefix + name
            found[name] = Stored(key, torch.Size(shape), E4M3 if is_fp8 else torch.float32)
    return found


def _empty_linear(
    module: nn.Linear, name: str, scheme: Scheme, tensors: dict[str, Stored]
) -> CheckpointLinear:
    def scale(own: str, *counts: int) -> torch.Tensor:
        stored = tensors.get(f"{name}.{own}")
        if stored is None or stored.shape.numel() not in counts:
            raise ValueError(f"the checkpoint has FP8 weights for {name}, and no fitting {own}")
        return torch.empty(stored.shape, dtype=torch.float32)

    weight = torch.empty(module.weight.shape, dtype=E4M3)
    weight_scale = scale("weight_scale", 1, module.out_features)
    input_scale = scale("input_scale", 1) if scheme.is_static else None
    return CheckpointLinear(weight, weight_scale, module.bias, scheme.inputs, input_scale)


def _scale_caches(model: Any, tensors: dict[str, Stored]) -> None:
    found = {name: x for name, x in model.named_modules() if _is_cached_attention(x)}
    if not found or model.config.is_encoder_decoder:
        raise ValueError(
            f"the cache of a {type(model).__name__} cannot take the checkpoint's scales"
        )
    # If only some layers have scales, the others were excluded.
    for name in [name for name in found if f"{name}.k_scale" in tensors] or found:
        _add_cache_scales(found[name], name, tensors)


def _is_cached_attention(module: nn.Module) -> bool:
    """Not latent attention, whose cache may hold other tensors than the scales were taken from."""
    is_softmax = hasattr(module, "is_causal") and not hasattr(module, "kv_b_proj")
    return is_softmax and cache_argument(type(module)) is not None


def _add_cache_scales(attention: nn.Module, name: str, tensors: dict[str, Stored]) -> None:
    if shared := tensors.get(f"{name}.kv_scale"):
        raise ValueError(f"{shared.name} cannot be loaded: K and V each need a scale of their own")
    for own in ("k_scale", "v_scale"):
        stored = tensors.get(f"{name}.{own}")
        if stored and stored.shape.numel() != 1:
            raise ValueError(f"{stored.name} is not one number")
        scale = torch.empty(stored.shape, dtype=torch.float32) if stored else None
        attention.register_buffer(own, scale)
    round_keys_and_values(attention)


def _finish_cache_scales(attention: Any, are_with_projections: bool) -> None:
    device = next(iter(attention.state_dict().values())).device
    for own in ("k_scale", "v_scale"):
        if getattr(attention, own) is None:  # ModelOpt writes none for a plain cast
            attention.register_buffer(own, torch.ones((), device=device), persistent=False)
    if are_with_projections:
        attention.register_state_dict_post_hook(_move_scales_to_projections)
    attention.register_load_state_dict_pre_hook(_move_scales_from_projections)


def _move_scales_to_projections(_: Any, state: dict[str, Any], prefix: str, *__: Any) -> None:
    for x in "kv":
        if f"{prefix}{x}_scale" in state:
            state[f"{prefix}{x}_proj.{x}_scale"] = state.pop(f"{prefix}{x}_scale")


def _move_scales_from_projections(_: Any, state: dict[str, Any], prefix: str, *__: Any) -> None:
    for key in [x for x in state if x.startswith(prefix) and _CACHE_SCALE.search(x)]:
        state[_CACHE_SCALE.sub(r".\1", key)] = state.pop(key)


def _check_nothing_is_dropped(model: nn.Module, tensors: dict[str, Stored]) -> None:
    """Parts that the model lacks altogether, such as a draft head, may be left out."""
    expected, modules = model.state_dict(), dict(model.named_modules())
    for name, stored in tensors.items():
        if name in expected:
            is_dropped = stored.dtype == E4M3 and expected[name].dtype != E4M3
        else:
            is_dropped = bool(_OF_QUANTIZATION.search(name)) and name.rpartition(".")[0] in modules
        if is_dropped:
            raise ValueError(
                f"{stored.name} cannot be loaded: only plain linears and the cache may be"
                " quantized, by scales alone"
            )
