"""Reads the arithmetic between an amax and a dynamic scale as one formula."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, cast

import torch
from torch import fx

from fa_fused.graph.nodes import arguments, constant, dtype, is_float_cast, is_view
from fa_fused.graph.vocabulary import known_op


@dataclasses.dataclass(frozen=True)
class Formula:
    """``clamp(amax / divisor + offset, low, high)``, or its reciprocal if ``inverse``."""

    divisor: float = 1.0
    offset: float = 0.0
    low: float = 0.0
    high: float = math.inf
    inverse: bool = False
    rounding: torch.dtype = torch.float32

    def same_scale(self, other: Formula) -> bool:
        """True for a scale and its reciprocal too."""
        pairs = zip(self._numbers(), other._numbers(), strict=True)
        return all(math.isclose(a, b, rel_tol=1e-9) for a, b in pairs)

    def _numbers(self) -> tuple[float, ...]:
        return self.divisor, self.offset, self.low, self.high

    def _divided(self, by: float) -> Formula:
        by = 1 / by if self.inverse else by
        return Formula(
            self.divisor * by, self.offset / by, self.low / by, self.high / by, self.inverse
        )

    def _clamped(self, low: float, high: float) -> Formula | None:
        if high <= 0:
            return None
        if self.inverse:
            low, high = 1 / high, 1 / low if low > 0 else math.inf
        low, high = max(self.low, low), min(self.high, high)
        return dataclasses.replace(self, low=low, high=high) if low <= high else None

    def through(self, node: fx.Node, operand: fx.Node) -> Formula | None:
        """The formula of ``node``, given that ``operand`` has this one."""
        if is_view(node):
            return self
        if not (known_op(node) or is_float_cast(node)) or not dtype(node).is_floating_point:
            return None
        if replaces_zero(node, operand):
            return self
        if bounds := clamp_bounds(node, operand):
            return self._clamped(*bounds)
        result = self if is_float_cast(node) else self._arithmetic(node, operand)
        if result is None or dtype(node).itemsize != 2:
            return result
        return dataclasses.replace(result, rounding=dtype(node))

    def _arithmetic(self, node: fx.Node, operand: fx.Node) -> Formula | None:
        name = known_op(node)
        flipped = dataclasses.replace(self, inverse=not self.inverse, rounding=torch.float32)
        if name == "reciprocal":
            return flipped
        if name not in ("mul", "div", "add"):
            return None
        comes_first = node.args[0] is operand
        number = constant(node.args[comes_first])
        if number is None or not 0 < number < math.inf:
            return None
        if name == "mul":
            return self._divided(1 / number)
        if name == "div":
            return self._divided(number) if comes_first else flipped._divided(1 / number)
        if self.inverse:
            return None
        low = self.low + number if self.low else 0.0
        return Formula(self.divisor, self.offset + number, low, self.high + number)


def replaces_zero(node: fx.Node, operand: fx.Node) -> bool:
    """Whether ``node`` is ``where(operand > 0, operand, number)``, in any order.

    The codes of zeros are zeros under any scale, so our own floor may take the number's place.
    """
    if known_op(node) != "where":
        return False
    test, kept, other = cast(tuple[fx.Node, Any, Any], node.args)
    name = known_op(test)
    if name not in ("gt", "ne", "eq") or test.args[0] is not operand or constant(test.args[1]) != 0:
        return False
    if name == "eq":
        kept, other = other, kept
    return kept is operand and 0 < (constant(other) or 0) < math.inf


def clamp_bounds(node: fx.Node, operand: fx.Node) -> tuple[float, float] | None:
    """The constant bounds that ``node`` clamps ``operand`` to, if it is a clamp."""
    name = known_op(node)
    if name in ("clamp", "clamp_min", "clamp_max") and node.args[0] is operand:
        given = arguments(node)
        low, high = given.get("min"), given.get("max")
    elif name in ("maximum", "minimum"):
        other = node.args[node.args[0] is operand]
        low, high = (other, None) if name == "maximum" else (None, other)
    else:
        return None
    low = -math.inf if low is None else constant(low)
    high = math.inf if high is None else constant(high)
    if low is None or high is None or not low <= high:
        return None
    return float(low), float(high)
