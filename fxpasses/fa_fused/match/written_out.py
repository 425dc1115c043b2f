"""Finds attention that is written out as matmul, softmax and matmul, in Dynamo's graph.

That is before Inductor has decomposed, padded or rescaled any of it. Whatever is not exactly the
form below is no match:

    softmax(cap(scale * q @ k^T) + masks, with one more logit for a sink) @ v
"""

from __future__ import annotations

import dataclasses
import math
import operator
from typing import Any

import torch
from torch import fx

from fa_fused import torch_private

_ALIASES = {"truediv": "div", "itruediv": "div", "imul": "mul", "iadd": "add", "concat": "cat"}
_CASTS = ("to", "float", "half", "bfloat16", "type", "type_as", "contiguous", "clone")
_HIDING_FILL = -1e4  # a masked logit at or below this weighs nothing beside any other


@dataclasses.dataclass
class WrittenOut:
    out: fx.Node
    v: fx.Node
    q: Any = None
    k: Any = None  # as [batch, heads, keys, dim], or if `is_transposed` [..., dim, keys]
    is_transposed: bool = True
    # Each is (number or node, whether it divides). The cap's come after the tanh.
    factors: list[tuple[Any, bool]] = dataclasses.field(default_factory=list)
    cap_factors: list[tuple[Any, bool]] | None = None
    biases: list[fx.Node] = dataclasses.field(default_factory=list)
    hidden: list[tuple[fx.Node, bool, float]] = dataclasses.field(default_factory=list)
    sinks: fx.Node | None = None
    dropout: float = 0.0
    chain: list[fx.Node] = dataclasses.field(default_factory=list)  # all that is S x S

    @property
    def has_equal_sizes(self) -> bool:
        """Whether a permuted operand would have had the same shape."""
        q, v = ([str(size) for size in _example(x).shape] for x in (self.q, self.v))
        return any(len({*sizes} - {"1"}) < 4 - sizes.count("1") for sizes in (q, v))

    @property
    def has_other_uses(self) -> bool:
        inside = {*self.chain, self.out}
        return any(u not in inside and _is_used(u) for node in self.chain for u in node.users)


def name_of(node: Any) -> str:
    """The same for a function, a method, an operator and their in-place forms."""
    if not isinstance(node, fx.Node) or node.op not in ("call_function", "call_method"):
        return ""
    name = str(getattr(node.target, "__name__", node.target)).strip("_")
    return _ALIASES.get(name, name)


def _is_used(node: fx.Node) -> bool:
    return node.op == "output" or bool(node.users) or _mutates(node)


def _mutates(node: fx.Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target))
    in_place = name in ("setitem", "iadd", "isub", "imul", "itruediv", "iand", "ior", "ipow")
    is_flagged = node.kwargs.get("out") is not None or bool(node.kwargs.get("inplace"))
    is_op = any(a.alias_info and a.alias_info.is_write for a in _parameters(node.target))
    return node.op.startswith("call") and (in_place or is_flagged or is_op or name.endswith("_"))


def _parameters(target: Any) -> list[Any]:
    return torch_private.schema_arguments(getattr(target, "default", target))


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _is_tensor(node: Any) -> bool:
    return torch_private.is_plain_fake(_example(node))


def _argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if len(node.args) > position else node.kwargs.get(name, default)


def _number(node: Any) -> Any:
    """The number, or the node of the symbolic number, that ``node`` is or is filled with."""
    if name_of(node) in ("full", "tensor", "scalar_tensor") and _example(node).dim() == 0:
        number = _number(node.args[name_of(node) == "full"])
        is_plain = isinstance(number, int | float)
        # It has been rounded to the tensor's dtype.
        return torch_private.stored_as(number, _example(node).dtype) if is_plain else None
    return node if isinstance(_example(node), int | float | torch.SymInt | torch.SymFloat) else None


def _product(node: Any) -> tuple[Any, Any, bool] | None:
    """The 4-D operands of a batched matmul, and whether it sums over the last axis of both."""
    operands, over_last = node.args, False
    if name_of(node) == "einsum" and isinstance(node.args[0], str):
        terms = node.args[0].replace(" ", "").replace("->", ",").split(",")
        if len(terms) != 3 or len(set(terms[0] + terms[2][-1:])) != 5 or len(terms[0]) != 4:
            return None
        batch, row, summed, column = terms[0][:2], terms[0][2], terms[0][3], terms[2][-1]
        over_last = terms[1] == batch + column + summed
        if terms[2] != batch + row + column or not (
            over_last or terms[1] == batch + summed + column
        ):
            return None
        operands = node.args[1] if isinstance(node.args[1], list | tuple) else node.args[1:]
    elif name_of(node) != "matmul" or node.kwargs:
        return None
    is_plain = len(operands) == 2 and all(
        _is_tensor(x) and _example(x).dim() == 4 for x in operands
    )
    return (operands[0], operands[1], over_last) if is_plain else None


def find_written_out(graph: fx.Graph) -> list[WrittenOut]:
    found = []
    for node in graph.nodes:
        if name_of(node) and (product := _product(node)) and not product[2]:
            attention = WrittenOut(node, product[1])
            if _read_weights(attention, product[0]) and _is_undisturbed(attention):
                found.append(attention)
    return found


def look_alikes(graph: fx.Graph, found: list[WrittenOut]) -> list[fx.Node]:
    """The softmax calls that Inductor's attention patterns could mistake, as they check no dims."""
    ambiguous = {
        node for attention in found if attention.has_equal_sizes for node in attention.chain
    }
    return [
        node
        for node in graph.nodes
        if name_of(node) == "softmax"
        and _is_tensor(node)
        and (node in ambiguous or _argument(node, 1, "dim") not in (-1, _example(node).dim() - 1))
    ]


def _as_seen_by(reader: fx.Node, node: Any) -> Any:
    """The last in-place op on ``node`` before ``reader``: Dynamo still uses its old name."""
    users = node.users if isinstance(node, fx.Node) else ()
    writers = [user for user in users if user < reader and _mutates(user) and user.args[0] is node]
    return max(writers, default=node)


def _is_undisturbed(attention: WrittenOut) -> bool:
    """Whether nothing else is written to between the first matmul and the last."""
    node = attention.chain[-1]
    while node is not attention.out:
        if _mutates(node) and node not in attention.chain:
            return False
        node = node.next
    return True


def _is_cast(node: Any) -> bool:
    if name_of(node) not in _CASTS or not _is_tensor(node.args[0]):
        return False
    before, after = _example(node.args[0]), _example(node)
    return after.is_floating_point() and after.itemsize > 1 and before.device == after.device


def _read_weights(attention: WrittenOut, node: Any) -> bool:
    drops_sink = False
    while name_of(node) != "softmax":
        if name_of(node) == "dropout" and _argument(node, 2, "training", True):
            attention.dropout = _argument(node, 1, "p", 0.5)
        elif (
            name_of(node) == "getitem" and node.args[1] == (..., slice(None, -1)) and not drops_sink
        ):
            drops_sink = True
        elif name_of(node) != "dropout" and not _is_cast(node):
            return False
        attention.chain.append(node)
        node = node.args[0]
    attention.chain.append(node)
    if _argument(node, 1, "dim") not in (-1, 3) or not node.args:
        return False
    node = _before_shift(attention, _as_seen_by(node, node.args[0]))
    if drops_sink:
        if name_of(node) != "cat" or _argument(node, 1, "dim") not in (-1, 3):
            return False
        attention.chain.append(node)
        node, *sinks = node.args[0]
        if len(sinks) != 1 or not _is_one_for_each_head(_example(sinks[0])):
            return False
        attention.sinks = sinks[0]
    return _read_logits(attention, node)


def _is_one_for_each_head(sinks: torch.Tensor) -> bool:
    def is_constant(dim: int) -> bool:
        return any(
            isinstance(x, int) and x == n
            for x, n in ((sinks.shape[dim], 1), (sinks.stride(dim), 0))
        )

    return is_constant(0) and is_constant(2) and sinks.shape[3] == 1


def _before_shift(attention: WrittenOut, node: Any) -> Any:
    """Subtracting each row's maximum changes no softmax."""
    if name_of(node) != "sub" or node.kwargs:
        return node
    logits, shift, steps = node.args[0], node.args[1], [node]
    if name_of(shift) in ("getattr", "getitem") and shift.args[1] in ("values", 0):
        steps.append(shift)
        shift = shift.args[0]
    if name_of(shift) not in ("max", "amax") or shift.args[0] is not logits:
        return node
    if _argument(shift, 1, "dim") not in (-1, 3) or not _argument(shift, 2, "keepdim"):
        return node
    attention.chain += [*steps, shift]
    return logits


def _read_logits(attention: WrittenOut, node: Any) -> bool:
    sizes = _is_tensor(node) and str(_example(node).shape)
    while _is_tensor(node) and name_of(node) and str(_example(node).shape) == sizes:
        attention.chain.append(node)
        if product := _product(node):
            attention.q, attention.k, attention.is_transposed = *product[:2], not product[2]
            return True
        node = _as_seen_by(node, node.args[0] if _is_cast(node) else _step_back(attention, node))
    return False


def _step_back(attention: WrittenOut, node: fx.Node) -> Any:
    """Notes what ``node`` does to the logits, and returns those that it does it to."""
    name, arguments = name_of(node), node.args
    # Read backwards, masks come first: one that is scaled or capped afterwards is no match.
    may_mask = not attention.factors and attention.cap_factors is None
    if name == "tanh" and attention.cap_factors is None:
        attention.cap_factors, attention.factors = attention.factors, []
        return arguments[0]
    if node.kwargs or len(arguments) < 2:
        return None
    if name in ("mul", "div"):
        logits, factor = (
            arguments if name == "div" or _number(arguments[0]) is None else arguments[::-1]
        )
        attention.factors.append((_number(factor), name == "div"))
        return None if attention.factors[-1][0] is None else logits
    if name == "add" and may_mask and all(map(_is_tensor, arguments)):
        logits, bias = arguments if _leads_to_product(arguments[0]) else arguments[::-1]
        attention.biases.append(bias)  # type: ignore[arg-type]
        return logits if _example(bias).is_floating_point() else None
    if name in ("masked_fill", "where") and may_mask and len(arguments) == 3:
        if name == "masked_fill":
            logits, flags, fill, hides = *arguments, True
        else:
            flags, logits, fill = (
                arguments if node.op == "call_function" else (arguments[1], *arguments[::2])
            )
            logits, fill, hides = (
                (logits, fill, False) if _number(logits) is None else (fill, logits, True)
            )
        if isinstance(fill := _number(fill), int | float) and fill <= _HIDING_FILL:
            attention.hidden.append((flags, hides, fill))  # type: ignore[arg-type]
            return logits
    return None


def _leads_to_product(node: Any) -> bool:
    while name_of(node) in (*_CASTS, "mul", "div", "add", "tanh", "masked_fill", "where"):
        if name_of(node) in ("mul", "add", "where"):
            return any(map(_leads_to_product, node.args))
        node = node.args[0]
    return bool(name_of(node) and _product(node))


def marker_arguments(attention: WrittenOut) -> dict[str, Any]:
    """Adds nodes for the arguments of the equal SDPA call. Unless it is fused, they die unused."""
    graph = attention.out.graph

    def call(function: Any, *args: Any) -> Any:
        is_constant = not any(isinstance(arg, fx.Node) for arg in args)
        return function(*args) if is_constant else graph.call_function(function, args)

    def product(factors: list[tuple[Any, bool]]) -> Any:
        result: Any = 1.0
        for factor, divides in factors:
            result = call(operator.truediv if divides else operator.mul, result, factor)
        return result

    mask: Any = None
    for flags, hides, fill in attention.hidden:
        # A row that is filled throughout has equal logits, and so does one that this absorbs.
        fill = fill if fill == -math.inf else torch.finfo(torch.bfloat16).min
        bias = call(torch.where, flags, *((fill, 0.0) if hides else (0.0, fill)))
        mask = bias if mask is None else call(torch.minimum, mask, bias)
    for bias in attention.biases:
        mask = bias if mask is None else call(torch.add, mask, bias)
    scale = product(attention.factors)
    softcap = None if attention.cap_factors is None else product(attention.cap_factors)
    sinks = attention.sinks and call(operator.getitem, attention.sinks, (0, slice(None), 0, 0))
    return {
        "query": attention.q,
        "key": call(torch.transpose, attention.k, 2, 3) if attention.is_transposed else attention.k,
        "value": attention.v,
        "attn_mask": mask,
        "dropout_p": attention.dropout,
        "is_causal": False,
        "scale": scale if softcap is None else call(operator.mul, scale, softcap),
        "softcap": softcap,
        "sinks": sinks,
        "has_other_uses": attention.has_other_uses,
    }
