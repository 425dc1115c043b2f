"""A call of `fa_fused.scaled_dot_product_attention`, which asks for 8 bits by itself."""

from __future__ import annotations

import dataclasses

import torch

from fa_fused.common.config import Settings
from fa_fused.graph.nodes import arguments, known_size, shape, value
from fa_fused.passes.sites.dense import DenseCandidate
from fa_kernels.attention.op import describe_dense
from fa_kernels.attention.sdpa_op import eager_route
from fa_kernels.attention.spec import DenseInputs
from fa_kernels.runtime.target import target_of


class OwnSdpaCandidate(DenseCandidate):
    def policy(self, settings: Settings) -> Settings:
        """The call counts as consent, and only ``fp8_attention="never"`` overrules it."""
        if settings.fp8_attention == "never":
            return settings
        qk_format = arguments(self._node)["qk_format"]
        return dataclasses.replace(settings, fp8_attention="always", qk_format=qk_format)

    def leave_alone(self) -> torch.dtype:
        """The op then runs as it does outside a graph."""
        attention = self._attention
        q, k, v = map(value, (attention.q, attention.k, attention.v))
        inputs = DenseInputs(q, k, v, mask=attention.mask and value(attention.mask))
        scale = attention.scale if isinstance(attention.scale, float) else 1.0
        spec = describe_dense(inputs, target_of(q.device), scale)
        batch, _, q_len, _ = map(known_size, shape(attention.q))
        spec = spec.resized(batch, q_len, known_size(shape(attention.k)[2]))
        return eager_route(spec, arguments(self._node)["qk_format"]).spec.query_dtype
