"""Joins the two writes of an `append_kv` into one launch."""

from __future__ import annotations

from typing import Any

from torch import fx

from fa_fused.common import torch_private
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import expression, shape, value
from fa_kernels.kv_cache.op import APPEND_TO_BUFFER, APPEND_TO_CACHE, APPEND_TO_CACHES

_VIEW = "_cache_"  # the keywords that say how to view an argument `cache` in its buffer


class _Write:
    """A functionalized write: it takes the buffer behind a cache, and returns the new buffer."""

    def __init__(self, node: fx.Node) -> None:
        given: Any = node.kwargs
        self.node, self.x, self.slots, self.scale = node, given["x"], given["slots"], given["scale"]
        (self.buffer,) = given["_all_bases"]
        self.view = {key.removeprefix(_VIEW): given[key] for key in given if key.startswith(_VIEW)}
        self.results = [user for user in node.users if user.args[1] == 1]
        self.readers = {reader for result in self.results for reader in result.users}

    def view_as(self, argument: str, buffer_index: int) -> dict[str, Any]:
        view = self.view | {"base_index": buffer_index}
        return {f"_{argument}_{key}": entry for key, entry in view.items()}

    def strided_view(self, builder: Builder) -> list[Any]:
        offset = expression(self.view["storage_offset"])
        offset -= expression(value(self.buffer).storage_offset())
        return [*self.view["size"], *self.view["stride"], builder.size(offset)]


def join_cache_writes(builder: Builder) -> None:
    position = {node: index for index, node in enumerate(builder.graph.nodes)}
    nodes = builder.graph.find_nodes(op="call_function", target=torch_private.FUNCTIONALIZED)
    pending = [node for node in nodes if node.args[0] is APPEND_TO_CACHE]
    while len(pending) > 1:
        first, second = _Write(pending.pop(0)), _Write(pending[0])
        is_read_between = any(position[node] < position[second.node] for node in first.readers)
        is_pair = first.slots is second.slots and shape(first.x)[:2] == shape(second.x)[:2]
        if is_pair and not is_read_between and _join(builder, first, second):
            pending.pop(0)


def _join(builder: Builder, k: _Write, v: _Write) -> bool:
    builder.anchor = v.node
    shared = {"k": k.x, "v": v.x, "slots": k.slots, "k_scale": k.scale, "v_scale": v.scale}
    if v.buffer in k.results:
        is_plain = "size" in k.view and "size" in v.view and value(k.buffer).is_contiguous()
        if not is_plain or k.readers != {v.node}:
            return False
        op, buffers = APPEND_TO_BUFFER, [k.buffer]
        views = {"k_view": k.strided_view(builder), "v_view": v.strided_view(builder)}
        shared |= views | {"_buffer_base_index": 0}
    elif v.node in k.readers or torch_private.share_memory(value(k.buffer), value(v.buffer)):
        return False  # two inputs that overlap: Inductor would copy one of them
    else:
        op, buffers = APPEND_TO_CACHES, [k.buffer, v.buffer]
        shared |= k.view_as("k_cache", 0) | v.view_as("v_cache", 1)
    joined = builder.call(torch_private.FUNCTIONALIZED, op, **shared, _all_bases=buffers)
    results = dict.fromkeys(k.results, builder.item(joined, 1))
    builder.replace(results | dict.fromkeys(v.results, builder.item(joined, len(buffers))))
    return True
