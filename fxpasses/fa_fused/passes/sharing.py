"""Merges equal computations of the same FP8 codes, such as those for the Q, K and V projections."""

from __future__ import annotations

import operator

from torch import fx

from fa_fused.graph import fusability
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import is_fp8_cast, is_view, op_name
from fa_kernels.quant.op import COPY, QUANTIZE

_QUANT_OPS = (
    *("convert_element_type", "abs", "amax", "max", "mul", "div", "add", "reciprocal", "full"),
    *("clamp", "clamp_min", "clamp_max", "maximum", "minimum", "scalar_tensor"),
)
SHARED = "fa_fused_shared"  # in a node's meta: how many quants it stands for


def share_quants(builder: Builder) -> None:
    graph = builder.graph
    first_like: dict[fx.Node, fx.Node] = {}
    by_definition: dict[object, fx.Node] = {}
    for node in graph.nodes:
        if (
            op_name(node) in _QUANT_OPS
            or is_view(node)
            or node.target in (operator.getitem, QUANTIZE)
        ):
            operands = fx.map_arg((node.args, node.kwargs), lambda arg: first_like.get(arg, arg))
            first = by_definition.setdefault((node.target, repr(operands)), node)
            if first is not node:
                first_like[node] = first

    pending = [node for node in first_like if is_fp8_cast(node) or node.target is QUANTIZE]
    if not pending:
        return
    for node in pending:
        meta = first_like[node].meta
        meta[SHARED] = meta.get(SHARED, 1) + 1
    output = graph.output_node()
    origins = {result: fusability.origin(result) for result in output.all_input_nodes}
    twins = set()
    while pending:
        if (node := pending.pop()) in first_like and node not in twins:
            twins.add(node)
            pending += node.all_input_nodes
    # Results that had memory of their own must not come to share it. Inductor would drop a clone.
    builder.anchor = output
    for result, origin in origins.items():
        if origin in twins:
            output.replace_input_with(
                result, builder.with_strides_of(builder.call(COPY, result), result)
            )
    for node in twins:
        node.replace_all_uses_with(first_like[node])
    builder.finish()
