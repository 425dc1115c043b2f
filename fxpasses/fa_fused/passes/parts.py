"""Cuts the codes and scales of attention's whole output into those of its parts, where that pays.

A part is a view if its readers can take one. It is a copy if its rows lie apart, as in a batch,
if its address is not aligned, or if its memory would show.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import sympy
import torch
from torch import fx

from fa_fused.graph import fusability
from fa_fused.graph import layout as layouts
from fa_fused.graph.builder import Builder, significant_strides
from fa_fused.graph.nodes import NoMatch, aten, dtype, op_name, source
from fa_fused.match.parts import Part, Run
from fa_fused.match.quant_results import quant_results, scale_holders
from fa_kernels.attention.selection import Route
from fa_kernels.linear.profit import gains_by_quantizing
from fa_kernels.quant.op import COPY

_ALIGNMENT = sympy.Integer(16)  # in bytes: what `_scaled_mm` and compiled kernels take for granted
IN_KERNEL = (0, 16, 32, 64, 128)  # the groups that all our attention kernels finish; 0 is static


class QuantsStayApart(NoMatch):
    """Attention can still fuse, without the quants of its parts."""


class _Cut(NamedTuple):
    """A part of the codes or of the scales."""

    run: Run
    needs_own_memory: bool
    costs_launch: bool


def check_profit(parts: Sequence[Part], route: Route) -> None:
    """Declines unless fusing saves a pass over memory or a launch, and adds neither."""
    width, cuts = parts[0].width, [_cuts(part) for part in parts]
    copies = sum(cut.costs_launch for each in cuts for cut in each)
    rows = [sympy.expand(x.run.outer * x.run.length * x.run.step / width) for x in parts]
    # The quant of a few rows would move into its linear, and be no launch.
    saved = sum(not (n.is_Integer and gains_by_quantizing(int(n), width)) for n in rows)
    if _quantizes_in_kernel(route):
        pays = copies <= saved
    else:
        run = parts[0].run
        left_out = sympy.expand(run.outer * run.size * run.step / width - sum(rows))
        if not left_out.is_nonpositive:
            raise QuantsStayApart("only some of its tokens are quantized, which is faster apart")
        pays = 1 + copies < saved and not any(each[0].costs_launch for each in cuts)
    if not pays:
        why = "they would have to be copied" if copies else "they have few rows"
        raise QuantsStayApart(f"the parts of its output are quantized faster apart, as {why}")


def _quantizes_in_kernel(route: Route) -> bool:
    """Whether it is sure to need no second pass."""
    scheme = route.spec.epilogue.quant
    if not scheme or route.backend not in ("cuda", "triton") or scheme.granularity == "token":
        return False
    return scheme.group_size in IN_KERNEL and route.spec.value_dim % (scheme.group_size or 1) == 0


def part_results(
    builder: Builder, parts: Sequence[Part], out: fx.Node, *whole: fx.Node
) -> dict[fx.Node, fx.Node]:
    """As `quant_results`. ``whole`` is the codes and the scales of all of ``out``."""
    results: dict[fx.Node, fx.Node] = {}
    for part in parts:
        own = [_take(builder, *pair) for pair in zip(whole, _cuts(part), strict=False)]
        results |= quant_results(builder, part.quant, own[0], own[-1])
    # Such a size would keep the original attention alive.
    if any(tensor >= out for tensor in _measured(results.values(), source(whole[1]))):
        raise QuantsStayApart("a part's size is only known from that part, so its quant runs apart")
    return results


def _cuts(part: Part) -> list[_Cut]:
    """That of the codes, and under a dynamic scheme that of the scales."""
    run, quant, width = part.run, part.quant, part.width
    cuts = [_cut(run, 1, [quant.codes], _is_by_token(quant.codes, quant.codes_layout))]
    if not quant.scheme.is_static:
        by_scale = run._replace(step=sympy.expand(run.step / (quant.scheme.group_size or width)))
        is_by_token = all(_is_by_token(x, scale.layout) for x, scale in quant.scales.items())
        holders = [node for holder in quant.scales for node in scale_holders(holder)]
        cuts.append(_cut(by_scale, 4, holders, is_by_token))
    return cuts


def _is_by_token(node: fx.Node, layout: layouts.Layout) -> bool:
    """Whether its elements lie in memory in the order of their numbers."""
    steps = [dim[0].step if len(dim) == 1 else None for dim in layout if dim]
    return steps == significant_strides(node)


def _cut(run: Run, itemsize: int, holders: list[fx.Node], is_by_token: bool) -> _Cut:
    readers = list(_readers(holders))
    is_stored = any(map(fusability.is_in_memory, readers))  # else Inductor fuses any copy
    is_aligned = layouts.exact_quotient(run.start * run.step * itemsize, _ALIGNMENT) is not None
    needs_own_memory = not is_aligned or any(map(_sees_memory, readers))
    is_copied = run.outer != 1 or not is_by_token
    return _Cut(run, needs_own_memory, needs_own_memory or (is_stored and is_copied))


def _readers(nodes: Iterable[fx.Node]) -> Iterator[fx.Node]:
    for user in (user for node in nodes for user in node.users):
        is_view = fusability.is_free(user) and not _sees_memory(user)
        yield from _readers([user]) if is_view else [user]


def _sees_memory(node: fx.Node) -> bool:
    """Whether it could tell a view from a tensor that starts its own storage."""
    if node.target is aten.view.dtype:
        return dtype(node).itemsize > dtype(source(node)).itemsize
    return node.op == "output" or op_name(node).startswith("as_strided")


def _take(builder: Builder, whole: fx.Node, cut: _Cut) -> fx.Node:
    outer, size, step, start, length = cut.run
    edges = builder.sizes([start, sympy.expand(start + length)])
    part = builder.call(aten.slice.Tensor, builder.reshape(whole, [outer, size, step]), 1, *edges)
    if outer != 1 and length != size:
        return builder.call_anew(aten.clone.default, part, memory_format=torch.contiguous_format)
    # Inductor would drop a clone that changes no stride.
    return builder.call_anew(COPY, part) if cut.needs_own_memory else part


def _measured(results: Iterable[fx.Node], attention: fx.Node) -> Iterator[fx.Node]:
    """The tensors that are asked for a size between ``attention`` and ``results``."""
    nodes = list(results)
    for node in nodes:  # it grows
        if node.target is aten.sym_size.int:
            yield source(node)
        elif node is not attention:
            nodes += [each for each in node.all_input_nodes if each not in nodes]
