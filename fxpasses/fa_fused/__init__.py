"""A torch.compile backend that fuses attention with FP8 quantization."""

from fa_fused.compiler import backend, explain
from fa_fused.fusion_pass import FusionPass
from fa_fused.report import FusionError, Report, Site

__all__ = ["FusionError", "FusionPass", "Report", "Site", "backend", "explain"]
