"""Moves a residual add into the linear before it, where the add would be a launch of its own."""

from __future__ import annotations

import contextlib
import dataclasses

from torch import fx

from fa_fused.common.report import LinearSite
from fa_fused.graph import fusability
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import NoMatch, aten, dtype, is_tensor, maker_of, shape, source, value
from fa_fused.match.linear import behind_reshapes
from fa_fused.passes.linears import SITES
from fa_kernels.linear.op import LINEAR


def fuse_linear_residuals(builder: Builder, sites: list[LinearSite]) -> list[LinearSite]:
    sites = list(sites)
    for add in builder.graph.find_nodes(op="call_function", target=aten.add.Tensor):
        for product, residual in (add.args, add.args[::-1]) if _is_lone_add(add) else ():
            with contextlib.suppress(NoMatch):
                (index,) = _fuse(builder, add, _own_result(product), residual).meta[SITES]
                fused_with = (*sites[index].fused_with, "residual add")
                sites[index] = dataclasses.replace(sites[index], fused_with=fused_with)
                break
    return sites


def _is_lone_add(add: fx.Node) -> bool:
    """Of two tensors like itself, which Inductor could fuse with nothing."""
    if len(add.args) != 2 or add.kwargs.get("alpha", 1) != 1 or not all(map(is_tensor, add.args)):
        return False
    kinds = {(shape(x), dtype(x), value(x).device) for x in (add, *add.all_input_nodes)}
    is_stored = all(map(fusability.is_in_memory, add.all_input_nodes))
    return len(kinds) == 1 and is_stored and fusability.is_read_from_memory(add)


def _own_result(product: fx.Node) -> fx.Node:
    """The one result of a linear node, if ``product`` is that and its only use."""
    result = behind_reshapes(product)
    if (linear := maker_of(result, 0)) is None:
        raise NoMatch
    if len(linear.meta.get(SITES, ())) != 1 or linear.kwargs["backend"] == "triton":
        raise NoMatch
    path = fusability.between([result], product, []) | {result}
    if any(len(node.users) != 1 for node in path) or len(value(linear)) != 1:
        raise NoMatch
    return result


def _fuse(builder: Builder, add: fx.Node, result: fx.Node, residual: fx.Node) -> fx.Node:
    """The residual has to exist already, so that the linear stays where it is."""
    linear = source(result)
    if linear.args[-1] is not None or not fusability.origin(residual) < linear:
        raise NoMatch
    if not value(residual).is_contiguous() or not value(add).is_contiguous():
        raise NoMatch
    builder.anchor = linear
    rows = builder.reshape(residual, shape(result))
    fused = builder.call_anew(LINEAR, *linear.args[:-1], rows, **linear.kwargs)
    fused.meta[SITES] = linear.meta[SITES]
    builder.replace({add: builder.reshape(builder.item(fused, 0), shape(add))})
    return fused
