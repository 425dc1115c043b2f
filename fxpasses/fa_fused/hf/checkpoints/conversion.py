"""Makes a loaded FP8 checkpoint traceable, so that each of its layers is one graph."""

from __future__ import annotations

import logging
from typing import NamedTuple

from torch import nn

from fa_fused.hf.checkpoints.attention import (
    check_attention,
    convert_attention,
    is_quantized_attention,
)
from fa_fused.hf.checkpoints.decompression import (
    awaits_decompression,
    end_decompression,
    undo_idle_offloading,
)
from fa_fused.hf.checkpoints.detection import is_quantized, is_torchao, uses_mslk
from fa_fused.hf.checkpoints.dropped_scales import check_scales_were_loaded
from fa_fused.hf.checkpoints.linears import check_weight_is_unread, converted_linear, read_linear
from fa_fused.hf.checkpoints.plain import LEFT_ERRORS, NotConvertedError
from fa_fused.hf.checkpoints.stored import allow_casts, share_input_scales

_MSLK = (
    "torchao gives it to mslk, whose ops we cannot fuse;"
    " quantize with kernel_preference=KernelPreference.TORCH"
)


class Conversion(NamedTuple):
    replaced: int  # linears
    left: dict[str, str]  # why a quantized module keeps its own behaviour, by its name


def make_linears_traceable(model: nn.Module) -> int:
    """Turns a checkpoint's FP8 linears into ``_scaled_mm`` ones, in place.

    They keep their weights and scales, and attention keeps the scales of its cache. Returns how
    many linears there were, and warns of any quantized module that it has to leave.
    """
    replaced, left = convert_checkpoint(model)
    if left:
        name, why = next(iter(left.items()))
        logging.getLogger("fa_fused").warning(
            "fa_fused: %d quantized modules stay as they are, such as %s: %s", len(left), name, why
        )
    return replaced


def convert_checkpoint(model: nn.Module) -> Conversion:
    """As `make_linears_traceable`, with no warning.

    Raises ``ValueError``, and changes nothing, if the model's scales were dropped at loading.
    """
    check_scales_were_loaded(model)
    undo_idle_offloading(model)
    linears, attention, left = sort_modules(model)
    # compressed-tensors decompresses all that it still has, and then saves it in 16 bits.
    is_decompressed = any(hasattr(model.get_submodule(x), "quantization_scheme") for x in left)
    is_decompressed &= awaits_decompression(model)
    count = 0
    while linears:  # one at a time, so that a decompressed weight is freed before the next
        module, names = linears.popitem()
        linear, count = converted_linear(module, is_decompressed), count + 1
        for name in names:
            model.set_submodule(name, linear)
    for module in attention:
        convert_attention(module)
    if count or attention:
        end_decompression(model)
    if count and not left:
        allow_casts(model)
    share_input_scales(model)
    return Conversion(count, left)


def sort_modules(
    model: nn.Module,
) -> tuple[dict[nn.Module, list[str]], list[nn.Module], dict[str, str]]:
    """The linears to convert with their names, the attention to convert, and what is left."""
    linears: dict[nn.Module, list[str]] = {}
    attention: dict[nn.Module, str] = {}
    left: dict[str, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        try:
            if is_quantized_attention(module):
                check_attention(module)
                attention[module] = name
            elif is_torchao(module):  # it is traceable as it is
                if uses_mslk(module):
                    raise NotConvertedError(_MSLK)
            elif is_quantized(module):
                _check_linear(model, name, module)
                linears.setdefault(module, []).append(name)
        except LEFT_ERRORS as reason:
            left[name] = str(reason)
    # All attention that quantizes its queries shares one setting in the config.
    if any(hasattr(model.get_submodule(name), "impl") for name in left):
        left |= dict.fromkeys(attention.values(), "other attention in the model stays as it is")
        attention = {}
    return linears, list(attention), left


def _check_linear(model: nn.Module, name: str, module: nn.Module) -> None:
    if not name:
        raise NotConvertedError("it is the model itself; put it in an nn.Sequential")
    read_linear(module)
    if hasattr(module, "quantization_scheme"):
        parent, _, own = name.removesuffix(".base_layer").rpartition(".")
        check_weight_is_unread(model.get_submodule(parent), own)
