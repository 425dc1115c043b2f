"""Finds each softmax that lies between two batched matmuls, in a functional ATen graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import fx

from fa_fused.graph.nodes import arguments, aten, dtype, is_float_cast, is_tensor, shape, source
from fa_fused.graph.vocabulary import known_op

_MOST_STEPS = 64  # how far from a softmax its matmuls are looked for
_LINEARS = (aten.mm.default, aten.addmm.default, aten.convolution.default)


class Product(NamedTuple):
    """``alpha * left @ right + beta * bias``, on 3-D tensors."""

    nodes: tuple[fx.Node, ...]  # the result is the last
    left: fx.Node
    right: fx.Node
    alpha: Any = 1
    bias: fx.Node | None = None
    beta: Any = 1


class Softmax(NamedTuple):
    nodes: tuple[fx.Node, ...]  # the weights are the last
    logits: fx.Node
    dim: int


class Suspect(NamedTuple):
    """It looks like attention. Whether it is, `match_written_out` decides."""

    softmax: Softmax
    out: fx.Node  # the nearest matmul after it


def find_suspects(graph: fx.Graph) -> list[Suspect]:
    suspects = []
    for node in graph.find_nodes(op="call_function", target=aten.div.Tensor):
        if softmax := _softmax_at(node):
            is_scores = functools.partial(_is_scores, shape(node))
            scores = nearest(node, lambda x: x.all_input_nodes, is_scores, _is_linear)
            out = nearest(node, lambda x: x.users, product_at, _is_linear)
            if scores and out:
                suspects.append(Suspect(softmax, out))
    return suspects


def _is_scores(sizes: tuple[Any, ...], node: fx.Node) -> bool:
    if node.op == "placeholder":  # the graph may break between the first matmul and the softmax
        return is_tensor(node) and shape(node) == sizes
    return product_at(node) is not None


def nearest(
    start: fx.Node,
    neighbours: Callable[[fx.Node], Iterable[fx.Node]],
    is_wanted: Callable[[fx.Node], Any],
    is_end: Callable[[fx.Node], bool],
) -> fx.Node | None:
    """Searches breadth first, and not far."""
    nodes = [start]
    for node in nodes:
        if is_wanted(node):
            return node
        if len(nodes) < _MOST_STEPS and not is_end(node):
            nodes += [each for each in neighbours(node) if each not in nodes]
    return None


def _is_linear(node: fx.Node) -> bool:
    return node.target in _LINEARS or (node.op != "output" and _is_number(node))


def _is_number(node: fx.Node) -> bool:
    return not is_tensor(node) and not isinstance(node.meta.get("val"), tuple | list | dict)


def product_at(node: fx.Node) -> Product | None:
    name = known_op(node)
    if name == "bmm":
        return Product((node,), *node.args)  # type: ignore[arg-type]
    if name == "baddbmm":
        given = arguments(node)
        bias = None if given["beta"] == 0 else given["self"]
        return Product(
            (node,), given["batch1"], given["batch2"], given["alpha"], bias, given["beta"]
        )
    return _summed_product(node) if name == "sum" else None


def _summed_product(total: fx.Node) -> Product | None:
    """Under coordinate descent tuning, Inductor spells a matmul of one row as a sum of products."""
    given, terms = arguments(total), source(total)
    if known_op(terms) != "mul" or given["keepdim"] or list(given["dim"] or ()) != [2]:
        return None
    factors: Any = terms.args
    for factor, dims in zip(factors, ((-1, 3), (1,)), strict=True):
        is_unsqueezed = is_tensor(factor) and factor.target is aten.unsqueeze.default
        if not is_unsqueezed or factor.args[1] not in dims or len(shape(factor)) != 4:
            return None
    left, right = map(source, factors)
    pairs = (shape(left)[0], shape(right)[0]), (shape(left)[2], shape(right)[1])
    if any((a == 1) != (b == 1) for a, b in pairs) or dtype(total) != dtype(terms):
        return None
    casts = [user for user in total.users if is_float_cast(user) and len(total.users) == 1]
    return Product((*factors, terms, total, *casts), left, right)


def _softmax_at(weights: fx.Node) -> Softmax | None:
    """``exp(x) / exp(x).sum(dim)``, where each row's maximum may have been taken off x."""
    powers: Any
    powers, total = weights.args
    if known_op(weights) != "div" or known_op(powers) != "exp" or known_op(total) != "sum":
        return None
    dim = _reduced_dim(total, powers)
    if dim is None or not dtype(total).is_floating_point:  # type: ignore[arg-type]
        return None
    nodes: list[Any] = [powers, total, weights]
    logits, inner = source(powers), source(powers)
    while True:
        casts = []
        while is_float_cast(inner):
            casts.append(inner)
            inner = source(inner)
        if not (shift := _shift_at(inner, dim)):
            return Softmax(tuple(nodes), logits, dim)
        nodes[:0] = *shift, *casts
        logits = inner = source(inner)


def _shift_at(node: fx.Node, dim: int) -> list[fx.Node]:
    """The nodes of ``x - x.amax(dim)``, if that is what ``node`` is."""
    if known_op(node) != "sub" or not all(map(is_tensor, node.args)):
        return []
    nodes: list[Any] = [node.args[1], node]
    if nodes[0].target is operator.getitem and nodes[0].args[1] == 0:
        nodes.insert(0, source(nodes[0]))
    is_maximum = known_op(nodes[0]) in ("amax", "max")
    return nodes if is_maximum and _reduced_dim(nodes[0], source(node)) == dim else []


def _reduced_dim(reduction: Any, tensor: fx.Node) -> int | None:
    """The one dimension of ``tensor`` that is reduced, and kept with size 1."""
    given, rank = arguments(reduction), len(shape(tensor))
    dims: Any = [given["dim"]] if isinstance(given.get("dim"), int) else given.get("dim") or ()
    is_plain = source(reduction) is tensor and given.get("keepdim") and len(dims) == 1
    return dims[0] % rank if is_plain and rank else None
