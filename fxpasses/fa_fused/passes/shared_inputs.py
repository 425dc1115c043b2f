"""Has Inductor store once what several of our nodes read, such as RoPE's tables and key ranges.

It would otherwise compute a cheap elementwise result anew for each reader, in a launch or a
buffer for each layer.
"""

from __future__ import annotations

import collections

import torch
from torch import fx

from fa_fused.common import torch_private
from fa_fused.graph import fusability
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import aten, is_tensor, op_name, shape, value

_ALSO_ELEMENTWISE = ("cat", "convert_element_type", "full", "iota")


def store_shared_inputs(builder: Builder) -> None:
    readers = collections.Counter(
        origin
        for node in filter(_is_ours, builder.graph.nodes)
        for origin in dict.fromkeys(map(fusability.origin, _only_read_by(node)))
    )
    for origin, count in readers.items():
        if count > 1 and _is_elementwise(origin) and value(origin).is_contiguous():
            _store(builder, origin)


def _store(builder: Builder, node: fx.Node) -> None:
    users = list(node.users)
    builder.anchor = node.next
    flat = builder.call(aten.reshape.default, node, [-1])  # that op takes no symbolic strides
    stored = builder.call(torch_private.force_stride_order_op(), flat, [1])
    # Every user moves: Inductor takes the two for separate memory, and may write one in place.
    for user in users:
        user.replace_input_with(node, builder.reshape(stored, shape(node)))


def _is_ours(node: fx.Node) -> bool:
    op = node.args[0] if node.target is torch_private.FUNCTIONALIZED else node.target
    return getattr(op, "namespace", None) == "fa_fused"


def _only_read_by(node: fx.Node) -> list[fx.Node]:
    written = node.kwargs.get("_all_bases", ())
    return [x for x in node.all_input_nodes if is_tensor(x) and x not in written]  # type: ignore[operator]


def _is_elementwise(node: fx.Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_tagged or op_name(node) in _ALSO_ELEMENTWISE
