"""Loads fine-grained FP8 as it is stored, also where transformers would dequantize it."""

from __future__ import annotations

from typing import Any

from safetensors import safe_open
from transformers import FineGrainedFP8Config
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.utils.quantization_config import QuantizationMethod

from fa_fused.hf.checkpoints.conversion import convert_checkpoint, sort_modules
from fa_fused.hf.checkpoints.plain import NotConvertedError

METHOD = "fa_fused_fine_grained"
register_quantization_config(METHOD)(FineGrainedFP8Config)


class IsAutoFP8Error(Exception):
    """That format has the same ``quant_method``, and other names for its scales."""


@register_quantizer(METHOD)
class _Quantizer(FineGrainedFP8HfQuantizer):
    """Raises `NotConvertedError` if some module would need transformers' own kernels."""

    def validate_environment(self, *_: Any, **__: Any) -> None:
        """Our linears run anywhere."""
        self.quantization_config.quant_method = QuantizationMethod.FP8

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        _check_scales(options.get("checkpoint_files") or [])
        super()._process_model_before_weight_loading(model, **options)
        if left := sort_modules(model)[2]:
            raise NotConvertedError(next(iter(left.values())))

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        super()._process_model_after_weight_loading(model, **options)
        # accelerate has wrapped the linears by now, if the device_map came to several devices.
        if left := convert_checkpoint(model).left:
            raise NotConvertedError(next(iter(left.values())))


def _check_scales(files: list[str]) -> None:
    kinds = set()
    for file in (x for x in files if str(x).endswith(".safetensors")):
        with safe_open(file, "pt") as opened:
            kinds |= {key.rpartition(".")[2] for key in opened.keys()}  # noqa: SIM118
    if "weight_scale" in kinds and not kinds & {"weight_scale_inv", "scale"}:
        raise IsAutoFP8Error
