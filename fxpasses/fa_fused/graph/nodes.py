"""Questions about single FX nodes."""

from __future__ import annotations

import functools
import math
import operator
import re
import textwrap
from typing import Any

import sympy
import torch
from torch import fx

from fa_fused.common import torch_private
from fa_kernels.quant.scheme import FP8_DTYPES

aten = torch.ops.aten
CONVERT = torch.ops.prims.convert_element_type.default

_WIDE_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default)
_RESHAPES = (
    aten.reshape.default,
    aten.view.default,
    torch_private.UNSAFE_VIEW,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
_rounded = functools.lru_cache(torch_private.stored_as)


class NoMatch(Exception):
    """A matcher declines. The message is the reason that the report gives."""


def value(node: fx.Node) -> Any:
    return node.meta["val"]


def dtype(node: fx.Node) -> torch.dtype:
    return value(node).dtype


def is_tensor(arg: Any) -> bool:
    return isinstance(arg, fx.Node) and isinstance(arg.meta.get("val"), torch.Tensor)


def expression(size: Any) -> sympy.Expr:
    """An int, a SymInt or a node that holds one, as an expression that can be compared freely.

    Comparing SymInts would add guards, and with them recompiles.
    """
    if isinstance(size, fx.Node):
        size = value(size)
    if isinstance(size, torch.SymInt):
        return torch_private.symbolic_expression(size)
    return sympy.Integer(size)


def known_size(size: sympy.Expr) -> int | None:
    return int(size) if size.is_Integer else None


def fixed_integer(arg: int | fx.Node, what: str) -> int:
    """An argument that has to be a constant. If it is symbolic, the graph is guarded on it."""
    number = value(arg) if isinstance(arg, fx.Node) else arg
    if isinstance(number, torch.SymInt) and not torch_private.is_static(number, may_guard=True):
        raise NoMatch(f"{what} is only known at run time")
    return int(number)


def typical(size: sympy.Expr) -> sympy.Expr:
    """A number to sort symbolic sizes by."""
    return size.subs(dict.fromkeys(size.free_symbols, 1000))


def shape(node: fx.Node) -> tuple[sympy.Expr, ...]:
    return tuple(map(expression, value(node).shape))


def source(node: fx.Node) -> fx.Node:
    first = node.args[0]
    assert isinstance(first, fx.Node)
    return first


def maker_of(node: fx.Node, index: int) -> fx.Node | None:
    """The op whose result ``index`` is ``node``."""
    return source(node) if node.target is operator.getitem and node.args[1] == index else None


def results_of(node: fx.Node, index: int) -> list[fx.Node]:
    return [user for user in node.users if maker_of(user, index)]


def arguments(node: fx.Node) -> dict[str, Any]:
    """An op's arguments by name, with the defaults filled in."""
    parameters = torch_private.schema_arguments(node.target)
    named = {parameter.name: parameter.default_value for parameter in parameters}
    return named | dict(zip(named, node.args, strict=False)) | dict(node.kwargs)


def op_name(node: fx.Node) -> str:
    """``add`` for every overload of aten.add, and "" for whatever is not an aten or prims op.

    It serves printed graphs and guesses at speed. What an op means, only `known_op` tells.
    """
    if getattr(node.target, "namespace", None) not in ("aten", "prims"):
        return ""
    return str(node.target).split(".")[1]


def in_users_words(node: fx.Node) -> str:
    """For a reason in the report: the line of the user's code that made ``node``."""
    lines = re.findall(r'File ".*\n +(.+)', node.meta.get("stack_trace") or "")
    return f"`{textwrap.shorten(lines[-1], 80, placeholder=' ...')}`" if lines else "another op"


def is_float_cast(node: fx.Node) -> bool:
    return (
        node.target is CONVERT
        and dtype(node) in _WIDE_FLOATS
        and dtype(source(node)) in _WIDE_FLOATS
    )


def is_fp8_cast(node: fx.Node) -> bool:
    return node.target is CONVERT and dtype(node) in FP8_DTYPES


def keeps_order(node: fx.Node) -> bool:
    """Whether ``node`` holds the same elements as its input, in the same order."""
    if node.target is aten.slice.Tensor:
        return shape(node) == shape(source(node))
    if node.target is aten.select.int:
        return shape(source(node))[node.args[1]] == 1  # type: ignore[index]
    return node.target in _COPIES or node.target in _RESHAPES


def is_view(node: fx.Node) -> bool:
    return keeps_order(node) or node.target in (aten.permute.default, aten.expand.default)


def constant(arg: Any) -> float | None:
    """The number that ``arg`` is, or that fills it."""
    if isinstance(arg, bool | int | float):
        return arg
    if not is_tensor(arg):
        return None
    while is_view(arg):
        arg = arg.args[0]
    if arg.target is aten.full.default:
        number = arg.args[1]
    elif arg.target in (aten.scalar_tensor.default, CONVERT):
        number = constant(arg.args[0])
    else:
        return None
    return _stored_as(number, dtype(arg)) if isinstance(number, bool | int | float) else None


def _stored_as(number: float, kind: torch.dtype) -> float | None:
    if kind == torch.bool:
        return bool(number)
    if kind.is_floating_point:
        if not math.isfinite(number):
            return number if kind in _WIDE_FLOATS else None
        if abs(number) > torch.finfo(kind).max:
            return None
        # float32's own rounding is dropped, so that a scheme keeps the constants as written.
        stored = _rounded(number, kind)
        return number if math.isclose(stored, number, rel_tol=2**-24) else stored
    if kind.is_complex:
        return None
    limits = torch.iinfo(kind)
    return int(number) if limits.min <= number <= limits.max else None
