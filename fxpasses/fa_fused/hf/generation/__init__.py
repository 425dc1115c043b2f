"""`compile_generation`. docs/architecture.md follows one call through these files."""

from fa_fused.hf.generation.entry import compile_generation

__all__ = ["compile_generation"]
