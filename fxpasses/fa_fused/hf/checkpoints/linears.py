"""Reads each library's FP8 linear, and builds a traceable one from the same tensors."""

from __future__ import annotations

import functools
import inspect
import re
from typing import Any, NamedTuple

from torch import nn
from transformers.integrations.compressed_tensors import CompressedTensorsFP8Linear
from transformers.integrations.finegrained_fp8 import FP8Linear

from fa_fused.common.recipes import compressed_scheme, fine_grained_scheme
from fa_fused.hf.checkpoints.plain import NotConvertedError, check_plain, compressed_group
from fa_fused.hf.checkpoints.stored import CheckpointLinear, Stored, codes_of, keep_format
from fa_fused.scaled_linear import E4M3

_ZERO_POINTS = "weight_zero_point", "input_zero_point"


class RowWiseLinear(CheckpointLinear, CompressedTensorsFP8Linear):  # type: ignore[misc]
    """transformers looks for its own class when it puts the scales back into shape for saving."""


class Reading(NamedTuple):
    """The granularity of a linear's inputs, and the names of its scales."""

    granularity: str
    weight_scale: str
    input_scale: str | None = None


def read_linear(module: Any) -> Reading:
    """Raises one of `LEFT_ERRORS` unless the module is known exactly."""
    if isinstance(module, CompressedTensorsFP8Linear):
        check_plain(module, CompressedTensorsFP8Linear, ("weight", "bias", "weight_scale"))
        return Reading("token", "weight_scale")
    if isinstance(module, FP8Linear):
        return _from_fine_grained(module)
    if isinstance(module, nn.Linear) and hasattr(module, "quantization_scheme"):
        return _from_compressed_tensors(module)
    raise NotConvertedError(f"it is a {type(module).__name__}, which we have no traceable form of")


def _from_compressed_tensors(module: Any) -> Reading:
    scheme = compressed_scheme(compressed_group(module))
    check_plain(module, nn.Linear, ("weight", "bias", "weight_scale", "input_scale", *_ZERO_POINTS))
    return Reading(scheme.inputs, "weight_scale", "input_scale" if scheme.is_static else None)


def _from_fine_grained(module: Any) -> Reading:
    check_plain(module, FP8Linear, ("weight", "bias", "weight_scale_inv", "activation_scale"))
    if module.weight.dtype != E4M3:
        raise NotConvertedError(f"its weight is {module.weight.dtype}")
    if module.weight_scale_inv.dtype.itemsize == 1:
        raise NotConvertedError("its scales are powers of two")
    scheme = fine_grained_scheme(module.block_size, module.activation_scale is not None)
    static = "activation_scale" if scheme.is_static else None
    return Reading(scheme.inputs, "weight_scale_inv", static)


def converted_linear(module: Any, is_decompressed: bool) -> CheckpointLinear:
    """``is_decompressed``: compressed-tensors will expect 16-bit weights in a saved model."""
    granularity, weight_scale, input_scale = read_linear(module)
    kind = RowWiseLinear if isinstance(module, CompressedTensorsFP8Linear) else CheckpointLinear
    state = module.state_dict()
    names = {"weight": "weight", "weight_scale": weight_scale, "input_scale": input_scale}
    stored = {own: Stored(x, state[x].shape, state[x].dtype) for own, x in names.items() if x}
    if is_decompressed and hasattr(module, "quantization_scheme") and module.weight.dtype == E4M3:
        stored["weight"] = stored["weight"]._replace(dtype=state[weight_scale].dtype)
    weight, scale, bias = state.pop("weight"), state.pop(weight_scale), state.pop("bias", None)
    if weight.dtype != E4M3:
        weight = codes_of(weight, scale, granularity)
    linear = kind(weight, scale, bias, granularity, state.pop(input_scale, None))
    keep_format(linear, stored, state)
    return linear.train(module.training)


def check_weight_is_unread(parent: Any, name: str) -> None:
    """compressed-tensors shows a model's code 16-bit weights, where ours would show it codes."""
    if name in _weights_read_by(parent.__class__):
        raise NotConvertedError(f"{type(parent).__name__} reads its weight")


@functools.cache
def _weights_read_by(kind: type) -> set[str]:
    """As T5 does for its dtype, and Mamba for a kernel of its own."""
    names = set()
    for base in kind.__mro__[: kind.__mro__.index(nn.Module)]:
        for name, member in vars(base).items():
            if inspect.isfunction(member) and not re.search("init|reset|tie|resize", name):
                try:
                    names.update(re.findall(r"self\.(\w+)\.weight\b", inspect.getsource(member)))
                except OSError:  # it was typed in, and has no file
                    continue
    return names
