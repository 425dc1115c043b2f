"""Attention over packed sequences, as one dense sequence in which each query has a range."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fa_fused.common import torch_private
from fa_fused.graph import fusability
from fa_fused.graph import layout as layouts
from fa_fused.graph.builder import Builder
from fa_fused.graph.layout import ONE
from fa_fused.graph.nodes import aten, dtype, shape, value
from fa_fused.match.varlen import Sequences, read_sequences
from fa_fused.passes.sites.dense import Extents
from fa_fused.passes.sites.mask_inputs import MaskInputs
from fa_fused.passes.sites.optional import OptionalCandidate
from fa_fused.passes.sites.ranges import bounds_and_span, signed_ranges
from fa_kernels.attention.spec import AttentionSpec


class VarlenCandidate(OptionalCandidate):
    def output_layout(self) -> tuple[layouts.Layout, int]:
        attention = self._attention
        for tensor in (attention.q, attention.k, attention.v, self.out):
            for size in value(tensor).shape[-2:]:
                torch_private.specialize(size)
        self._sequences = read_sequences(self._node, attention)
        self._visible_keys = _visible_keys(self._sequences)
        _, heads, dim = shape(self.out)
        return layouts.row_major(shape(self.out)), int(heads * dim)

    def _operands(self, builder: Builder) -> tuple[fx.Node, ...]:
        batched = (builder.reshape(x, (ONE, *shape(x))) for x in super()._operands(builder))
        return tuple(builder.permute(x, [0, 2, 1, 3]) for x in batched)

    def _mask_inputs(self, builder: Builder, extents: Extents) -> MaskInputs:
        ranges = _ranges(builder, self._sequences, extents)
        return MaskInputs(False, *bounds_and_span(builder, ranges), None)

    def _is_heads_first(self) -> bool:
        return False

    def build(
        self, builder: Builder, spec: AttentionSpec, out_scale: fx.Node | None, **route: Any
    ) -> tuple[fx.Node, fx.Node]:
        out, scales = super().build(builder, spec, out_scale, **route)
        by_token = out if spec.epilogue.quant else builder.permute(out, [0, 2, 1, 3])
        return builder.reshape(by_token, shape(self.out)), scales


def _visible_keys(sequences: Sequences) -> int | None:
    _, _, left, right, longest = sequences
    limits = [] if longest is None else [longest // 2 if right == 0 else longest]
    limits += [] if left is None or right is None else [left + right + 1]
    return min(limits, default=None)


def _ranges(builder: Builder, sequences: Sequences, extents: Extents) -> fx.Node:
    """``[1, tokens, 2]``. A token outside all sequences sees nothing."""
    call, (query_starts, key_starts, left, right, _) = builder.call, sequences
    tokens, device = extents[2], value(query_starts).device
    # Inductor's search ignores where a view starts in its buffer, so a view is copied first.
    is_view = fusability.is_free(query_starts)
    starts = builder.cast(query_starts, torch.int64) if is_view else query_starts
    # Both edges search for themselves. With equal shapes, Inductor makes one launch of it all.
    query = builder.arange(builder.size(tokens), dtype(starts), device)
    query = builder.expand(builder.reshape(query, (ONE, tokens, ONE)), (ONE, tokens, 2 * ONE))
    query = call(aten.clone.default, query, memory_format=torch.contiguous_format)
    found = call(aten.searchsorted.Tensor, starts, query, right=True)
    count = builder.full([], builder.size(shape(starts)[0] - 1), torch.int64, device)
    after = call(aten.minimum.default, call(aten.clamp_min.default, found, 1), count)

    def entry(table: fx.Node, index: fx.Node) -> fx.Node:
        return builder.cast(call(aten.index.Tensor, table, [index]), torch.int64)

    first, end = entry(key_starts, call(aten.sub.Tensor, after, 1)), entry(key_starts, after)
    diagonal = call(aten.add.Tensor, call(aten.sub.Tensor, end, entry(starts, after)), query)
    if left is not None:
        first = call(aten.maximum.default, first, call(aten.sub.Tensor, diagonal, left))
    if right is not None:
        end = call(aten.minimum.default, end, call(aten.add.Tensor, diagonal, right + 1))
    return signed_ranges(builder, first, builder.where(call(aten.eq.Tensor, found, after), end, 0))
