"""Marks each SDPA call before autograd, while its bool mask and its layer's name are known.

The call itself stays: a marker takes its output and its arguments. Fusing replaces the marker,
and the original ops die unused. Leaving a site alone removes the marker, so what remains is the
graph that stock Inductor would have compiled.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fa_fused import torch_private
from fa_kernels.paged_ops import PAGED_ATTENTION

_SDPA = (
    F.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default,
)
_DEFAULTS = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None}


@torch.library.custom_op("fa_fused::marked_sdpa", mutates_args=())
def _marked_sdpa(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    layer: str,
) -> Tensor:
    return _same_layout(out).copy_(out)


@_marked_sdpa.register_fake
def _same_layout(out: Tensor, *_: Any) -> Tensor:
    return out.new_empty_strided(out.shape, out.stride())


MARKER = torch.ops.fa_fused.marked_sdpa.default


def sdpa_calls(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function" and node.target in _SDPA]


def needs_gradients(graph: fx.Graph) -> bool:
    results = [*graph.output_node().all_input_nodes, *sdpa_calls(graph)]
    return any(getattr(node.meta.get("example_value"), "grad_fn", None) for node in results)


def mark_sdpa_calls(module: fx.GraphModule) -> None:
    for node in sdpa_calls(module.graph):
        tensors = (n.meta.get("example_value") for n in (node, *node.all_input_nodes))
        # A subclass such as DTensor is matched later, as aten ops on its local tensors.
        if all(torch_private.is_plain_fake(t) for t in tensors if isinstance(t, Tensor)):
            _mark(node)
    for node in module.graph.find_nodes(op="call_function", target=PAGED_ATTENTION):
        node.update_kwarg("layer", torch_private.module_path(node))
    module.recompile()


def _mark(node: fx.Node) -> None:
    names = ("query", "key", "value", *_DEFAULTS)
    given = _DEFAULTS | dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    arguments = (node, *(given[name] for name in names), torch_private.module_path(node))
    with node.graph.inserting_after(node):
        marker = node.graph.call_function(MARKER, arguments)  # type: ignore[arg-type]
    marker.meta = dict(node.meta)
    node.replace_all_uses_with(marker, delete_user_cb=lambda user: user is not marker)
