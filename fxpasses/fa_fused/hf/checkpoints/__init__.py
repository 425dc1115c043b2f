"""FP8 checkpoints as they are published: loading them, and making them traceable."""

from fa_fused.hf.checkpoints.conversion import (
    Conversion,
    convert_checkpoint,
    make_linears_traceable,
)
from fa_fused.hf.checkpoints.detection import is_quantized_checkpoint
from fa_fused.hf.checkpoints.loading import from_pretrained

__all__ = [
    "Conversion",
    "convert_checkpoint",
    "from_pretrained",
    "is_quantized_checkpoint",
    "make_linears_traceable",
]
