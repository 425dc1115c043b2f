"""Looks behind the operands of a batched matmul for the Q, K and V that were prepared for it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import fx

from fa_fused.graph import layout as layouts
from fa_fused.graph.folding import folded
from fa_fused.graph.frame import Sizes
from fa_fused.graph.nodes import NoMatch, dtype, is_float_cast, is_tensor, is_view, shape, source
from fa_fused.graph.vocabulary import known_op


class Operand(NamedTuple):
    """``factor`` times ``base``, viewed as ``layout``."""

    base: fx.Node
    layout: layouts.Layout
    factor: float

    def transposed(self) -> Operand:
        return self._replace(layout=(*self.layout[:-2], self.layout[-1], self.layout[-2]))


def find_operand(node: fx.Node, sizes: Sizes, kind: torch.dtype, may_scale: bool) -> Operand:
    """``node`` reshaped to ``sizes``, from the earliest tensor of dtype ``kind`` that holds it.

    Starting there skips the copies that a matmul needs and attention does not. It also leaves the
    ops between unshared, as Inductor's attention patterns want them if we leave the site alone.
    """
    chain, factors = [node], [1.0]
    while len(node.users) == 1 or dtype(node) != kind:
        if not (step := _step_back(node, may_scale)):
            break
        chain.append(node := step[0])
        factors.append(factors[-1] * step[1])
    for depth in reversed(range(len(chain))):
        layout: layouts.Layout | None = layouts.row_major(shape(chain[depth]))
        for view in filter(is_view, reversed(chain[:depth])):
            layout = layout and layouts.after(view, layout)
        layout = layout and layouts.reshaped(layout, sizes)
        if layout and dtype(chain[depth]) == kind:
            return Operand(chain[depth], layout, factors[depth])
    if any(dtype(each) == kind for each in chain):
        raise NoMatch("the heads of q, k or v cannot be told from the batch")
    raise NoMatch("q, k and v differ in dtype, and a kernel would round some; cast them to one")


def _step_back(node: fx.Node, may_scale: bool) -> tuple[fx.Node, float] | None:
    """What ``node`` is a view, an exact cast or a positive multiple of, and that factor."""
    if is_view(node):
        return source(node), 1.0
    if is_float_cast(node):
        before, after = dtype(source(node)), dtype(node)
        return (source(node), 1.0) if before == after or before.itemsize < after.itemsize else None
    if not may_scale or (name := known_op(node)) not in ("mul", "div"):
        return None
    operands: Any = node.args
    for x, other in (operands, operands[::-1])[: 1 + (name == "mul")]:
        is_whole = is_tensor(x) and shape(x) == shape(node) and dtype(x).is_floating_point
        if is_whole and 0 < (number := folded(other) or 0) < math.inf:
            return x, number if name == "mul" else 1 / number
    return None
