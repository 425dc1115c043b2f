"""Attention over dense K and V."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx

from fa_fused.common import torch_private
from fa_fused.graph import layout as layouts
from fa_fused.graph.builder import Builder, is_heads_first
from fa_fused.graph.nodes import NoMatch, dtype, known_size, shape, value
from fa_fused.match.attention import check_attention, read_attention, remove_marker
from fa_fused.match.key_value import are_alike, fp8_cache, without_repeats
from fa_fused.match.mask import MaskProver
from fa_fused.passes.sites.base import Candidate
from fa_fused.passes.sites.mask_inputs import MaskWriter
from fa_kernels.attention.mask import GROUP_KEYS, SUMMARIZE_MASK
from fa_kernels.attention.op import ATTENTION
from fa_kernels.attention.schedule import prefill_tiling
from fa_kernels.attention.spec import KV, AttentionSpec, Epilogue, Mask, Queries
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.target import Target

Extents = tuple[sympy.Expr, ...]


class DenseCandidate(Candidate):
    def __init__(self, node: fx.Node, prover_for: Callable[[Extents], MaskProver]) -> None:
        self._node, self._prover_for = node, prover_for
        self._attention = read_attention(node)
        self.out, self.module = self._attention.out, self._attention.module

    def output_layout(self) -> tuple[layouts.Layout, int]:
        attention = self._attention
        check_attention(self._node, attention)
        # Kernels are built for one head count and size, so the graph is guarded on them.
        for tensor in (attention.q, attention.k, attention.v, self.out):
            for size in value(tensor).shape[1::2]:
                torch_private.specialize(size)
        batch, heads, q_len, dim = shape(self.out)
        by_token = layouts.row_major((batch, q_len, heads, dim))
        return tuple(by_token[index] for index in (0, 2, 1, 3)), int(heads * dim)

    def describe(
        self, builder: Builder, target: Target | None, quant: QuantScheme | None
    ) -> AttentionSpec:
        attention, model_dtype = self._attention, dtype(self.out)
        # Under autocast, SDPA casts its inputs itself.
        q, k, v = (builder.cast(x, model_dtype) for x in (attention.q, attention.k, attention.v))
        k, v = without_repeats(builder, k, v)
        batch, heads, q_len, head_dim = shape(q)
        _, kv_heads, kv_len, value_dim = shape(v)
        if shape(k)[1] != kv_heads or heads % kv_heads:
            raise NoMatch(f"{heads} query heads do not divide among {kv_heads} KV heads")
        self._q, self._k, self._v = q, k, v
        k_cache, v_cache = fp8_cache(builder, k), fp8_cache(builder, v)
        is_cache = k_cache and v_cache and are_alike(k_cache, v_cache)
        self._caches = (k_cache, v_cache) if k_cache and v_cache and is_cache else None
        is_fp8_cache = bool(self._caches and self._caches[0].is_fp8_cache)
        kv_dtype = dtype(self._caches[0].codes) if self._caches else model_dtype
        kv_dtype = torch.float8_e4m3fn if is_fp8_cache else kv_dtype  # it holds them as bytes

        mask = attention.mask
        is_autocast = any(dtype(x) != model_dtype for x in (attention.q, attention.k, attention.v))
        if mask is not None and is_autocast and dtype(mask).is_floating_point:
            mask = builder.cast(mask, model_dtype)  # which makes -inf of float32's lowest
        prover = self._prover_for(_extents(mask, (batch, heads, q_len, kv_len)))
        proven = prover.read(mask, attention.causal)
        self._mask = MaskWriter(builder, prover, value(q).device).inputs(proven)
        self.mask = str(self._mask)
        return AttentionSpec(
            target=target,
            dtype=model_dtype,
            query_dtype=model_dtype,
            batch=known_size(batch),
            heads=int(heads),
            kv_heads=int(kv_heads),
            head_dim=int(head_dim),
            value_dim=int(value_dim),
            scale=int(head_dim) ** -0.5 if attention.scale is None else float(attention.scale),
            queries=Queries("dense", known_size(q_len)),
            kv=KV("fp8_cache" if is_fp8_cache else "dense", kv_dtype, known_size(kv_len)),
            mask=Mask(self._mask.causal, self._mask.bounds is not None, self._mask.kind),
            epilogue=Epilogue(quant),
            softcap=attention.softcap,
            has_sinks=attention.sinks is not None,
        )

    def build(
        self, builder: Builder, spec: AttentionSpec, out_scale: fx.Node | None, **route: Any
    ) -> tuple[fx.Node, fx.Node]:
        k, k_scale, v, v_scale, centre = self._k, None, self._v, None, None
        if self._caches and spec.has_fp8_kv:
            (k, k_scale, centre, _), (v, v_scale, _, _) = self._caches
        sinks = self._attention.sinks and builder.cast(self._attention.sinks, torch.float32)
        mask, tiles, key_mask, short_tiles = self._mask, None, None, None
        if mask.dense is not None:
            tiles, key_mask = _summary(builder, mask.dense, spec)
            if route.get("by_size") and spec.quantizes_query:
                short = dataclasses.replace(spec, query_dtype=spec.dtype)
                short_tiles = _summary(builder, mask.dense, short)[0]
        groups = None
        if spec.quantizes_keys and spec.centres_keys and (mask.bounds or mask.dense):
            lengths = builder.sizes([shape(self._q)[2], shape(k)[2]])
            groups = builder.call(GROUP_KEYS, mask.bounds, mask.dense, *lengths, mask.causal)
        node = builder.call_anew(
            ATTENTION,
            *(self._q, k, v, k_scale, v_scale),
            *(mask.bounds, mask.span, mask.dense, tiles, key_mask, out_scale, sinks, centre),
            *(groups, short_tiles),
            softcap=spec.softcap,
            scale=spec.scale,
            causal=spec.mask.causal,
            heads_first=spec.epilogue.quant is None and is_heads_first(self.out),
            **route,
        )
        out = builder.item(node, 0)
        if spec.epilogue.quant:
            out = builder.permute(out, [0, 2, 1, 3])
        return out, builder.item(node, 1)

    def leave_alone(self) -> torch.dtype:
        remove_marker(self._node)
        return super().leave_alone()


def _summary(builder: Builder, mask: fx.Node, spec: AttentionSpec) -> tuple[fx.Node, fx.Node]:
    tiling = prefill_tiling(spec)
    summary = builder.call(SUMMARIZE_MASK, mask, tiling.rows, tiling.keys)
    return builder.item(summary, 0), builder.item(summary, 1)


def _extents(mask: fx.Node | None, extents: Extents) -> Extents:
    """In the mask's own terms: its sizes equal attention's, but their symbols may differ."""
    own = ((1,) * 4 + (shape(mask) if mask else ()))[-4:]
    return tuple(extent if size == 1 else size for size, extent in zip(own, extents, strict=True))
