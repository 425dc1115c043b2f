"""Views the tensors of attention of any rank as ``[batch, heads, rows, columns]``."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import sympy
from torch import fx

from fa_fused.graph.builder import Builder
from fa_fused.graph.layout import ONE
from fa_fused.graph.nodes import keeps_order, shape, source

Sizes = Sequence[sympy.Expr]


def product(sizes: Iterable[sympy.Expr]) -> sympy.Expr:
    return sympy.expand(sympy.prod(sizes, start=ONE))


class Frame(NamedTuple):
    """How the leading dimensions, taken as one in row-major order, split into batch and heads."""

    batch: sympy.Expr
    heads: sympy.Expr

    def broadcasting(self, builder: Builder, node: fx.Node, leading: Sizes) -> fx.Node:
        """``node``, which broadcasts against ``[*leading, rows, columns]``, in four dimensions."""
        *own, rows, columns = ((ONE,) * (len(leading) + 2) + shape(node))[-len(leading) - 2 :]
        splits = [n for n in range(len(leading) + 1) if product(leading[:n]) == self.batch]
        parts = (slice(splits[0]), slice(splits[0], None)) if splits else (slice(None),) * 2
        full, merged = list(own), []
        for part, size in zip(parts, self, strict=True):
            varies = any(extent != 1 for extent in own[part])
            full[part] = leading[part] if varies else own[part]
            merged.append(size if varies else ONE)
        node = builder.reshape(node, [*own, rows, columns])
        node = builder.expand(node, [*full, rows, columns])
        return builder.reshape(node, [*merged, rows, columns])


def frame_of(shapes: Iterable[Sizes], count: sympy.Expr) -> Frame:
    """From the first shape that tells heads from batch. Without one, there is one head."""
    for *leading, _, _ in (sizes for sizes in shapes if len(sizes) > 3):
        if product(leading) == count:
            return Frame(leading[0], product(leading[1:]))
    return Frame(count, ONE)


def other_shapes(q: fx.Node, out: fx.Node) -> Iterator[Sizes]:
    """What the program reshapes the output to, and the query from, with the rows kept."""
    yield from (shape(x) for x in out.users if keeps_order(x) and shape(x)[-2:] == shape(out)[-2:])
    rows = shape(q)[-2:]
    while keeps_order(q):
        if shape(q := source(q))[-2:] == rows:
            yield shape(q)
