"""Copies flex_attention's mask_mod into the graph, as a tensor over all positions.

A mask_mod is traced on 0-d tensors. Here each of those has four dimensions, even a constant, as
torch promotes dtypes differently between a 0-d tensor and a larger one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fa_fused.graph.builder import Builder
from fa_fused.graph.layout import ONE
from fa_fused.graph.nodes import (
    CONVERT,
    NoMatch,
    aten,
    dtype,
    is_tensor,
    is_view,
    op_name,
    shape,
    source,
    value,
)
from fa_fused.graph.vocabulary import known_op
from fa_fused.match.flex import BlockMask, result_of

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_FILLS = (aten.full.default, aten.scalar_tensor.default)


class _Row(NamedTuple):
    """``table[b]`` in ``table[b][q]``, which waits for its other indices."""

    table: fx.Node
    indices: tuple[fx.Node, ...]


def inline_mask_mod(builder: Builder, mask: BlockMask, positions: Sequence[fx.Node]) -> fx.Node:
    """A bool tensor that broadcasts to ``[batch, heads, queries, keys]``, as ``positions`` do."""
    inputs = mask.mask_mod.find_nodes(op="placeholder")
    if len(inputs) != len(positions) + len(mask.captures):
        raise NoMatch("the mask_mod has inputs that the call does not name")
    inliner = _Inliner(builder, positions, dict(zip(inputs, (*positions, *mask.captures))))  # noqa: B905
    inliner.varying.update(inputs[: len(positions)])
    for node in mask.mask_mod.nodes:
        if node.op not in ("placeholder", "output"):
            inliner.add(node)
    return builder.cast(inliner.element(result_of(mask.mask_mod)), torch.bool)


class _Inliner:
    def __init__(
        self, builder: Builder, positions: Sequence[fx.Node], copies: dict[fx.Node, Any]
    ) -> None:
        self._builder, self._positions, self._copies = builder, positions, copies
        self._device = value(positions[0]).device
        self.varying: set[fx.Node] = set()  # those that depend on a position

    def add(self, node: fx.Node) -> None:
        if self.varying.isdisjoint(node.all_input_nodes):
            self._copies[node] = self._unchanged(node)
            return
        self.varying.add(node)
        if node.target is aten.index.Tensor:
            self._copies[node] = self._lookup(node)
        elif is_view(node) and not shape(node):
            self._copies[node] = self.element(source(node))
        elif _is_pointwise(node):
            self._copies[node] = self._pointwise(node)
        else:
            raise _unsupported(node)

    def element(self, node: fx.Node) -> Any:
        """The copy of a number, or of a 0-d tensor in four dimensions."""
        copy = self._copies[node]
        if not is_tensor(node):
            return copy
        if shape(node):
            raise NoMatch("the mask_mod computes with a whole tensor at each position")
        if node in self.varying:
            return copy
        if value(copy).device != self._device:  # a CPU scalar may meet a GPU tensor
            copy = self._builder.call(torch.ops.prims.device_put.default, copy, self._device)
        return self._builder.reshape(copy, [ONE] * 4)

    def _unchanged(self, node: fx.Node) -> Any:
        is_size = isinstance(node.meta.get("val"), torch.SymInt) and not op_name(node)
        is_part = known_op(node) in ("select", "slice") or node.target is aten.index.Tensor
        is_known = is_size or is_part or node.target in (*_FILLS, aten.sym_size.int)
        if not (is_known or is_view(node) or _is_pointwise(node)):
            raise _unsupported(node)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._copies.__getitem__)
        return self._builder.call(node.target, *args, **kwargs)  # type: ignore[arg-type]

    def _pointwise(self, node: fx.Node) -> fx.Node:
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.element)
        is_symbolic = not all(map(is_tensor, node.all_input_nodes))
        if known_op(node) in _COMPARISONS and is_symbolic and dtype(args[0]) == torch.int32:
            # The stock kernel does not cut a symbolic integer to 32 bits, as an aten op would.
            args = self._builder.cast(args[0], torch.int64), args[1]
        copy = self._builder.call(node.target, *args, **kwargs)  # type: ignore[arg-type]
        if dtype(copy) != dtype(node):
            raise _unsupported(node)
        return copy

    def _lookup(self, node: fx.Node) -> fx.Node | _Row:
        indices: Any = node.args[1]
        table = self._copies[source(node)]
        if not all(is_tensor(i) and dtype(i) in (torch.int32, torch.int64) for i in indices):
            raise _unsupported(node)
        table, earlier = table if isinstance(table, _Row) else (table, ())
        row = _Row(table, (*earlier, *map(self.element, indices)))
        if shape(node):
            return row
        safe = [self._within(i, n) for i, n in zip(row.indices, shape(table), strict=True)]
        return self._builder.call(aten.index.Tensor, table, safe)

    def _within(self, index: fx.Node, size: Any) -> fx.Node:
        """The stock kernel only asks about partial blocks. Elsewhere an index may be anything."""
        builder = self._builder
        if index in self._positions and all((size - n).is_nonnegative for n in shape(index)):
            return index
        lowest, highest = (
            builder.full([], builder.size(edge), dtype(index), self._device)
            for edge in (-size, size - 1)
        )
        index = builder.call(aten.maximum.default, index, lowest)
        return builder.call(aten.minimum.default, index, highest)


def _is_pointwise(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    is_arithmetic = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    is_division = node.target is aten.floor_divide.default  # torch does not tag it
    return bool(op_name(node)) and (is_arithmetic or is_division or node.target is CONVERT)


def _unsupported(node: fx.Node) -> NoMatch:
    what = "a tensor that it makes itself" if node.op == "get_attr" else node.target
    return NoMatch(f"the mask_mod uses {what}, which is not supported")
