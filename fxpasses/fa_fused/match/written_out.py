"""Matches attention that is written out as matmul, softmax and matmul.

It reads the functional ATen graph before Inductor's patterns change it. There every spelling has
become the same few ops, and a change in place is one more op on the path, so none goes unseen.
Whatever is not exactly this form is declined, with the reason:

    softmax(cap(scale * q @ k^T) + masks, with one more logit for a sink) @ v
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from fa_fused.graph import layout as layouts
from fa_fused.graph.folding import folded
from fa_fused.graph.nodes import (
    NoMatch,
    arguments,
    constant,
    dtype,
    expression,
    in_users_words,
    is_float_cast,
    is_tensor,
    is_view,
    shape,
    source,
    value,
)
from fa_fused.graph.vocabulary import known_op
from fa_fused.match.softmax import Product, Suspect, product_at

HIDING_FILL = -9984  # -1e4 in bf16. A logit at or below it weighs nothing beside a real one.
_MOST_PATHS = 64


class Bias(NamedTuple):
    """``logits + factor * tensor``."""

    at: fx.Node
    tensor: fx.Node
    factor: float


class Fill(NamedTuple):
    """Logits become ``factor`` where ``tensor`` equals ``hides``."""

    at: fx.Node
    tensor: fx.Node
    factor: float
    hides: bool


class _Scale(NamedTuple):
    at: fx.Node
    factor: float


class _Tanh(NamedTuple):
    at: fx.Node


_Step = Bias | Fill | _Scale | _Tanh


@dataclasses.dataclass
class WrittenOut:
    scores: Product = dataclasses.field(init=False)  # q @ k^T
    result: Product  # weights @ v
    sizes: tuple[sympy.Expr, ...]  # of the softmax, without a sink: [..., queries, keys]
    group: int = 1  # how many heads' queries are stacked as the rows of one matmul
    scale: float = 1.0
    softcap: float | None = None
    masks: list[Bias | Fill] = dataclasses.field(default_factory=list)  # in the program's order
    sinks: fx.Node | None = None  # [..., heads, queries, 1]
    dropout: float = 0.0
    chain: set[fx.Node] = dataclasses.field(default_factory=set)  # all that is S x S

    @property
    def has_other_uses(self) -> bool:
        inside = self.chain | set(self.result.nodes)
        users = (user for node in self.chain for user in node.users if user not in inside)
        return any(not isinstance(user.meta.get("val"), torch.SymInt | int) for user in users)


def match_written_out(suspect: Suspect) -> WrittenOut:
    softmax, result = suspect.softmax, product_at(suspect.out)
    weights, logits = softmax.nodes[-1], softmax.logits
    assert result is not None
    if softmax.dim != len(shape(weights)) - 1 or softmax.dim == 0:
        raise NoMatch("the softmax is not over the last dimension")
    if result.bias is not None or result.alpha != 1:
        raise NoMatch("the matmul with V also scales or adds")
    attention = WrittenOut(result, shape(weights), chain=set(softmax.nodes))
    if _read_weights(attention, result.left, weights):
        logits = _read_sinks(attention, logits)
    _apply(attention, _read_logits(attention, logits))
    rows = [shape(each.left)[1] for each in (attention.scores, result)]
    groups = {layouts.exact_quotient(count, attention.sizes[-2]) for count in rows}
    group = groups.pop()
    if groups or group is None or not group.is_Integer:
        raise NoMatch("the matmuls and the softmax do not have the same rows")
    attention.group = int(group)
    return attention


def _behind_views(node: fx.Node) -> list[fx.Node] | None:
    """``node``, back to what computes it. None if views between them move any element."""
    chain = [node]
    while is_view(node) or is_float_cast(node):
        chain.append(node := source(node))
    layout: layouts.Layout | None = layouts.row_major(shape(node))
    for view in reversed(chain[:-1]):
        layout = layout and layouts.after(view, layout)
    is_same = layout == layouts.row_major(shape(chain[0]))
    return chain if is_same and shape(node)[-1:] == shape(chain[0])[-1:] else None


def _unknown(what: str, node: fx.Node) -> NoMatch:
    if node.op == "placeholder":
        return NoMatch(f"the {what} are an input of the graph, which may break inside attention")
    step = in_users_words(node)
    return NoMatch(f"the {what} go through {step}, which attention kernels cannot follow")


def _read_weights(attention: WrittenOut, node: fx.Node, weights: fx.Node) -> bool:
    """From the last matmul back to the softmax. Returns whether a sink's weight is dropped."""
    drops_sink = False
    while chain := _behind_views(node):
        attention.chain.update(chain)
        if (node := chain[-1]) is weights:
            return drops_sink
        if not drops_sink and _drops_last_key(node):
            drops_sink, node = True, source(node)
        elif kept := _before_dropout(attention, node):
            node = kept
        else:
            raise _unknown("weights", node)
    raise NoMatch("the weights are rearranged before they meet V")


def _drops_last_key(node: fx.Node) -> bool:
    if known_op(node) != "slice":
        return False
    given, before = arguments(node), shape(source(node))
    is_last_dim = given["dim"] % len(before) == len(before) - 1
    is_one_less = sympy.expand(before[-1] - shape(node)[-1]) == 1
    return is_last_dim and is_one_less and given["start"] in (0, None) and given["step"] == 1


def _before_dropout(attention: WrittenOut, node: fx.Node) -> fx.Node | None:
    """``(rand > p) * weights * c``. This only names the reason: no site with dropout is fused."""
    dropped: Any = node.args[0] if known_op(node) == "mul" else None
    if known_op(dropped) != "mul" or known_op(kept := dropped.args[0]) != "gt":
        return None
    if torch.Tag.nondeterministic_seeded not in getattr(source(kept).target, "tags", ()):
        return None
    attention.dropout = constant(kept.args[1]) or 1.0
    return dropped.args[1] if is_tensor(dropped.args[1]) else None


def _read_sinks(attention: WrittenOut, node: fx.Node) -> fx.Node:
    """``cat([logits, sinks], -1)``. Returns the logits."""
    chain = _behind_views(node)
    given = arguments(chain[-1]) if chain and known_op(chain[-1]) == "cat" else None
    if not chain or not given or len(given["tensors"]) != 2 or given["dim"] not in (-1, 3):
        raise NoMatch("the last key's weight is dropped, and that key is not a sink")
    logits, sinks = given["tensors"]
    while is_float_cast(sinks) and dtype(sinks).itemsize > dtype(source(sinks)).itemsize:
        sinks = source(sinks)
    sizes, steps = shape(sinks), tuple(map(expression, value(sinks).stride()))
    is_by_head = len(sizes) == 4 and all(sizes[dim] == 1 or steps[dim] == 0 for dim in (0, 2))
    if not is_by_head or sizes[3] != 1 or shape(chain[-1]) != attention.sizes:
        raise NoMatch("the sinks are not one logit for each head")
    attention.chain.update(chain)
    attention.sinks, attention.sizes = sinks, shape(logits)
    return logits


def _read_logits(attention: WrittenOut, logits: fx.Node) -> tuple[_Step, ...]:
    """Finds the first matmul, and returns the steps from it to ``logits``.

    Either side of a sum may hold the scores, so this searches, and takes the shortest path.
    """
    paths: list[tuple[fx.Node, tuple[_Step, ...], list[fx.Node]]] = [(logits, (), [])]
    misses = []
    for node, steps, nodes in paths:
        chain = _behind_views(node)
        if chain and (scores := product_at(chain[-1])):
            attention.scores = scores
            attention.chain.update(nodes, chain, scores.nodes)
            return (*_steps_of(scores), *steps)
        if not chain or shape(chain[-1])[-2:] != attention.sizes[-2:]:
            misses.append(NoMatch("the logits are rearranged before the softmax"))
            continue
        earlier = [each for each in _steps_to(chain[-1]) if _is_whole(each[0], chain[-1])]
        if not earlier or len(paths) > _MOST_PATHS:
            misses.append(_unknown("logits", chain[-1]))
            continue
        paths += [(before, (step, *steps), nodes + chain) for before, step in earlier]
    raise misses[0]


def _is_whole(operand: Any, result: fx.Node) -> bool:
    """Whether it is not broadcast. Equal sizes may have different symbols, but none is 1."""
    if not is_tensor(operand):
        return False
    sizes = ((1,) * len(shape(result)) + shape(operand))[-len(shape(result)) :]
    return all((a == 1) == (b == 1) for a, b in zip(sizes, shape(result), strict=True))


def _steps_of(scores: Product) -> Iterator[_Step]:
    node = scores.nodes[-1]
    alpha, beta = (folded(number, may_guard=True) for number in (scores.alpha, scores.beta))
    if alpha is None or beta is None:
        raise NoMatch("the softmax scale is only known at run time")
    yield _Scale(node, alpha)
    if scores.bias is not None:
        yield Bias(node, scores.bias, beta)


def _steps_to(node: fx.Node) -> Iterator[tuple[Any, _Step]]:
    """Each way to read ``node`` as one step on some logits, with those logits."""
    name = known_op(node)
    operands: Any = node.args
    if name == "tanh":
        yield operands[0], _Tanh(node)
    elif name == "where":
        flags, *sides = operands
        for hides, (fill, logits) in ((True, sides), (False, sides[::-1])):
            if (number := folded(fill)) is not None:
                yield logits, Fill(node, flags, number, hides)
    elif name in ("mul", "div", "add", "sub"):
        for logits, other in (operands, operands[::-1])[: 1 + (name in ("mul", "add"))]:
            if name in ("add", "sub"):
                if is_tensor(other):
                    yield logits, Bias(node, other, 1.0 if name == "add" else -1.0)
                elif other == 0:
                    yield logits, _Scale(node, 1.0)
            elif number := folded(other, may_guard=True):
                yield logits, _Scale(node, number if name == "mul" else 1 / number)


def _apply(attention: WrittenOut, steps: tuple[_Step, ...]) -> None:
    """Brings the steps to one scale, one cap, and masks that come after both."""
    for step in steps:
        if isinstance(step, _Tanh):
            if attention.masks or attention.softcap is not None:
                raise NoMatch("the soft cap comes after a mask, or after another cap")
            attention.softcap = 1.0
        elif isinstance(step, _Scale):
            if not math.isfinite(step.factor) or (attention.masks and step.factor <= 0):
                raise NoMatch("the softmax scale is not a positive number")
            attention.scale *= step.factor
            attention.softcap = attention.softcap and attention.softcap * step.factor
            attention.masks = [m._replace(factor=m.factor * step.factor) for m in attention.masks]
        elif dtype(step.tensor).itemsize > max(4, dtype(attention.result.left).itemsize):
            raise NoMatch("a bias has more than 32 bits")
        elif shape(step.at)[-2:] != attention.sizes[-2:]:
            raise NoMatch("the logits are rearranged before the softmax")
        else:
            attention.masks.append(step)
    if not all(m.factor <= HIDING_FILL for m in attention.masks if isinstance(m, Fill)):
        raise NoMatch("masked logits get a value above -1e4, which may not hide them")
