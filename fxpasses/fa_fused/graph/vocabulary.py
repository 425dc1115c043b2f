"""The ops whose meaning the matchers know. Any other op, overload or argument is opaque to them."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fa_fused.common import torch_private

aten = torch.ops.aten

# name: (the overloads that mean it, how many operands it takes)
_ELEMENTWISE = {
    **dict.fromkeys(("add", "sub", "mul", "div"), (("Tensor", "Scalar"), 2)),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), (("Tensor", "Scalar"), 2)),
    **dict.fromkeys(("bitwise_and", "bitwise_or"), (("Tensor",), 2)),
    **dict.fromkeys(("logical_and", "logical_or", "maximum", "minimum"), (("default",), 2)),
    **dict.fromkeys(("logical_not", "bitwise_not", "neg", "abs", "reciprocal"), (("default",), 1)),
    **dict.fromkeys(("exp", "tanh", "erf", "sigmoid", "sqrt", "rsqrt"), (("default",), 1)),
    "pow": (("Tensor_Scalar", "Tensor_Tensor"), 2),
    "where": (("self",), 3),
}
# A matcher reads the arguments of these by name. Their `dtype` shows in their result.
_WITH_OPTIONS = {
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), ("default", "Tensor")),
    **dict.fromkeys(("amax", "cumsum", "cat", "split_with_sizes", "bmm", "baddbmm"), ("default",)),
    "max": ("default", "dim"),
    "mean": ("dim",),
    "sum": ("dim_IntList",),
    "slice": ("Tensor",),
    "select": ("int",),
    "split": ("Tensor",),
    "unbind": ("int",),
    "var_mean": ("correction",),
    **dict.fromkeys(("slice_scatter", "select_scatter", "copy", "addcmul"), ("default",)),
    **dict.fromkeys(("view_as_real", "view_as_complex"), ("default",)),
}

_KNOWN: dict[Any, tuple[str, int | None]] = {
    getattr(getattr(aten, name), overload): (name, operands)
    for name, (overloads, operands) in (
        _ELEMENTWISE | {name: (overloads, None) for name, overloads in _WITH_OPTIONS.items()}
    ).items()
    for overload in overloads
} | {torch.ops.prims.iota.default: ("iota", None), torch_private.fma_op(): ("fma", 3)}


def known_op(node: Any) -> str:
    """The op's name, or "" if it is not listed or has an argument too many, such as ``alpha``."""
    if not isinstance(node, fx.Node) or node.op != "call_function":
        return ""
    name, operands = _KNOWN.get(node.target, ("", None))
    return name if operands is None or (len(node.args) == operands and not node.kwargs) else ""
