"""Views the operands of a quant as the rows that its kernels read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import sympy
from torch import fx

from fa_fused.common import torch_private
from fa_fused.graph.builder import Builder
from fa_fused.graph.frame import Sizes, product
from fa_fused.graph.nodes import keeps_order, shape, source, value
from fa_kernels.quant.spec import PREFIX_STEP


def as_rows(builder: Builder, x: fx.Node, width: int | None = None) -> fx.Node:
    size = shape(x)[-1] if width is None else sympy.Integer(width)
    return builder.reshape(x, [sympy.prod(shape(x)) / size, size])


def as_runs(builder: Builder, x: fx.Node) -> fx.Node:
    is_one_run = all(size == 1 for size in shape(x)[:-1])
    return builder.reshape(x, shape(x)[-1:]) if is_one_run else as_rows(builder, x)


def is_dense_view(rows: fx.Node, x: fx.Node) -> bool:
    return torch_private.share_memory(value(rows), value(x)) and value(rows).stride(-1) == 1


def in_place(
    builder: Builder, operands: Sequence[fx.Node], width: int, may_chunk: bool
) -> list[fx.Node] | None:
    """Views of where the operands lie before any reshape copies them, or None if there are none.

    ``may_chunk``: a row may lie in chunks, such as one for each head.
    """
    stored = [_before_reshapes(x) for x in operands]
    shapes: list[Sizes] = [(sympy.prod(shape(operands[0])) / width, sympy.Integer(width))]
    shapes += [sizes for x in stored if may_chunk for sizes in _in_chunks(shape(x), width)]
    for sizes in shapes:
        views = [builder.reshape(x, sizes) for x in stored]
        if all(map(is_dense_view, views, stored)):
            return views
    return None


def _before_reshapes(operand: fx.Node) -> fx.Node:
    """It stops at a copy that others read too, which is made in any case."""
    node = operand
    while keeps_order(node) and (node is operand or len(node.users) == 1):
        node = source(node)
    return node


def _in_chunks(sizes: Sizes, width: int) -> Iterator[Sizes]:
    """As ``[outer, inner, chunks, dim]``, of which the last two are a row."""
    if sizes and sizes[-1].is_Integer and sizes[-1] % PREFIX_STEP == 0:
        for first in (n for n in range(1, len(sizes)) if product(sizes[n:]) == width):
            yield product(sizes[: first - 1]), sizes[first - 1], width / sizes[-1], sizes[-1]
