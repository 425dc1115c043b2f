"""Deals with what compressed-tensors does at a model's first call, ahead of it or after it."""

# mypy: disable-error-code="import-untyped"

from __future__ import annotations

from typing import Any

from torch import nn

from fa_fused.hf.checkpoints.plain import is_from

_HOOK = "ct_decompress_hook"


def awaits_decompression(model: nn.Module) -> bool:
    return any(_HOOK in vars(module) for module in model.modules())


def undo_idle_offloading(model: nn.Module) -> None:
    """The first call wraps each module's forward and tensors, even on a single device."""
    wrapped = [x for x in model.modules() if "_original_forward_func" in vars(x)]
    if not wrapped:
        return
    from compressed_tensors.offload import get_execution_device, get_offloaded_device
    from compressed_tensors.offload.module import remove_module_offload

    places = {
        str(find(x)) for x in wrapped for find in (get_execution_device, get_offloaded_device)
    }
    if len(places) > 1:
        return
    module: Any
    for module in wrapped:
        if is_from(module.forward, "compressed_tensors.offload"):
            remove_module_offload(module)
            if module.forward.__func__ is type(module).forward:
                del module.forward


def end_decompression(model: nn.Module) -> None:
    """Does the hook's work on the modules that are left, so that no compiled step meets it."""
    owner: Any
    for owner in [x for x in model.modules() if _HOOK in vars(x)]:
        left = [x for x in owner.modules() if hasattr(x, "quantization_scheme")]
        if left:
            compressor = getattr(getattr(owner, "hf_quantizer", None), "compressor", None)
            if compressor is None or any(hasattr(x, "_hf_hook") for x in left):
                continue  # only the hook can reach its config, or its offloaded weights
            _decompress(left, compressor)
        vars(owner).pop(_HOOK).remove()


def _decompress(modules: list[Any], compressor: Any) -> None:
    from compressed_tensors.compressors.base import decompress_module
    from compressed_tensors.quantization import QuantizationStatus

    for module in modules:
        if module.quantization_status == QuantizationStatus.COMPRESSED:
            decompress_module(module, compressor.force_compression_format)
    compressor.quantization_config.quantization_status = QuantizationStatus.DECOMPRESSED
