"""A checkpoint's linear in traceable form, which still reads and writes the checkpoint's format."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fa_fused.scaled_linear import E4M3, ScaledLinear, to_codes


class CheckpointLinear(ScaledLinear, nn.Linear):  # type: ignore[misc]
    """It stays an ``nn.Linear``, so that PEFT can still put an adapter on it."""


class Stored(NamedTuple):
    """How a checkpoint keeps one of a `ScaledLinear`'s tensors."""

    name: str
    shape: torch.Size
    dtype: torch.dtype


def keep_format(linear: ScaledLinear, stored: dict[str, Stored], extras: dict[str, Tensor]) -> None:
    """Makes ``state_dict`` and ``load_state_dict`` use the ``stored`` forms.

    ``extras`` are the checkpoint's tensors that the linear has no use for, such as zero points.
    """
    linear.register_state_dict_post_hook(functools.partial(_to_checkpoint, stored, extras))
    linear.register_load_state_dict_pre_hook(functools.partial(_from_checkpoint, stored, extras))


def _to_checkpoint(
    stored: dict[str, Stored],
    extras: dict[str, Tensor],
    linear: ScaledLinear,
    state: dict[str, Tensor],
    prefix: str,
    _: Any,
) -> None:
    for own, (name, shape, dtype) in stored.items():
        x = state.pop(prefix + own)
        if own == "weight" and dtype != E4M3:
            x = linear.dequantized(dtype)
        # Linears may share an input scale, and safetensors refuses shared memory.
        state[prefix + name] = x.to(dtype, copy=own == "input_scale").view(shape)
    state.update({prefix + name: x.to(linear.weight.device) for name, x in extras.items()})


def _from_checkpoint(
    stored: dict[str, Stored],
    extras: dict[str, Tensor],
    linear: ScaledLinear,
    state: dict[str, Tensor],
    prefix: str,
    *_: Any,
) -> None:
    for name in extras:
        state.pop(prefix + name, None)
    for own, (name, shape, _dtype) in stored.items():
        if (x := state.pop(prefix + name, None)) is not None:
            is_scale = own != "weight" and x.shape == shape
            state[prefix + own] = x.float().reshape(getattr(linear, own).shape) if is_scale else x
    given, held = state.get(prefix + "input_scale"), linear.input_scale
    if given is not None and held is not None:
        linear.input_scale = held.clone()  # others that share it may get other values
    weight = state.get(prefix + "weight")
    if weight is not None and weight.dtype != E4M3 and weight.shape == linear.weight.shape:
        scale = state.get(prefix + "weight_scale", linear.weight_scale).to(weight.device)
        state[prefix + "weight"] = codes_of(weight, scale, linear.granularity)


def codes_of(weight: Tensor, scale: Tensor, granularity: str) -> Tensor:
    """Of a weight that has been decompressed, or was never compressed."""
    by_element = ScaledLinear(weight, scale, None, granularity).by_element()
    return to_codes(weight.detach().float(), by_element)


def allow_casts(model: nn.Module) -> None:
    """transformers refuses ``half()`` and ``float()`` under this flag. Ours keep their codes."""
    for module in model.modules():
        if "is_quantized" in vars(module):
            vars(module)["is_quantized"] = False


def share_input_scales(model: nn.Module) -> None:
    """Gives sibling linears with equal static scales one tensor, as Q, K and V usually have.

    The passes then quantize their input once, and multiply it in one launch.
    """
    for parent in model.modules():
        first: dict[tuple[torch.device, float], Tensor] = {}
        for child in parent.children():
            linear = getattr(child, "base_layer", child)  # under one of PEFT's adapters
            scale = linear.input_scale if isinstance(linear, CheckpointLinear) else None
            if scale is not None and not scale.is_meta:
                linear.input_scale = first.setdefault((scale.device, scale.item()), scale)
