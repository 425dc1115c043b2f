"""Turns the lists of a BlockMask into what an attention node reads."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import sympy
import torch
from torch import fx

from fa_fused.graph.builder import Builder
from fa_fused.graph.frame import product
from fa_fused.graph.nodes import aten, shape, value
from fa_fused.match.flex import BlockList, BlockMask
from fa_fused.passes.sites.dense import Extents
from fa_fused.passes.sites.mask_inputs import MaskInputs
from fa_fused.passes.sites.ranges import as_bounds, bounds_and_span, signed_ranges
from fa_kernels.attention.spec import FULL_BLOCK, MASK_BLOCK, PARTIAL_BLOCK

# Up to this many elements, a step takes less time than one more launch would.
_CHEAPER_THAN_A_LAUNCH = 2**22


class BlockWriter:
    def __init__(self, builder: Builder, mask: BlockMask, extents: Extents) -> None:
        self._builder, self._mask, self._extents = builder, mask, extents
        self._device = value(mask.partial.indices).device

    def dense(self, allowed: fx.Node) -> fx.Node:
        """The exact bool mask, given where mask_mod holds."""
        call, states = self._builder.call, self._states(1)
        is_partial, is_full = (call(aten.eq.Scalar, states, x) for x in (PARTIAL_BLOCK, FULL_BLOCK))
        in_partial = call(aten.bitwise_and.Tensor, is_partial, allowed)
        return call(aten.bitwise_or.Tensor, is_full, in_partial)

    def blocks(self, edges: tuple[fx.Node, fx.Node] | None) -> MaskInputs:
        """``edges`` are the first key and the end of what mask_mod allows, if it has any."""
        builder, blocks = self._builder, self._states(MASK_BLOCK)
        inputs = MaskInputs(False, None, None, None, blocks, key_mask=self._listed_keys(blocks))
        if edges is None:
            return inputs
        ranges = signed_ranges(builder, *(builder.call(aten.select.int, x, 1, 0) for x in edges))
        hull = ranges
        if self._mask.full is not None:
            hull = builder.call(aten.maximum.default, ranges, self._hull_of_full(blocks))
        bounds, span = bounds_and_span(builder, hull)
        return inputs._replace(bounds=bounds, span=span, block_bounds=as_bounds(builder, ranges))

    def _states(self, tile: int) -> fx.Node:
        """uint8 ``[batch or 1, heads or 1, tiles of queries, tiles of keys]``."""
        mask, call = self._mask, self._builder.call
        lists = [(mask.partial, PARTIAL_BLOCK), *([(mask.full, FULL_BLOCK)] if mask.full else [])]
        columns = self._count(self._extents[3], mask.keys)
        sizes = [*shape(mask.partial.indices), self._extents[3] / mask.keys]
        is_alike = all(shape(each.indices) == shape(mask.partial.indices) for each, _ in lists)
        if is_alike and _is_cheap(sizes):
            return self._spread(self._compared(lists, columns), tile)
        states = (self._spread(self._scattered(*each, columns), tile) for each in lists)
        return functools.reduce(functools.partial(call, aten.maximum.default), states)

    def _compared(self, lists: list[tuple[BlockList, int]], columns: int | fx.Node) -> fx.Node:
        """Each block looks for itself in all slots of its row. That takes one launch."""
        builder, call = self._builder, self._builder.call
        column = call(aten.unsqueeze.default, self._arange(columns), 1)
        states: fx.Node | int = 0
        for each, state in lists:
            slots = call(aten.unsqueeze.default, self._live_indices(each), 3)
            states = builder.where(call(aten.eq.Tensor, slots, column), state, states)
        return builder.cast(call(aten.amax.default, states, [4]), torch.uint8)

    def _scattered(self, blocks: BlockList, state: int, columns: int | fx.Node) -> fx.Node:
        """One more column takes the slots that name no block."""
        builder, call = self._builder, self._builder.call
        index, spare = (
            self._live_indices(blocks),
            builder.full([], columns, torch.int64, self._device),
        )
        index = builder.where(call(aten.lt.Scalar, index, 0), spare, index)
        index = call(aten.minimum.default, index, spare)
        sizes = [*builder.sizes(shape(index)[:3]), self._apply(operator.add, columns, 1)]
        hidden = builder.full(sizes, 0, torch.uint8, self._device)
        return call(aten.scatter.value, hidden, 3, index, state)

    def _live_indices(self, blocks: BlockList) -> fx.Node:
        """With -1 in the slots past a row's count."""
        builder = self._builder
        slot = self._arange(builder.size(shape(blocks.indices)[3]))
        counts = builder.call(aten.unsqueeze.default, blocks.counts, 3)
        is_live = builder.call(aten.lt.Tensor, slot, counts)
        return builder.where(is_live, builder.cast(blocks.indices, torch.int64), -1)

    def _spread(self, states: fx.Node, tile: int) -> fx.Node:
        """From the BlockMask's own blocks to square ones of ``tile`` that cover the call."""
        builder, own = self._builder, shape(states)
        counts = [self._count(extent, tile) for extent in self._extents[2:]]
        steps = self._mask.rows // tile, self._mask.keys // tile
        fits = all(n in (1, extent) for n, extent in zip(own[:2], self._extents, strict=False))
        if fits and steps == (1, 1) and list(own[2:]) == counts:
            return states
        indices = []
        for size, extent in zip(own[:2], self._extents, strict=False):
            index = self._arange(1 if size == 1 else builder.size(extent))
            if size not in (1, extent):  # the stock kernel repeats the lists
                index = builder.call(aten.remainder.Scalar, index, builder.size(size))
            indices.append(index)
        indices += [self._blocks_of(n, step) for n, step in zip(counts, steps, strict=True)]
        for dim in range(3):
            indices[: dim + 1] = (
                builder.call(aten.unsqueeze.default, x, -1) for x in indices[: dim + 1]
            )
        return builder.call(aten.index.Tensor, states, indices)

    def _listed_keys(self, blocks: fx.Node) -> fx.Node:
        """bool ``[batch or 1, keys]``: those in a block that some row lists."""
        builder, call = self._builder, self._builder.call
        of_key = self._blocks_of(builder.size(self._extents[3]), MASK_BLOCK)
        states = builder.cast(blocks, torch.int32)
        if _is_cheap([*shape(blocks)[:3], self._extents[3]]):
            by_key = call(aten.index.Tensor, states, [None, None, None, of_key])
            most = call(aten.amax.default, by_key, [1, 2])
        else:
            most = call(aten.index.Tensor, call(aten.amax.default, states, [1, 2]), [None, of_key])
        return call(aten.gt.Scalar, most, 0)

    def _hull_of_full(self, blocks: fx.Node) -> fx.Node:
        """For each query, the signed range around the full blocks of its row, over all heads."""
        builder, call = self._builder, self._builder.call
        column = call(
            aten.unsqueeze.default, self._arange(self._count(self._extents[3], MASK_BLOCK)), 1
        )
        first = call(aten.mul.Tensor, column, MASK_BLOCK)
        is_full = call(aten.eq.Scalar, call(aten.unsqueeze.default, blocks, 4), FULL_BLOCK)
        end = builder.where(is_full, call(aten.add.Tensor, first, MASK_BLOCK), 0)
        by_row = call(aten.amax.default, signed_ranges(builder, first, end), [1, 3])
        of_query = self._blocks_of(builder.size(self._extents[2]), MASK_BLOCK)
        return call(aten.index.Tensor, by_row, [None, of_query])

    def _blocks_of(self, count: int | fx.Node, step: int) -> fx.Node:
        """``arange(count) // step``."""
        index = self._arange(count)
        if step == 1:
            return index
        if self._device.type == "cpu":
            # Inductor's C++ splits a loop at a division of its index, and drops the remainder.
            index = self._builder.call(aten.bitwise_or.Scalar, index, 0)
        return self._builder.call(aten.div.Tensor_mode, index, step, rounding_mode="floor")

    def _arange(self, count: int | fx.Node) -> fx.Node:
        return self._builder.arange(count, torch.int64, self._device)

    def _count(self, extent: sympy.Expr, step: int) -> int | fx.Node:
        """How many blocks of ``step`` cover ``extent``."""
        padded = self._builder.size(extent + step - 1)
        return padded if step == 1 else self._apply(operator.floordiv, padded, step)

    def _apply(self, op: Callable[[int, int], int], a: int | fx.Node, b: int) -> int | fx.Node:
        return op(a, b) if isinstance(a, int) else self._builder.call(op, a, b)


def _is_cheap(sizes: list[sympy.Expr]) -> bool:
    elements = product(sizes)
    return elements.is_number and bool(elements <= _CHEAPER_THAN_A_LAUNCH)
