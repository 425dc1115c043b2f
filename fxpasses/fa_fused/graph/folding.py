"""Works out numbers that a graph computes from constants, such as ``torch.tensor(64).sqrt()``."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from fa_fused.common import torch_private
from fa_fused.graph.nodes import CONVERT, aten, constant, is_tensor, is_view, shape, source, value

_MOST_OPS = 16
_LITERAL = aten.lift_fresh_copy.default  # what `torch.tensor(...)` becomes
_SYMBOLIC = (torch.SymInt, torch.SymFloat)


def folded(arg: Any, may_guard: bool = False) -> float | None:
    """The number that fills ``arg``. ``may_guard``: sizes that it depends on become static."""
    if (number := constant(arg)) is not None or not isinstance(arg, fx.Node):
        return number
    while is_view(arg):
        arg = source(arg)
    nodes = _constant_ops(arg)
    sizes = [value(node) for node in nodes if not is_tensor(node)]
    if not nodes or not all(torch_private.is_static(size, may_guard) for size in sizes):
        return None
    results: dict[fx.Node, Any] = {}
    with torch_private.real_tensors():
        for node in nodes:
            results[node] = _evaluate(node, results)
        return float(results[arg])


def _constant_ops(result: fx.Node) -> list[fx.Node]:
    """All that ``result`` is computed from, in order, if that is only literals and sizes."""
    nodes, pending = set(), [result]
    while pending:
        nodes.add(node := pending.pop())
        if isinstance(node.meta.get("val"), _SYMBOLIC):
            continue
        is_number = is_tensor(node) and set(shape(node)) <= {1}
        if len(nodes) > _MOST_OPS or not (is_number and _is_pure(node)):
            return []
        if node.target is not _LITERAL:
            pending += [arg for arg in node.all_input_nodes if arg not in nodes]
    return sorted(nodes)


def _is_pure(node: fx.Node) -> bool:
    if node.target is _LITERAL:
        return source(node).op == "get_attr" and not value(node).is_meta
    tags = getattr(node.target, "tags", ())
    is_arithmetic = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    is_plain = node.target in (CONVERT, aten.scalar_tensor.default, aten.full.default)
    is_arithmetic &= getattr(node.target, "namespace", "") == "aten"
    return not value(node).is_complex() and (is_plain or is_view(node) or is_arithmetic)


def _evaluate(node: fx.Node, results: dict[fx.Node, Any]) -> Any:
    if isinstance(held := value(node), _SYMBOLIC):
        number = torch_private.symbolic_expression(held)
        return int(number) if isinstance(held, torch.SymInt) else float(number)
    if node.target is _LITERAL:
        return operator.attrgetter(str(source(node).target))(node.graph.owning_module).cpu()
    args, kwargs = fx.map_arg((node.args, node.kwargs), results.__getitem__)
    on_cpu = {"device": "cpu"} if "device" in kwargs else {}
    return node.target(*args, **kwargs | on_cpu)  # type: ignore[operator]
