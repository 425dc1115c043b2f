"""A torch.compile backend that fuses attention with FP8 quantization."""

import importlib.util
from typing import TYPE_CHECKING, Any

from fa_fused.common.report import FusionError, Generation, LinearSite, QuantSite, Report, Site
from fa_fused.comparison.entry import Comparison, compare
from fa_fused.compile.backend import backend, explain, report_of
from fa_fused.compile.fusion_pass import FusionPass
from fa_fused.optimizing.entry import optimize
from fa_fused.quantize import quantize_fp8
from fa_fused.sdpa import scaled_dot_product_attention
from fa_fused.serving.cache import CacheFullError, PagedKVCache
from fa_fused.serving.paged import append_kv, paged_attention
from fa_fused.serving.warmup import Warmup, warmup
from fa_fused.serving.workspace import workspace_bytes

if TYPE_CHECKING:
    from fa_fused import hf as hf

__all__ = [
    "CacheFullError",
    "Comparison",
    "FusionError",
    "FusionPass",
    "Generation",
    "LinearSite",
    "PagedKVCache",
    "QuantSite",
    "Report",
    "Site",
    "Warmup",
    "append_kv",
    "backend",
    "compare",
    "explain",
    "optimize",
    "paged_attention",
    "quantize_fp8",
    "report_of",
    "scaled_dot_product_attention",
    "warmup",
    "workspace_bytes",
]


def __getattr__(name: str) -> Any:
    if name == "hf":  # on first use, as it imports transformers
        if importlib.util.find_spec("transformers") is None:
            raise ImportError("fa_fused.hf needs transformers: install fa-fused with the hf extra")
        return importlib.import_module("fa_fused.hf")
    raise AttributeError(f"module 'fa_fused' has no attribute {name!r}")
