"""How large the integer formulas of a mask may get, which tells whether they may wrap around."""

from __future__ import annotations

import sympy

_LONGEST = 2**28  # no sequence has more tokens


def reach(term: sympy.Expr, limits: dict[sympy.Symbol, sympy.Expr]) -> sympy.Expr:
    """An upper bound of ``abs(term)``. A symbol without a limit is a size."""
    total = sympy.Integer(0)
    for part in sympy.Add.make_args(sympy.expand(term)):
        part = part.subs(limits)
        total += abs(part.subs(dict.fromkeys(part.free_symbols, _LONGEST)))
    return total


def wrapped(number: int) -> int:
    """As int64 arithmetic sees it."""
    return (number + 2**63) % 2**64 - 2**63
