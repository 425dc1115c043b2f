"""One attention layer of vLLM: its cache write, its attention, and the quant of its output."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym
from vllm.v1.attention.backend import AttentionImpl

from fa_fused.common import config
from fa_fused.serving.warmup import warmup
from fa_fused.vllm.fusion_pass import install_pass
from fa_fused.vllm.metadata import Metadata, Part
from fa_fused.vllm.schemes import STATIC, scheme_of
from fa_kernels.attention.paged_op import attend_paged
from fa_kernels.kv_cache.op import APPEND_TO_CACHES
from fa_kernels.runtime import builds
from fa_kernels.runtime.log import warn_once

FP8_CACHES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


class FusedAttention(AttentionImpl[Metadata]):
    """It takes the query in the model dtype. The kernels quantize it, with a scale for each row."""

    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        engine = get_current_vllm_config()
        others |= {"alibi_slopes": alibi_slopes}
        others |= {"rswa_window": getattr(engine.model_config, "rswa_window", None)}
        if unknown := [name for name, given in others.items() if given is not None]:
            raise ValueError(
                f"fa_fused does not support {', '.join(unknown)}; pick another --attention-backend"
            )
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads or num_heads, kv_cache_dtype
        self.sinks, self._engine, self._fp8_dtype = sinks, engine, FP8_CACHES.get(kv_cache_dtype)
        if self._fp8_dtype != torch.float8_e4m3fn:
            warn_once(
                "over this cache, our attention is mostly slower than vLLM's own;"
                " pass --kv-cache-dtype fp8"
            )
        self._settings = settings = config.resolve({})
        self._options: dict[str, Any] = {
            "scale": self.scale,
            "window": sliding_window,
            "softcap": logits_soft_cap or None,
            "backend": settings.attention_backend,
            "by_size": (settings.attention_backend, settings.fp8_attention) == ("auto", "auto"),
            "strict": settings.strict,
        }
        self._has_fp8_query = settings.fp8_attention != "never"
        self._warm_for: Hashable = None
        install_pass(engine.compilation_config, settings)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        """For vLLM's own pass. Ours fuses the dynamic schemes."""
        target, _ = self._settings.target_for(torch.device(self._engine.device_config.device))
        can_fuse = self._settings.fuse_output_quant and target is not None and target.has_fp8
        return can_fuse and bool(quant_key == kFp8StaticTensorSym)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if (tokens := len(slot_mapping)) != len(key):  # the rest is padding
            key, value = key[:tokens], value[:tokens]
        arguments = key, value, *self._halves(kv_cache), slot_mapping, *self._scales(layer)
        if self._warm_for is None:  # ahead of the first forward(), which warms up the rest
            with builds.warming():
                return APPEND_TO_CACHES.direct(*arguments)
        APPEND_TO_CACHES.direct(*arguments)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """Given either scale, ``output`` is FP8. ``output_block_scale`` is written too."""
        scales, scheme = output_block_scale, None if output_scale is None else STATIC
        if scales is not None:
            scheme = scheme_of(scales.shape, self.num_heads * self.head_size)
        attend = functools.partial(self._attend, layer, kv_cache, scheme, output_scale)
        if kv_cache.numel() and self._warm_for != (kind := (kv_cache.stride(), scheme)):
            self._warm_up(kind, layer, query, key, value, kv_cache, attend)
        if attn_metadata is None:  # vLLM is measuring its memory
            if scales is not None:
                scales.fill_(1)
            return output.zero_()
        for part in attn_metadata.parts:
            rows = part.tokens
            if scales is None:
                attend(query[rows], part, output[rows])
            elif rows.start == 0:
                attend(query[rows], part, output[rows], scales[rows].flatten(1))
            else:  # these rows of the scales may not be aligned
                scales[rows].flatten(1).copy_(attend(query[rows], part, output[rows])[1])
        return output

    def _attend(
        self,
        layer: Any,
        kv_cache: Tensor,
        scheme: str | None,
        static_scale: Tensor | None,
        q: Tensor,
        part: Part,
        *outputs: Tensor,
    ) -> tuple[Tensor, ...]:
        sinks = None if self.sinks is None else self.sinks.float()
        return attend_paged(
            q, *self._halves(kv_cache), *part[1:], None, *self._scales(layer), sinks, static_scale,
            *outputs, **self._options, output_quant=scheme,
            query_dtype=torch.float8_e4m3fn if self._has_fp8_query else q.dtype,
            emulate=self._settings.target and self._settings.target_for(q.device)[1],
        )  # fmt: skip

    def _halves(self, kv_cache: Tensor) -> tuple[Tensor, ...]:
        """vLLM holds FP8 as bytes."""
        return (kv_cache.view(self._fp8_dtype) if self._fp8_dtype else kv_cache).chunk(2, 3)

    def _scales(self, layer: Any) -> tuple[Tensor | None, Tensor | None]:
        return (layer._k_scale, layer._v_scale) if self._fp8_dtype else (None, None)

    def _warm_up(
        self,
        kind: Hashable,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attend: Any,
    ) -> None:
        """At vLLM's first run with a cache, which is before it serves."""
        if query.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        zeros = torch.zeros(2, dtype=torch.int32, device=query.device)

        def step() -> None:
            if key is not None and value is not None:
                self.do_kv_cache_update(layer, key, value, kv_cache, zeros[:1].long())
            for cu_seqlens in (None, zeros):
                attend(query[:1], Part(slice(1), zeros[None], zeros[:1], cu_seqlens))

        limits, length = self._engine.scheduler_config, self._engine.model_config.max_model_len
        warmup(
            step,
            max_batch=limits.max_num_seqs,
            max_length=length,
            max_tokens=limits.max_num_batched_tokens,
            progress=False,
        )
        self._warm_for = kind
