"""Builds the small tensors that tell an attention node about a proven mask."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import sympy
import torch
from torch import fx

from fa_fused.graph.builder import Builder
from fa_fused.graph.layout import ONE
from fa_fused.graph.nodes import NoMatch, aten, dtype, is_tensor, shape, value
from fa_fused.match.indexing import AXES, BATCH, KEY, QUERY, Element, axis_and_offset
from fa_fused.match.integers import wrapped
from fa_fused.match.mask import Flags, Mask, MaskProver
from fa_kernels.attention.spec import MaskKind, mask_kind_of

NO_END = 2**31 - 1
# Both fit int32, as Inductor computes in it whatever comes from positions alone.
_FAR, _NEAR = 2**30, 3 * 2**28
_FEW_QUERIES = 128  # a mask with so few rows takes about as much memory as K


class MaskInputs(NamedTuple):
    """As in `DenseInputs`."""

    causal: bool
    bounds: fx.Node | None
    span: fx.Node | None
    dense: fx.Node | None
    blocks: fx.Node | None = None
    block_bounds: fx.Node | None = None
    key_mask: fx.Node | None = None  # only beside ``blocks``: a dense mask gets it from its summary

    @property
    def kind(self) -> MaskKind | None:
        if self.dense is None:
            return None
        return mask_kind_of(dtype(self.dense), shape(self.dense)[1:3] != (1, 1))

    def __str__(self) -> str:
        dense = {"keys": "padding", "bool": "dense", "bias": "additive", None: None}[self.kind]
        parts = (
            self.causal and "causal",
            self.bounds and "ranges",
            self.blocks and "blocks",
            dense,
        )
        return " + ".join(part for part in parts if part) or "none"


class MaskWriter:
    """Every tensor here is 4-D, with size 1 along the axes that it does not vary with."""

    def __init__(self, builder: Builder, prover: MaskProver, device: torch.device) -> None:
        self._builder, self._prover, self._device = builder, prover, device

    def inputs(self, mask: Mask) -> MaskInputs:
        call = self._builder.call
        if mask.bias is not None:
            bias = self._over_all_keys(self._window(mask.bias))
            if mask.causal:
                queries = self._prover.extents[QUERY]
                if shape(bias)[2] == 1 and not (queries.is_Integer and queries <= _FEW_QUERIES):
                    raise NoMatch(
                        "is_causal with a bias for each key would need an S x S mask; pass one mask"
                    )
                # Which entries a bias hides depends on its row's maximum among the visible keys.
                visible = call(aten.le.Tensor, self.positions(KEY), self.positions(QUERY))
                hidden = self._builder.full([], -math.inf, dtype(bias), self._device)
                bias = call(aten.where.self, visible, bias, hidden)
            return MaskInputs(False, None, None, bias)

        if (pairs := self._given_ranges(mask)) is not None:
            by_query = self._builder.reshape(pairs, (shape(pairs)[0], ONE, 2 * ONE))
            return MaskInputs(mask.causal, by_query, pairs, None)
        edges, dense = self.parts(mask)
        bounds, span = self._bounds(*edges) if edges else (None, None)
        return MaskInputs(mask.causal, bounds, span, dense)

    def parts(self, mask: Mask) -> tuple[tuple[fx.Node, fx.Node] | None, fx.Node | None]:
        """Each query's first key and end, and the flags for the keys. ``causal`` is in neither."""
        call = self._builder.call
        larger = functools.partial(call, aten.maximum.default)
        firsts = [self._linear(edge) for edge in mask.firsts]
        ends = [self._linear(edge) for edge in mask.ends]
        ends += [functools.reduce(larger, map(self._linear, each)) for each in mask.alternatives]
        for ids in mask.segments:
            firsts.append(self._search(ids, right=False))
            ends.append(self._search(ids, right=True))
        by_key = []
        for flags in map(self._flags, mask.flags):
            if shape(flags)[1] == shape(flags)[3] == 1:  # it hides whole rows
                ends.append(call(aten.where.self, flags, self._fill(NO_END), self._fill(0)))
            else:
                by_key.append(flags)
        dense = None
        if by_key:
            both = functools.partial(call, aten.bitwise_and.Tensor)
            dense = self._over_all_keys(functools.reduce(both, by_key))
        if not (firsts or ends):
            return None, dense
        smaller = functools.partial(call, aten.minimum.default)
        zero, no_end = self._fill(0), self._fill(NO_END)
        first = smaller(functools.reduce(larger, firsts, zero), no_end) if firsts else zero
        end = larger(functools.reduce(smaller, ends, no_end), zero) if ends else no_end
        return (first, end), dense

    def _given_ranges(self, mask: Mask) -> fx.Node | None:
        """An int32 ``[batch, 2]`` whose columns are the mask's two edges. It saves a launch."""
        has_more = mask.alternatives or mask.segments or mask.flags
        if len(mask.firsts) != 1 or len(mask.ends) != 1 or has_more:
            return None
        first, end = (self._prover.leaves.get(edge) for edge in (*mask.firsts, *mask.ends))
        if not (first and end and is_tensor(pairs := first.node) and end.node is pairs):
            return None
        batch = self._prover.extents[BATCH]
        row = 0 if batch == 1 else BATCH
        is_pairs = shape(pairs) == (batch, 2) and (first.at, end.at) == ((row, 0), (row, 1))
        is_ready = dtype(pairs) == torch.int32 and value(pairs).device == self._device
        return pairs if is_pairs and is_ready else None

    def _bounds(self, first: fx.Node, end: fx.Node) -> tuple[fx.Node, fx.Node]:
        builder, call = self._builder, self._builder.call
        sizes = [b if a == 1 else a for a, b in zip(shape(first), shape(end), strict=True)]
        edges = [builder.expand(edge, sizes) for edge in (first, end)]
        # Cast last: Inductor drops a cast of index arithmetic, and then fails to reduce in int32.
        extremes = [
            builder.cast(call(extreme, edge, [1, 2]), torch.int32)
            for extreme, edge in zip((aten.amin.default, aten.amax.default), edges, strict=True)
        ]
        both = call(aten.cat.default, [builder.cast(edge, torch.int32) for edge in edges], 3)
        bounds = builder.reshape(both, (sizes[0], sizes[2], 2 * ONE))
        return bounds, call(aten.cat.default, extremes, 1)

    def _fill(self, number: int | fx.Node) -> fx.Node:
        return self._builder.full([1, 1, 1, 1], number, torch.int64, self._device)

    def positions(self, axis: sympy.Symbol, kind: torch.dtype = torch.int64) -> fx.Node:
        extent = self._prover.extents[axis]
        positions = self._builder.arange(self._builder.size(extent), kind, self._device)
        return self._builder.reshape(positions, [extent if a is axis else ONE for a in AXES])

    def _linear(self, edge: sympy.Expr) -> fx.Node:
        """``edge``. One that lies far outside the keys only keeps its sign, so it cannot wrap."""
        builder, call, prover = self._builder, self._builder.call, self._prover
        leaves = prover.leaves_of(edge)
        terms = [(self.positions(x), edge.coeff(x)) for x in (BATCH, QUERY) if edge.has(x)]
        terms += [(self._leaf(prover.leaves[leaf]), edge.coeff(leaf)) for leaf in leaves]
        rest = edge.subs(dict.fromkeys((BATCH, QUERY, *leaves), 0))
        has_int64_leaf = any(
            dtype(leaf) == torch.int64 for leaf, _ in terms[len(terms) - len(leaves) :]
        )
        if prover.reach(edge) <= _NEAR and not (has_int64_leaf and len(leaves) > 1):
            if has_int64_leaf:  # once it is far, the rest cannot bring the edge back to a key
                leaf, weight = terms.pop()
                leaf = call(aten.clamp_max.default, call(aten.clamp_min.default, leaf, -_FAR), _FAR)
                terms.append((leaf, weight))
            return self._sum(terms, builder.size(rest), torch.int64)
        # Large terms may cancel. int64 has the sum right if it is small, and float64 tells that.
        number, sizes = rest.as_coeff_Add()
        terms += [(self._fill(builder.size(sizes)), ONE)] * (sizes != 0)
        # An op that Inductor does not fold into its int32 index arithmetic.
        unfolded = functools.partial(call, aten.bitwise_or.Tensor, self._fill(0))
        terms = [(unfolded(term), weight) for term, weight in terms]
        exact = self._sum(terms, wrapped(int(number)), torch.int64)
        rough = self._sum(terms, float(number), torch.float64)
        for is_beyond, far in ((aten.gt.Scalar, _FAR), (aten.lt.Scalar, -_FAR)):
            exact = call(aten.where.self, call(is_beyond, rough, far), self._fill(far), exact)
        return exact

    def _sum(
        self, terms: list[tuple[fx.Node, sympy.Expr]], number: float | fx.Node, kind: torch.dtype
    ) -> fx.Node:
        builder, total = self._builder, None
        for term, weight in terms:
            term = builder.cast(term, kind)
            if weight != 1:
                term = builder.call(aten.mul.Tensor, term, builder.size(weight))
            total = term if total is None else builder.call(aten.add.Tensor, total, term)
        if total is None:
            return builder.full([1, 1, 1, 1], number, kind, self._device)
        return total if number == 0 else builder.call(aten.add.Tensor, total, number)

    def _leaf(self, element: Element) -> fx.Node:
        return self._window(element) if is_tensor(element.node) else self._fill(element.node)

    def _search(self, ids: Element, right: bool) -> fx.Node:
        row = self._window(ids)
        found = self._builder.call(aten.searchsorted.Tensor, row, row, right=right)
        return self._builder.permute(found, [0, 1, 3, 2])

    def _flags(self, flags: Flags) -> fx.Node:
        tensor = self._window(flags.element)
        return self._builder.call(aten.logical_not.default, tensor) if flags.negated else tensor

    def _over_all_keys(self, tensor: fx.Node) -> fx.Node:
        return self._builder.expand(tensor, (*shape(tensor)[:3], self._prover.extents[KEY]))

    def _window(self, element: Element) -> fx.Node:
        builder, extents = self._builder, self._prover.extents
        node, index = element
        axes = []
        for dim, entry in enumerate(index):
            axis, offset = axis_and_offset(entry)
            axes.append(axis)
            if (extent := extents.get(axis, ONE)) != shape(node)[dim]:
                edges = builder.sizes([offset, sympy.expand(offset + extent)])
                node = builder.call(aten.slice.Tensor, node, dim, *edges)
        varying = [dim for axis in AXES for dim, found in enumerate(axes) if found == axis]
        if varying != sorted(varying):
            node = builder.permute(node, varying + [d for d, a in enumerate(axes) if a is None])
        if value(node).device != self._device:  # a CPU scalar may meet a GPU tensor
            node = builder.call(torch.ops.prims.device_put.default, node, self._device)
        return builder.reshape(node, [extents[axis] if axis in axes else ONE for axis in AXES])
