"""Ranges of keys as int64 pairs ``(-first, end)``, in the last dimension of a tensor.

In that form the hull of several ranges is their maximum, so Inductor finds both of its edges in
one launch.
"""

from __future__ import annotations

import torch
from torch import fx

from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import aten, value
from fa_fused.passes.sites.mask_inputs import NO_END


def signed_ranges(builder: Builder, first: fx.Node, end: fx.Node) -> fx.Node:
    """``first`` and ``end`` broadcast against the pair. An empty range widens no hull."""
    is_first = _is_first(builder, first)
    pairs = builder.where(is_first, builder.call(aten.neg.default, first), end)
    nothing = builder.where(is_first, -NO_END, 0)
    return builder.where(builder.call(aten.lt.Tensor, first, end), pairs, nothing)


def as_bounds(builder: Builder, ranges: fx.Node) -> fx.Node:
    """As the kernels take them: int32 pairs ``(first, end)``."""
    negated = builder.call(aten.neg.default, ranges)
    return builder.cast(builder.where(_is_first(builder, ranges), negated, ranges), torch.int32)


def bounds_and_span(builder: Builder, ranges: fx.Node) -> tuple[fx.Node, fx.Node]:
    """Of ranges that are ``[batch, queries, 2]``."""
    hull = builder.call(aten.amax.default, ranges, [1])
    return as_bounds(builder, ranges), as_bounds(builder, hull)


def _is_first(builder: Builder, like: fx.Node) -> fx.Node:
    return builder.call(aten.eq.Scalar, builder.arange(2, torch.int64, value(like).device), 0)
