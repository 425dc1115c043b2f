"""Bounds the elements of a tensor that a graph computes from constants, such as ALiBi's bias."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fa_fused.graph.nodes import (
    CONVERT,
    arguments,
    aten,
    constant,
    dtype,
    is_tensor,
    is_view,
    source,
)
from fa_fused.graph.vocabulary import known_op

Range = tuple[float, float]

_MOST_NODES = 64
# Each is monotonic in every operand, so its extremes lie at the corners of their ranges.
_MONOTONIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": operator.truediv,
    "reciprocal": lambda x: 1 / x,
    "pow": math.pow,
}
_MUST_BE_POSITIVE = {"div": 1, "reciprocal": 0, "pow": 0}  # the operand on which that depends


class _Unbounded(Exception):
    pass


def range_of(tensor: fx.Node) -> Range | None:
    """Finite limits that no element passes, or None if they cannot be proven."""
    count = itertools.count()

    @functools.cache
    def visit(arg: Any) -> Range:
        if (number := constant(arg)) is not None and math.isfinite(number):
            return number, number
        if not is_tensor(arg) or next(count) > _MOST_NODES:
            raise _Unbounded
        if is_view(arg) or known_op(arg) in ("slice", "select"):
            return visit(source(arg))
        return _as_stored(_extremes(arg, visit), dtype(arg))

    try:
        return visit(tensor)
    except (_Unbounded, OverflowError):
        return None


def _extremes(node: fx.Node, visit: Callable[[Any], Range]) -> list[float]:
    name = "pow" if node.target is aten.pow.Scalar else known_op(node)
    if node.target is CONVERT and dtype(node).is_floating_point:
        return list(visit(source(node)))
    if name == "cat":
        return [edge for piece in arguments(node)["tensors"] for edge in visit(piece)]
    if name == "iota":
        start, step, length = (visit(arguments(node)[x])[0] for x in ("start", "step", "length"))
        return [start, start + step * (length - 1)]
    if name not in _MONOTONIC:
        raise _Unbounded
    operands = [visit(arg) for arg in node.args]
    if name in _MUST_BE_POSITIVE and operands[_MUST_BE_POSITIVE[name]][0] <= 0:
        raise _Unbounded
    if name == "pow" and not dtype(node).is_floating_point:  # a negative power gives 0
        raise _Unbounded
    return list(itertools.starmap(_MONOTONIC[name], itertools.product(*operands)))


def _as_stored(extremes: list[float], kind: torch.dtype) -> Range:
    """Widened by the dtype's rounding. What may overflow or wrap around has no limits."""
    low, high = min(extremes), max(extremes)
    if kind == torch.bool or kind.is_complex:
        raise _Unbounded
    limits: Any = torch.finfo(kind) if kind.is_floating_point else torch.iinfo(kind)
    if kind.is_floating_point:
        low -= 4 * limits.eps * abs(low) + limits.tiny
        high += 4 * limits.eps * abs(high) + limits.tiny
    if not limits.min <= low <= high <= limits.max:
        raise _Unbounded
    return low, high
