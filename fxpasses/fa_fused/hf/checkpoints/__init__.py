"""FP8 checkpoints as they are published: loading them, and making them traceable."""

from fa_fused.hf.checkpoints.conversion import (
    Conversion,
    convert_checkpoint,
    make_linears_traceable,
)
from fa_fused.hf.checkpoints.dequantized import save_as_dequantized, was_dequantized
from fa_fused.hf.checkpoints.detection import is_quantized_checkpoint
from fa_fused.hf.checkpoints.dropped_scales import check_scales_were_loaded
from fa_fused.hf.checkpoints.loading import from_pretrained

__all__ = [
    "Conversion",
    "check_scales_were_loaded",
    "convert_checkpoint",
    "from_pretrained",
    "is_quantized_checkpoint",
    "make_linears_traceable",
    "save_as_dequantized",
    "was_dequantized",
]
