"""Adds nodes to a post-grad graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from fa_fused.common import torch_private
from fa_fused.graph.nodes import (
    CONVERT,
    NoMatch,
    aten,
    dtype,
    expression,
    is_tensor,
    shape,
    typical,
    value,
)

_INHERITED_META = ("stack_trace", "nn_module_stack", "custom")


class Builder:
    """Makes each distinct node once, so that layers share what they derive from one mask.

    New nodes go before ``anchor``, and `finish` sorts out those whose inputs come later.
    Only ops that Inductor lowers may be used: decompositions have run already.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.anchor = graph.output_node()
        self._fake_mode = torch_private.fake_mode_of(graph)
        self._made: dict[tuple[Any, str], fx.Node] = {}
        self._added: set[fx.Node] = set()
        inputs = graph.find_nodes(op="placeholder")
        self._size_inputs = [n for n in inputs if isinstance(n.meta.get("val"), torch.SymInt)]

    @property
    def has_added(self) -> bool:
        return bool(self._added)

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        key = (target, repr((args, kwargs)))
        if key not in self._made:
            self._made[key] = self.call_anew(target, *args, **kwargs)
        return self._made[key]

    def call_anew(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        """For a node whose results the user may get: two of those must not share memory."""
        fake_args, fake_kwargs = fx.map_arg((args, kwargs), value)
        result = torch_private.run_fake(self._fake_mode, target, fake_args, fake_kwargs)
        with self.graph.inserting_before(self.anchor):
            node = self.graph.call_function(target, args, kwargs)
        node.meta = {k: v for k, v in self.anchor.meta.items() if k in _INHERITED_META}
        node.meta["val"] = result
        self._added.add(node)
        return node

    def size(self, size: sympy.Expr) -> int | fx.Node:
        """A size as an argument: from the graph's inputs if it can be, else from any tensor."""
        found = self._from_inputs(size)
        if found is not None:
            return found
        for node in filter(is_tensor, self.graph.nodes):
            if size in shape(node):
                return self.call(aten.sym_size.int, node, shape(node).index(size))
        if operands := _operands(size):
            return self._combined(size, [self.size(part) for part in operands])
        raise NoMatch(f"the size {size} is not available in the graph")

    def sizes(self, sizes: Sequence[sympy.Expr]) -> list[int | fx.Node]:
        return [self.size(sympy.sympify(size)) for size in sizes]

    def _from_inputs(self, size: sympy.Expr) -> int | fx.Node | None:
        if size.is_Integer:
            return int(size)
        if size.is_Symbol:
            return next((node for node in self._size_inputs if expression(node) == size), None)
        parts: list[Any] = [self._from_inputs(part) for part in _operands(size)]
        if parts and None not in parts:
            return self._combined(size, parts)
        return None

    def _combined(self, size: sympy.Expr, parts: list[int | fx.Node]) -> int | fx.Node:
        combine = functools.partial(self.call, operator.add if size.is_Add else operator.mul)
        return functools.reduce(combine, parts)

    def read_sizes_from_inputs(self) -> None:
        """Asking a tensor for its size would count as a use of it, and keep it alive."""
        for target in (aten.sym_size.int, aten.sym_numel.default):
            for node in self.graph.find_nodes(op="call_function", target=target):
                size = self._from_inputs(expression(node))
                if size is None or node in self._added:
                    continue
                for user in list(node.users):
                    arguments: Any = user.args, user.kwargs
                    user.args, user.kwargs = fx.map_arg(
                        arguments, functools.partial(_swapped, node, size)
                    )
                self.erase(node)

    def erase(self, node: fx.Node) -> None:
        """FX lets a node be inserted beside an erased one, and its order is then broken."""
        if node is self.anchor:
            self.anchor = node.next
        self.graph.erase_node(node)

    def item(self, node: fx.Node, index: int) -> fx.Node:
        return self.call(operator.getitem, node, index)

    def cast(self, node: fx.Node, to: torch.dtype) -> fx.Node:
        return node if dtype(node) == to else self.call(CONVERT, node, to)

    def reshape(self, node: fx.Node, sizes: Sequence[sympy.Expr]) -> fx.Node:
        if shape(node) == tuple(sizes):
            return node
        return self.call(aten.reshape.default, node, self.sizes(sizes))

    def expand(self, node: fx.Node, sizes: Sequence[sympy.Expr]) -> fx.Node:
        if shape(node) == tuple(sizes):
            return node
        return self.call(aten.expand.default, node, self.sizes(sizes))

    def permute(self, node: fx.Node, order: Sequence[int]) -> fx.Node:
        if list(order) == sorted(order):
            return node
        return self.call(aten.permute.default, node, list(order))

    def full(self, sizes: list[Any], fill: Any, kind: torch.dtype, device: torch.device) -> fx.Node:
        return self.call(aten.full.default, sizes, fill, dtype=kind, device=device)

    def arange(self, count: int | fx.Node, kind: torch.dtype, device: torch.device) -> fx.Node:
        options = {"dtype": kind, "device": device, "requires_grad": False}
        return self.call(torch.ops.prims.iota.default, count, start=0, step=1, **options)

    def where(self, flags: fx.Node, a: fx.Node | float, b: fx.Node | float) -> fx.Node:
        """A number takes the dtype of the other side, or int64 beside another number."""
        kind = next((dtype(x) for x in (a, b) if isinstance(x, fx.Node)), torch.int64)
        device = value(flags).device
        sides = (x if isinstance(x, fx.Node) else self.full([], x, kind, device) for x in (a, b))
        return self.call(aten.where.self, flags, *sides)

    def with_strides_of(self, node: fx.Node, original: fx.Node) -> fx.Node:
        """Later ops, such as as_strided or a GEMM, were traced for the original's strides."""
        if significant_strides(node) == significant_strides(original):
            return node
        strides = [expression(stride) for stride in value(original).stride()]
        if all(stride.is_Integer for stride in strides):
            return self.call(torch_private.force_stride_order_op(), node, self.sizes(strides))
        # Inductor cannot order symbolic strides for that op, but keeps to those of a clone.
        order = sorted(range(len(strides)), key=lambda dim: -typical(strides[dim]))
        dense = self.call(
            aten.clone.default, self.permute(node, order), memory_format=torch.contiguous_format
        )
        return self.permute(dense, [order.index(dim) for dim in range(len(order))])

    def replace(self, results: Mapping[fx.Node, fx.Node]) -> None:
        """Puts each new node in the place of an old one, unless one needs what it replaces."""
        earliest, pending, seen = min(results), list(results.values()), set()
        while pending:
            node = pending.pop()
            if node in results:
                raise NoMatch("an input of the fused op is computed from one of its results")
            if node not in seen and (node > earliest or node in self._added):
                seen.add(node)
                pending += node.all_input_nodes
        for old, new in results.items():
            old.replace_all_uses_with(new)

    def finish(self) -> None:
        """Restores a valid order, and drops whatever is unused: new nodes and replaced ones."""
        torch_private.sort_topologically(self.graph)
        # The GPU attention ops count as random, for their dropout, and would be kept.
        self.graph.eliminate_dead_code(
            lambda node: node.target not in torch_private.ATTENTION_OPS and node.is_impure()
        )
        self.graph.lint()


def apply_rewrite(graph: fx.Graph, rewrite: Callable[..., Any], *args: Any) -> Any:
    """Gives ``rewrite`` a new builder, and finishes the graph if it added a node."""
    builder = Builder(graph)
    result = rewrite(builder, *args)
    if builder.has_added:
        builder.finish()
    return result


def _operands(size: sympy.Expr) -> Sequence[sympy.Expr]:
    """Of a sum or a product. Two equal sizes multiply to a power."""
    if size.is_Pow and size.exp.is_Integer:
        return [size.base] * int(size.exp)
    return size.args if size.is_Add or size.is_Mul else ()


def significant_strides(node: fx.Node) -> list[sympy.Expr]:
    pairs = zip(shape(node), value(node).stride(), strict=True)
    return [sympy.expand(expression(stride)) for size, stride in pairs if size != 1]


def is_heads_first(node: fx.Node) -> bool:
    """Whether ``[batch, heads, tokens, dim]`` is dense in that order, and not also by token."""
    sizes = shape(node)
    dense = [sympy.expand(sympy.prod(sizes[i + 1 :])) for i, size in enumerate(sizes) if size != 1]
    return 1 not in sizes[1:3] and significant_strides(node) == dense


def _swapped(old: fx.Node, new: int | fx.Node, arg: fx.Node) -> int | fx.Node:
    return new if arg is old else arg
