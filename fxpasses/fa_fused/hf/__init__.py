"""Helpers for transformers models. They need the ``hf`` extra."""

from fa_fused.hf.cache import FP8Cache
from fa_fused.hf.checkpoints import from_pretrained, make_linears_traceable
from fa_fused.hf.generation import compile_generation

__all__ = ["FP8Cache", "compile_generation", "from_pretrained", "make_linears_traceable"]
