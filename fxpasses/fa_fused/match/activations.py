"""Tells which activation some elementwise ops compute, however they are spelled."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
from torch import fx

from fa_fused.graph.nodes import constant, dtype, is_float_cast, is_tensor, source
from fa_fused.graph.vocabulary import known_op

_SYMBOL = sympy.Symbol("x")
_X = 1.0 * _SYMBOL  # so that every term has a float for its coefficient
_OPS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": lambda x, power: x ** int(power) if power in (2.0, 3.0) else sympy.nan,
    "neg": operator.neg,
    "reciprocal": lambda x: 1.0 / x,
    "exp": sympy.exp,
    "tanh": sympy.tanh,
    "erf": sympy.erf,
    "sigmoid": lambda x: 1.0 / (1.0 + sympy.exp(-x)),
}
_ACTIVATIONS = {
    "silu": _X / (1.0 + sympy.exp(-_X)),
    "gelu": 0.5 * _X * (1.0 + sympy.erf(_X * 0.5**0.5)),
    "gelu_tanh": 0.5 * _X * (1.0 + sympy.tanh(0.7978845608028654 * (_X + 0.044715 * _X**3))),
    "sigmoid": 1.0 / (1.0 + sympy.exp(-_X)),
}
_MOST_OPS = 24


def only_input(result: fx.Node) -> fx.Node | None:
    """The one tensor that a few elementwise ops compute ``result`` from."""
    inputs: set[fx.Node] = set()
    pending = [result]
    for _ in range(_MOST_OPS):
        if not pending:
            return inputs.pop() if len(inputs) == 1 else None
        node = pending.pop()
        if is_float_cast(node) or known_op(node) in _OPS:
            pending += [arg for arg in node.args if isinstance(arg, fx.Node)]
        elif constant(node) is None:
            inputs.add(node)
    return None


def activation_kind(result: fx.Node, x: fx.Node) -> str | None:
    def formula(node: Any) -> sympy.Expr:
        if node is x:
            return _X
        if (number := constant(node)) is not None:
            return sympy.Float(float(number))
        if is_float_cast(node):
            return formula(source(node))
        return _OPS[known_op(node)](*map(formula, node.args))

    if not is_tensor(x) or not dtype(x).is_floating_point:
        return None
    return _kind_of(formula(result))


@functools.lru_cache(maxsize=256)
def _kind_of(formula: sympy.Expr) -> str | None:
    for kind, known in _ACTIVATIONS.items():
        # Values cannot prove that two formulas are the same, but one value rules out most.
        gap = (formula - known).subs(_SYMBOL, 0.7)
        if gap.is_real and abs(gap) < 1e-6 and _is_same(formula.expand(), known.expand()):
            return kind
    return None


def _is_same(a: sympy.Basic, b: sympy.Basic) -> bool:
    """The same tree, whose constants agree as far as float32 holds them."""
    if a.is_Atom or b.is_Atom:
        return a == b or bool(a.is_Float and b.is_Float and abs(a - b) <= 2e-7 * abs(b))
    is_alike = a.func == b.func and len(a.args) == len(b.args)
    if is_alike and (a.is_Add or a.is_Mul):  # the known formulas repeat no term
        return all(any(_is_same(x, y) for x in a.args) for y in b.args)
    return is_alike and all(map(_is_same, a.args, b.args))
