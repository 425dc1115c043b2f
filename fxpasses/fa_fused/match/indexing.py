"""Evaluates an integer tensor at a symbolic position of the attention matrix.

The position is (BATCH, HEAD, QUERY, KEY). ``arange(n)[None, :] + offset`` comes out as
``KEY + leaf0``, where a leaf stands for a tensor or a number that is only known at run time.
Arithmetic whose constants could make it wrap around is not followed.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import sympy
import torch
from torch import fx

from fa_fused.common import torch_private
from fa_fused.graph.nodes import (
    CONVERT,
    arguments,
    aten,
    constant,
    dtype,
    expression,
    is_tensor,
    keeps_order,
    shape,
    source,
    value,
)
from fa_fused.graph.vocabulary import known_op
from fa_fused.match.integers import reach

AXES = BATCH, HEAD, QUERY, KEY = sympy.symbols("batch head query key", integer=True)
_ZERO = sympy.Integer(0)
_INTEGERS = (torch.int32, torch.int64)  # narrower ones would wrap around
_DEEPEST = 64  # what lies further back stays a tensor, and Python's stack stays short
_MOST_LEAVES = 4
_BESIDE_LEAVES = 2**30  # the largest constant part of a formula that also has leaves
# Such a value cannot even be a leaf: Inductor would simplify our use of it as if it did not wrap.
_WRAPS = sympy.nan

_Result = TypeVar("_Result")
Index = tuple[sympy.Expr, ...]


class Element(NamedTuple):
    """``node[at]``."""

    node: fx.Node
    at: Index


def axis_and_offset(entry: sympy.Expr) -> tuple[sympy.Symbol | None, sympy.Expr]:
    axis = next((axis for axis in AXES if entry.has(axis)), None)
    return axis, entry if axis is None else entry - axis


def operand(element: Element, node: fx.Node) -> Element:
    """The element of ``node`` that a broadcasting op reads to make ``element``."""
    sizes = shape(node)
    index = element.at[len(element.at) - len(sizes) :]
    return Element(node, tuple(_ZERO if n == 1 else i for n, i in zip(sizes, index, strict=True)))


class Evaluator:
    def __init__(self, extents: tuple[sympy.Expr, ...]) -> None:
        self.extents = dict(zip(AXES, extents, strict=True))
        self.leaves: dict[sympy.Symbol, Element] = {}
        self._symbols: dict[Hashable, sympy.Symbol] = {}
        self._results: dict[Hashable, Any] = {}
        self._depth = 0

    def once(self, method: Callable[..., _Result | None], *args: Hashable) -> _Result | None:
        """``method(*args)``, remembered: a mask may use one tensor many times over."""
        key = (method.__name__, *args)
        if key not in self._results and self._depth < _DEEPEST:
            self._depth += 1
            self._results[key] = method(*args)
            self._depth -= 1
        return self._results.get(key)

    def position(self, node: fx.Node) -> Element:
        return operand(Element(node, AXES), node)

    def is_sizes_only(self, term: sympy.Expr) -> bool:
        symbols = term.free_symbols
        return not any(s in AXES or isinstance(s, sympy.Dummy) for s in symbols)

    def axes_of(self, term: sympy.Expr) -> set[sympy.Symbol]:
        """The axes along which ``term`` may vary."""
        entries = [i for s in term.free_symbols if s in self.leaves for i in self.leaves[s].at]
        return {axis for axis in AXES if any(part.has(axis) for part in (term, *entries))}

    def is_window(self, element: Element) -> bool:
        """Whether the elements are a plain window of their tensor, which slices can cut out."""
        axes = []
        for entry, size in zip(element.at, shape(element.node), strict=True):
            axis, offset = axis_and_offset(entry)
            spare = sympy.expand(size - offset - self.extents.get(axis, 1))
            if not (self.is_sizes_only(offset) and offset.is_nonnegative and spare.is_nonnegative):
                return False
            axes += [axis] if axis else []
        return len(axes) == len(set(axes))

    def leaves_of(self, term: sympy.Expr) -> list[sympy.Symbol]:
        return sorted(term.free_symbols & self.leaves.keys(), key=str)

    def reach(self, term: sympy.Expr) -> sympy.Expr:
        """The most that ``term`` amounts to, with each leaf counted as 1."""
        return reach(term, self.extents | dict.fromkeys(self.leaves_of(term), sympy.Integer(1)))

    def leaf(self, element: Element) -> sympy.Expr | None:
        return self._symbol(element, element) if self.is_window(element) else None

    def _symbol(self, key: Hashable, element: Element) -> sympy.Symbol:
        if key not in self._symbols:
            self._symbols[key] = sympy.Dummy(f"leaf{len(self.leaves):06}", integer=True)
            self.leaves[self._symbols[key]] = element
        return self._symbols[key]

    def behind(self, element: Element) -> Element | None:
        """The element that a view, a slice or an indexing op has copied."""
        node, index = element
        if node.target is aten.permute.default:
            order = [dim % len(index) for dim in arguments(node)["dims"]]
            return Element(source(node), tuple(index[order.index(d)] for d in range(len(index))))
        if node.target is aten.expand.default:
            return operand(element, source(node))
        if keeps_order(node):
            before = shape(source(node))
            if [n for n in before if n != 1] != [n for n in shape(node) if n != 1]:
                return None
            entries = (i for i, n in zip(index, shape(node), strict=True) if n != 1)
            return Element(source(node), tuple(_ZERO if n == 1 else next(entries) for n in before))
        if node.target in (aten.slice.Tensor, aten.select.int):
            return self._behind_slice(element)
        if node.target in (aten.index.Tensor, torch_private.UNSAFE_INDEX):
            indices = arguments(node)["indices"]
            if len(indices) == len(shape(source(node))) and all(
                is_tensor(i) and dtype(i) in _INTEGERS for i in indices
            ):
                read = [self.integer(operand(element, i)) for i in indices]
                found = Element(source(node), tuple(read))
                # In a window no index is negative, and so none wraps around.
                return found if None not in read and self.is_window(found) else None
        return None

    def _behind_slice(self, element: Element) -> Element | None:
        node, index = element
        given, sizes = arguments(node), shape(source(node))
        dim = given["dim"] % len(sizes)
        selects = node.target is aten.select.int
        start = expression(given["index" if selects else "start"] or 0)
        if start.is_negative:
            start += sizes[dim]
        if not start.is_nonnegative or given.get("step", 1) != 1:
            return None
        entry, rest = (start, index[dim:]) if selects else (index[dim] + start, index[dim + 1 :])
        return Element(source(node), (*index[:dim], entry, *rest))

    def integer(self, element: Element) -> sympy.Expr | None:
        """Linear in the axes and the leaves. None if the element cannot even be a leaf."""
        if dtype(element.node) not in (*_INTEGERS, torch.bool):
            return None
        result = self.once(self._unwrapped, element)
        return self.leaf(element) if result is None else result

    def _unwrapped(self, element: Element) -> sympy.Expr | None:
        """The formula, if it fits the element's dtype."""
        if (result := self._formula(element)) is None or result is _WRAPS:
            return result
        result, kind = sympy.expand(result), dtype(element.node)
        if leaves := self.leaves_of(result):
            fits = len(leaves) <= _MOST_LEAVES and self.reach(result) <= _BESIDE_LEAVES
            return result if fits else None
        return (
            result if kind == torch.bool or self.reach(result) <= torch.iinfo(kind).max else _WRAPS
        )

    def argument(self, element: Element, arg: Any) -> sympy.Expr | None:
        """The value of one argument of a pointwise op."""
        return self.integer(operand(element, arg)) if is_tensor(arg) else self._scalar(arg)

    def _scalar(self, arg: Any) -> sympy.Expr | None:
        """An int that the program was given may be any int, unlike a size."""
        held = value(arg) if isinstance(arg, fx.Node) else arg
        if not isinstance(held, int | torch.SymInt):
            return None
        number = expression(held)
        extents = set().union(*(extent.free_symbols for extent in self.extents.values()))
        is_size = all(symbol.is_nonnegative for symbol in number.free_symbols - extents)
        return number if is_size else self._symbol(number, Element(arg, ()))

    def compared(self, element: Element) -> tuple[sympy.Expr, sympy.Expr] | None:
        """The two sides of a comparison."""
        args = element.node.args
        a, b = (self.argument(element, arg) for arg in args)
        if a is None or b is None or _WRAPS in (a, b):
            return None
        # Beside an int32 tensor, a number or a 0-d tensor is cut to 32 bits first.
        tensors: list[Any] = [arg for arg in args if is_tensor(arg)]
        if any(dtype(x) == torch.int64 and shape(x) for x in tensors):
            return a, b
        if any(dtype(x) == torch.int32 for x in tensors):
            for arg, side in zip(args, (a, b), strict=True):
                is_wide = arg not in tensors or dtype(arg) == torch.int64  # type: ignore[arg-type]
                if is_wide and (self.leaves_of(side) or self.reach(side) >= 2**31):
                    return None
        return a, b

    def _formula(self, element: Element) -> sympy.Expr | None:
        node, index = element
        name = known_op(node)
        if (number := constant(node)) is not None:
            return sympy.Integer(int(number))
        if origin := self.behind(element):
            return self.integer(origin)
        if name == "iota":
            start, step = (self._scalar(arguments(node)[name]) for name in ("start", "step"))
            is_line = start is not None and step is not None and self.is_sizes_only(step)
            return start + step * index[0] if is_line else None  # type: ignore[operator]
        if name == "cat":
            return self._concatenated(element)
        if name in ("eq", "ne"):
            sides = self.compared(element)
            if sides is None or not (difference := sides[0] - sides[1]).is_Integer:
                return None
            return sympy.Integer(int((difference == 0) == (name == "eq")))
        if dtype(node) == torch.bool:
            return None
        if name == "cumsum":
            dim = arguments(node)["dim"] % max(len(index), 1)
            step = self.integer(Element(source(node), _replaced(index, dim, sympy.Dummy())))
            return (
                step * (index[dim] + 1) if index and step is not None and step.is_Integer else None
            )
        if node.target is CONVERT:
            narrows = dtype(node).itemsize < dtype(source(node)).itemsize
            inner = self.argument(element, source(node))
            return None if inner is None or (narrows and inner.atoms(sympy.Dummy)) else inner
        if name in ("add", "sub", "mul", "neg"):
            return self._arithmetic(name, [self.argument(element, arg) for arg in node.args])
        return None

    def _arithmetic(self, name: str, terms: list[Any]) -> sympy.Expr | None:
        if None in terms:
            return None
        if name == "mul":
            return terms[0] * terms[1] if any(map(self.is_sizes_only, terms)) else None
        return {"add": sum(terms), "sub": terms[0] - terms[-1], "neg": -terms[0]}[name]

    def _concatenated(self, element: Element) -> sympy.Expr | None:
        """``cat([x[:1] - 1, x])``, as in ``diff(prepend=)``: one line, if both lie on it."""
        node, index = element
        given = arguments(node)
        dim, pieces = given["dim"] % len(index), given["tensors"]
        if len(pieces) != 2 or any(len(shape(piece)) != len(index) for piece in pieces):
            return None
        if shape(pieces[0])[dim] != 1:
            return None
        along = sympy.Dummy()
        head = self.integer(Element(pieces[0], _replaced(index, dim, _ZERO)))
        line = self.integer(Element(pieces[1], _replaced(index, dim, along)))
        if head is None or line is None or sympy.expand(line.subs(along, -1) - head) != 0:
            return None
        return line.subs(along, index[dim] - 1)


def _replaced(index: Index, dim: int, entry: sympy.Expr) -> Index:
    return (*index[:dim], entry, *index[dim + 1 :])
