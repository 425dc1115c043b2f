"""Makes the linears of an FP8 checkpoint traceable, so that no graph break follows attention."""

from __future__ import annotations

import logging
from typing import Any, NamedTuple

import torch

from fa_fused.scaled_linear import BLOCK, E4M3, ScaledLinear, to_codes


class _Unsupported(Exception):
    pass


class Conversion(NamedTuple):
    replaced: int
    left: dict[str, str]


def is_quantized_checkpoint(model: torch.nn.Module) -> bool:
    return any(
        getattr(getattr(module, "config", None), "quantization_config", None)
        or hasattr(module, "quantization_scheme")
        or hasattr(module, "weight_scale_inv")
        for module in model.modules()
    )


def make_linears_traceable(model: torch.nn.Module) -> int:
    """Turns compressed-tensors and fine-grained FP8 linears into ``_scaled_mm`` ones, in place."""
    replaced, left = convert_checkpoint(model)
    if left:
        name, why = next(iter(left.items()))
        logging.getLogger("fa_fused").warning(
            "fa_fused: %d quantized linears stay as they are, such as %s: %s", len(left), name, why
        )
    return replaced


def convert_checkpoint(model: torch.nn.Module) -> Conversion:
    replaced, left = {}, {}
    for name, module in model.named_modules():
        try:
            if isinstance(module, torch.nn.Linear) and (linear := _converted(module)):
                replaced[name] = linear
        except _Unsupported as reason:
            left[name] = str(reason)
    for name, linear in replaced.items():
        model.set_submodule(name, linear)
    if replaced and not any(hasattr(module, "quantization_scheme") for module in model.modules()):
        # compressed-tensors would look for its modules in the first forward pass.
        if hook := model.__dict__.pop("ct_decompress_hook", None):
            hook.remove()
        model.__dict__.pop("hf_quantizer", None)  # generate() takes it to forbid compiling
    return Conversion(len(replaced), left)


def _converted(module: Any) -> ScaledLinear | None:
    if scheme := getattr(module, "quantization_scheme", None):
        linear = _from_compressed_tensors(module, scheme)
    elif hasattr(module, "weight_scale_inv") and module.weight.dtype == E4M3:
        linear = _from_fine_grained(module)
    else:
        return None
    multiple = BLOCK if linear.granularity == "group" else 16
    if linear.in_features % multiple or linear.out_features % 16:
        raise _Unsupported(f"its sizes are not multiples of {multiple} and 16")
    if linear.weight.dtype != E4M3:  # it has been decompressed, or was never compressed
        linear.weight = to_codes(linear.weight.float(), linear.by_element())
    return linear


def _from_compressed_tensors(module: Any, scheme: Any) -> ScaledLinear:
    weights, inputs = scheme.weights, scheme.input_activations
    for part in (weights, inputs):
        if part is None or (part.type, part.num_bits, part.symmetric) != ("float", 8, True):
            raise _Unsupported("its weights and its inputs are not both FP8")
    if scheme.output_activations is not None:
        raise _Unsupported("it also quantizes its output")
    is_blocked = weights.strategy == "block" and list(weights.block_structure) == [BLOCK, BLOCK]
    if is_blocked and inputs.dynamic and (inputs.strategy, inputs.group_size) == ("group", BLOCK):
        return ScaledLinear(module.weight, module.weight_scale, module.bias, "group")
    kinds = ("tensor", "token") if inputs.dynamic else ("tensor",)
    if weights.strategy not in ("tensor", "channel") or inputs.strategy not in kinds:
        raise _Unsupported(f"weights by {weights.strategy} with inputs by {inputs.strategy}")
    granularity = "token" if inputs.strategy == "token" else "tensor"
    given = None if inputs.dynamic else module.input_scale
    return ScaledLinear(module.weight, module.weight_scale, module.bias, granularity, given)


def _from_fine_grained(module: Any) -> ScaledLinear:
    parts = module.weight, module.weight_scale_inv, module.bias
    if module.block_size is None:
        given = module.activation_scale
        return ScaledLinear(*parts, "token" if given is None else "tensor", given)
    if list(module.block_size) != [BLOCK, BLOCK] or module.activation_scale is not None:
        raise _Unsupported(f"its blocks are not {BLOCK} x {BLOCK} with dynamic inputs")
    return ScaledLinear(*parts, "group")
