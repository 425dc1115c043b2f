"""Models that transformers has dequantized, as it does with fine-grained FP8 on a CPU."""

from __future__ import annotations

from torch import nn


def was_dequantized(model: nn.Module) -> bool:
    """transformers clears this flag then, and never sets it on a model that came in 16 bits."""
    return any(vars(x).get("is_quantized") is False for x in model.modules())


def save_as_dequantized(model: nn.Module) -> None:
    """transformers 5.17 would save FP8 codes under a config that no longer says so."""
    for attributes in map(vars, model.modules()):
        changes = attributes.get("_weight_conversions") or ()
        steps = (step for change in changes for step in getattr(change, "operations", ()))
        if any(type(step).__name__ == "Fp8Dequantize" for step in steps):
            del attributes["_weight_conversions"]
