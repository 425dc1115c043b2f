"""Attention over dense K and V."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx

from fa_fused.common import torch_private
from fa_fused.graph import layout as layouts
from fa_fused.graph.builder import Builder, is_heads_first
from fa_fused.graph.nodes import NoMatch, aten, dtype, is_fp8_cast, known_size, shape, value
from fa_fused.match.attention import check_attention, read_attention, remove_marker
from fa_fused.match.key_value import are_alike, fp8_cache, without_repeats
from fa_fused.match.mask import MaskProver
from fa_fused.passes.sites.base import Candidate
from fa_fused.passes.sites.mask_inputs import MaskInputs, MaskWriter
from fa_kernels.attention.mask import GROUP_KEYS, SUMMARIZE_MASK
from fa_kernels.attention.op import ATTENTION, ATTENTION_WITH_LSE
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
        self.has_partial_output = self._attention.lse is not None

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
        q, k, v = (builder.cast(x, model_dtype) for x in self._operands(builder))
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

        self._mask = mask = self._mask_inputs(builder, (batch, heads, q_len, kv_len))
        self.mask = str(mask)
        spec = AttentionSpec(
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
            mask=Mask(mask.causal, bool(mask.bounds), mask.kind, has_blocks=bool(mask.blocks)),
            epilogue=Epilogue(quant, returns_lse=attention.lse is not None),
            softcap=attention.softcap,
            has_sinks=attention.sinks is not None,
        )
        # Keys that are only rounded through FP8 lie in no cache, so prefill loses nothing.
        if self._caches and not spec.is_decode and all(is_fp8_cast(x.codes) for x in self._caches):
            return dataclasses.replace(spec, kv=KV("dense", model_dtype, spec.kv.length))
        return spec

    def _operands(self, builder: Builder) -> tuple[fx.Node, ...]:
        """Q, K and V as ``[batch, heads, tokens, dim]``."""
        return self._attention.q, self._attention.k, self._attention.v

    def _mask_inputs(self, builder: Builder, extents: Extents) -> MaskInputs:
        attention, model_dtype, mask = self._attention, dtype(self.out), self._attention.mask
        is_autocast = any(dtype(x) != model_dtype for x in (attention.q, attention.k, attention.v))
        if mask is not None and is_autocast and dtype(mask).is_floating_point:
            mask = builder.cast(mask, model_dtype)  # which makes -inf of float32's lowest
        prover = self._prover_for(_extents(mask, extents))
        proven = prover.read(mask, attention.causal)
        return MaskWriter(builder, prover, value(self.out).device).inputs(proven)

    def _is_heads_first(self) -> bool:
        return is_heads_first(self.out)

    def build(
        self, builder: Builder, spec: AttentionSpec, out_scale: fx.Node | None, **route: Any
    ) -> tuple[fx.Node, fx.Node]:
        k, k_scale, v, v_scale, centre = self._k, None, self._v, None, None
        if self._caches and spec.has_fp8_kv:
            (k, k_scale, centre, _), (v, v_scale, _, _) = self._caches
        sinks = self._attention.sinks and builder.cast(self._attention.sinks, torch.float32)
        mask, tiles, key_mask, short_tiles = self._mask, None, self._mask.key_mask, None
        if mask.dense is not None:
            tiles, key_mask = _summary(builder, mask.dense, spec)
            if route.get("by_size") and spec.quantizes_query:
                short = dataclasses.replace(spec, query_dtype=spec.dtype)
                short_tiles = _summary(builder, mask.dense, short)[0]
        # To put K's centre back into the log-sum-exp, a kernel finds it from the query's range.
        groups, grouping_mask = None, None if spec.epilogue.returns_lse else mask.dense
        if spec.quantizes_keys and spec.centres_keys and (mask.bounds or grouping_mask):
            lengths = builder.sizes([shape(self._q)[2], shape(k)[2]])
            groups = builder.call(GROUP_KEYS, mask.bounds, grouping_mask, *lengths, mask.causal)
        node = builder.call_anew(
            ATTENTION_WITH_LSE if spec.epilogue.returns_lse else ATTENTION,
            *(self._q, k, v, k_scale, v_scale),
            *(mask.bounds, mask.span, mask.dense, tiles, key_mask, out_scale, sinks, centre),
            *(groups, short_tiles, mask.blocks, mask.block_bounds),
            softcap=spec.softcap,
            scale=spec.scale,
            causal=spec.mask.causal,
            heads_first=spec.epilogue.quant is None and self._is_heads_first(),
            **route,
        )
        out = builder.item(node, 0)
        if spec.epilogue.quant:
            out = builder.permute(out, [0, 2, 1, 3])
        return out, builder.item(node, 1)

    def other_results(self, builder: Builder, node: fx.Node) -> dict[fx.Node, fx.Node]:
        if (wanted := self._attention.lse) is None:
            return {}
        lse = builder.item(node, 2)
        if wanted.of_nothing != -math.inf and (self._mask.bounds or self._mask.dense):
            sees_nothing = builder.call(aten.eq.Scalar, lse, -math.inf)
            lse = builder.where(sees_nothing, wanted.of_nothing, lse)
        if wanted.factor != 1:
            lse = builder.call(aten.mul.Tensor, lse, wanted.factor)
        if wanted.multiple == 1:
            lse = builder.reshape(lse, shape(wanted.node))
        elif (rows := shape(lse)[2]) != shape(wanted.node)[2]:
            below = builder.size(-rows)
            spare = (
                below % wanted.multiple
                if isinstance(below, int)
                else builder.call(operator.mod, below, wanted.multiple)
            )
            lse = builder.call(aten.constant_pad_nd.default, lse, [0, spare], math.inf)
        return {wanted.node: builder.cast(lse, dtype(wanted.node))}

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
