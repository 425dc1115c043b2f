"""Proves what it can of a mask's structure, so that this part is never materialised.

A mask is read as a conjunction. Comparisons that are linear in the key's position become a range
of keys for each query, and so does "the same packed sequence". Whatever else is left stays a
tensor, in its smallest shape, to be summarised on the device. Nothing is assumed.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from fa_fused.graph.nodes import (
    CONVERT,
    arguments,
    constant,
    dtype,
    is_float_cast,
    is_tensor,
    source,
)
from fa_fused.graph.vocabulary import known_op
from fa_fused.match.indexing import BATCH, HEAD, KEY, QUERY, Element, Evaluator, operand
from fa_kernels.attention.numerics import HIDING_GAP

# name: (sign, strict), for sign * (left - right) + strict <= 0
_ORDERINGS = {"le": (1, 0), "lt": (1, 1), "ge": (-1, 0), "gt": (-1, 1)}
_ANDS, _ORS = ("bitwise_and", "logical_and", "mul"), ("bitwise_or", "logical_or")
_MOST_FLAGS = 8  # beyond that, the tensor that combines them is cheaper to use


class Flags(NamedTuple):
    """A bool tensor that must be true, or false if ``negated``."""

    element: Element
    negated: bool


@dataclasses.dataclass(frozen=True)
class Mask:
    """A query sees a key if every part allows it."""

    firsts: tuple[sympy.Expr, ...] = ()  # KEY >= each
    ends: tuple[sympy.Expr, ...] = ()  # KEY < each
    alternatives: tuple[tuple[sympy.Expr, ...], ...] = ()  # KEY < at least one end of each
    segments: tuple[Element, ...] = ()  # sorted ids along KEY, which must equal the query's
    flags: tuple[Flags, ...] = ()
    causal: bool = False
    bias: Element | None = None  # additive; it excludes all other parts but ``causal``
    has_finite_fill: bool = False  # of an additive mask that it stands for

    def __and__(self, other: Mask) -> Mask:
        parts: dict[str, Any] = {
            part: tuple(dict.fromkeys(getattr(self, part) + getattr(other, part)))
            for part in ("firsts", "ends", "alternatives", "segments", "flags")
        }
        return Mask(**parts, has_finite_fill=self.has_finite_fill or other.has_finite_fill)

    @property
    def hides_all(self) -> bool:
        return 0 in self.ends


_ALL, _NOTHING = Mask(), Mask(ends=(sympy.Integer(0),))


def _either(a: Mask, b: Mask) -> Mask | None:
    """Two runs of keys that start at the first key make one such run, as in a prefix LM."""
    if _ALL in (a, b):
        return _ALL
    if a.hides_all or b.hides_all:
        return a if b.hides_all else b
    runs = [[*((end,) for end in side.ends), *side.alternatives] for side in (a, b)]
    if any(len(run) != 1 for run in runs) or any(x.firsts or x.segments or x.flags for x in (a, b)):
        return None
    return Mask(alternatives=(tuple(dict.fromkeys(runs[0][0] + runs[1][0])),))


def _operands(element: Element) -> list[Element]:
    """What a pointwise op reads, or nothing unless all its arguments are tensors."""
    args: Any = element.node.args
    if not all(map(is_tensor, args)):
        return []
    return [operand(element, arg) for arg in args]


class MaskProver(Evaluator):
    """Reads the masks of all sites whose attention matrix has these extents."""

    def read(self, mask: fx.Node | None, causal: bool) -> Mask:
        found: Mask | None = _ALL
        if mask is not None and dtype(mask) == torch.bool:
            found = self._truth(self.position(mask), False)
        elif mask is not None:
            found = self._additive(self.position(mask), causal)
            if found is None:
                return Mask(causal=causal, bias=self._smallest(self.position(mask)))
        assert found is not None, "a whole mask is a window of itself"
        return self._simplified(found, causal)

    def _simplified(self, mask: Mask, causal: bool) -> Mask:
        """Drops the edges that exclude nothing, and names the causal one."""
        diagonal = QUERY + 1 if self.extents[QUERY] != 1 else sympy.Integer(1)
        firsts = [edge for edge in mask.firsts if not self._never_negative(-edge)]
        ends = [
            edge
            for edge in (*mask.ends, *[diagonal] * causal)
            if not self._never_negative(edge - self.extents[KEY])
        ]
        return dataclasses.replace(
            mask,
            firsts=tuple(firsts),
            ends=tuple(edge for edge in dict.fromkeys(ends) if edge != diagonal),
            causal=diagonal in ends,
        )

    def _never_negative(self, term: sympy.Expr) -> bool:
        """A linear term is least at the first query or the last."""
        corners = (sympy.expand(term.subs(QUERY, at)) for at in (0, self.extents[QUERY] - 1))
        return all(self.is_sizes_only(corner) and corner.is_nonnegative for corner in corners)

    def _smallest(self, element: Element) -> Element:
        while (origin := self.behind(element)) and self.is_window(origin):
            element = origin
        return element

    def _truth(self, element: Element, negated: bool) -> Mask | None:
        """Where the element is non-zero, or zero if ``negated``."""
        found = self.once(self._structure, element, negated)
        is_simple = found is not None and len(found.flags) <= _MOST_FLAGS
        if not is_simple and dtype(element.node) == torch.bool and self.is_window(element):
            return Mask(flags=(Flags(element, negated),))
        return found

    def _structure(self, element: Element, negated: bool) -> Mask | None:
        node = element.node
        name = known_op(node)
        if (number := constant(node)) is not None:
            return _ALL if bool(number) != negated else _NOTHING
        if origin := self.behind(element):
            return self._truth(origin, negated)
        if node.target is CONVERT and torch.bool in (dtype(node), dtype(source(node))):
            return self._truth(operand(element, source(node)), negated)
        if name == "where" and _operands(element):
            return self._selected(element, negated)
        if not name or dtype(node) != torch.bool:
            return None
        if name in ("logical_not", "bitwise_not"):
            return self._truth(operand(element, source(node)), not negated)
        if name in (*_ANDS, *_ORS) and (sides := _operands(element)):
            a, b = (self._truth(side, negated) for side in sides)
            if a is None or b is None:
                return None
            return a & b if (name in _ORS) == negated else _either(a, b)
        if name in _ORDERINGS:
            return self._ordering(element, negated)
        if name in ("eq", "ne"):
            return self._equality(element, (name == "eq") != negated)
        return None

    def _selected(self, element: Element, negated: bool) -> Mask | None:
        """``where(condition, a, b)`` with one side that hides, as tril and triu make."""
        condition, a, b = _operands(element)
        for kept, hidden, flips in ((a, b, False), (b, a, True)):
            if (fill := self._truth(hidden, negated)) and fill.hides_all:
                left, right = self._truth(condition, flips), self._truth(kept, negated)
                return left & right if left and right else None
        return None

    def _ordering(self, element: Element, negated: bool) -> Mask | None:
        sign, strict = _ORDERINGS[known_op(element.node)]
        if negated:
            sign, strict = -sign, 1 - strict
        if (sides := self.compared(element)) is None:
            return None
        inner = self._smallest(operand(element, source(element.node)))
        # abs(x) <= w is both x <= w and -x <= w.
        is_band = sign == 1 and known_op(inner.node) == "abs"
        term, limit = sides
        term = self.integer(operand(inner, source(inner.node))) if is_band else term
        if term is not None and self.leaves_of(sympy.expand(term - limit)):
            left, right = element.node.args
            term = term if is_band else self._as_computed(element, left, term)
            limit = self._as_computed(element, right, limit)
        if term is None or limit is None:
            return None
        found = _ALL
        for side in (term, -term) if is_band else (term,):
            edge = self._not_positive(sympy.expand(sign * (side - limit) + strict))
            if edge is None:
                return None
            found &= edge
        return found

    def _as_computed(self, element: Element, arg: Any, side: sympy.Expr) -> sympy.Expr | None:
        """A side that is the same for all keys is read from the program, overflow and all."""
        if side.has(KEY) or side in self.leaves or not self.leaves_of(side):
            return side
        return self.leaf(self._smallest(operand(element, arg)))

    def _not_positive(self, term: sympy.Expr) -> Mask | None:
        slope = term.coeff(KEY)
        rest = sympy.expand(term - slope * KEY)
        if self._never_negative(-term):
            return _ALL
        if self._never_negative(term - 1):
            return _NOTHING
        if slope not in (1, -1) or self.axes_of(rest) - {BATCH, QUERY}:
            return None
        return Mask(ends=(1 - rest,)) if slope == 1 else Mask(firsts=(rest,))

    def _equality(self, element: Element, equal: bool) -> Mask | None:
        node = element.node
        if sides := self.compared(element):
            a, b = sides
            if (a - b).is_Integer:
                return _ALL if (a == b) == equal else _NOTHING
            if equal and (ids := self._segment_ids(a, b) or self._segment_ids(b, a)):
                return Mask(segments=(ids,))
        if constant(node.args[1]) == 0:
            return self._truth(operand(element, source(node)), equal)
        return None

    def _segment_ids(self, of_query: sympy.Expr, of_key: sympy.Expr) -> Element | None:
        """A running count of flags never falls, so the keys with one id are a range."""
        if of_query not in self.leaves or of_key not in self.leaves:
            return None
        (node, index), at_query = self.leaves[of_key], self.leaves[of_query]
        if known_op(node) != "cumsum" or not index or index[arguments(node)["dim"]] != KEY:
            return None
        counted = source(node)
        counts_flags = (
            dtype(source(counted) if counted.target is CONVERT else counted) == torch.bool
        )
        mirrored = Element(node, tuple(entry.subs(KEY, QUERY) for entry in index))
        is_square = self.extents[QUERY] == self.extents[KEY]
        plain = not any(entry.has(HEAD, QUERY) for entry in index)
        if counts_flags and is_square and plain and at_query == mirrored:
            return Element(node, index)
        return None

    def _additive(self, element: Element, causal: bool) -> Mask | None:
        """The bool mask that an additive one of zeros and hiding values stands for.

        A finite value hides a key only beside a visible one: a row with none still averages V.
        """
        found = self.once(self._zeros_of, element)
        if found is None or not found.has_finite_fill:
            return found
        firsts = (0, *found.firsts)
        ends = (self.extents[KEY], *found.ends, *[QUERY + 1] * causal)
        has_key = all(self._never_negative(end - first - 1) for first in firsts for end in ends)
        is_linear = not (found.flags or found.segments or found.alternatives)
        return found if has_key and is_linear else None

    def _zeros_of(self, element: Element) -> Mask | None:
        node = element.node
        if (number := constant(node)) is not None:
            if number <= -HIDING_GAP:
                return dataclasses.replace(_NOTHING, has_finite_fill=number != -math.inf)
            return _ALL if number == 0 else None
        if origin := self.behind(element):
            return self.once(self._zeros_of, origin)
        if is_float_cast(node):
            return self.once(self._zeros_of, operand(element, source(node)))
        if known_op(node) not in ("where", "add") or not _operands(element):
            return None
        *condition, a, b = _operands(element)
        left, right = self.once(self._zeros_of, a), self.once(self._zeros_of, b)
        if left is None or right is None:
            return None
        if not condition:
            return left & right
        hidden, kept = (left, right) if left.hides_all else (right, left)
        chosen = self._truth(condition[0], left.hides_all) if hidden.hides_all else None
        return chosen and chosen & kept & Mask(has_finite_fill=hidden.has_finite_fill)
