"""Tells vLLM what we support. It refuses anything else at start-up, with the reason."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from fa_fused.vllm.attention import FP8_CACHES, FusedAttention
from fa_fused.vllm.metadata import MetadataBuilder
from fa_fused.vllm.versions import VersionedMethods
from fa_kernels.attention.selection import BACKENDS
from fa_kernels.attention.spec import KV, AttentionSpec, Queries
from fa_kernels.runtime.target import NAMED_TARGETS

_16_BIT_CACHES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class FusedBackend(VersionedMethods, AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", *_16_BIT_CACHES, *FP8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks it up among the names of its own

    @staticmethod
    def get_impl_cls() -> type[FusedAttention]:
        return FusedAttention

    @staticmethod
    def get_builder_cls() -> type[MetadataBuilder]:
        return MetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(*_: Any, **__: Any) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *rest: Any
    ) -> str | None:
        """Triton's kernel serves the most calls. The last argument is the GPU's capability."""
        cache = (_16_BIT_CACHES | FP8_CACHES).get(kv_cache_dtype or "auto", dtype)
        if cache.itemsize == 2 and cache != dtype:
            return f"fa_fused needs a 16-bit cache to be {dtype}, as the model is"
        target = dataclasses.replace(NAMED_TARGETS["sm90"], capability=rest[-1].to_int())
        layouts = Queries("ragged", 1), KV("paged", cache, 16, 16)
        spec = AttentionSpec(target, dtype, dtype, 1, 1, 1, head_size, head_size, 1.0, *layouts)
        reason = BACKENDS["triton"].unsupported(spec)
        return reason and f"fa_fused: {reason}"
