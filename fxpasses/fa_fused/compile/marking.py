"""Marks each call of SDPA before autograd, while its bool mask and its layer's name are known.

The call itself stays: a marker takes its output and its arguments. Fusing replaces the marker,
and the original ops die unused. Leaving a site alone removes the marker, so what remains is the
graph that stock Inductor would have compiled. `passes/written_out.py` adds the same markers later.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fa_fused.common import torch_private
from fa_fused.compile.encoder_layers import expand_encoder_layers
from fa_fused.graph.markers import MARKER
from fa_fused.match.hints import example, fix_logit_factors, likely_attention
from fa_kernels.attention.paged_op import PAGED_ATTENTION
from fa_kernels.attention.sdpa_op import SDPA

_SDPA = (
    F.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default,
)
_DEFAULTS = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None}


def attention_results(graph: fx.Graph) -> list[fx.Node]:
    """For the report on a graph that our passes will not see."""
    return sorted([*_sdpa_calls(graph), *likely_attention(graph)])


def _sdpa_calls(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function" and node.target in _SDPA]


def needs_gradients(graph: fx.Graph) -> bool:
    results = [*graph.output_node().all_input_nodes, *_sdpa_calls(graph)]
    return any(getattr(example(node), "grad_fn", None) for node in results)


def mark_attention(module: fx.GraphModule) -> None:
    expand_encoder_layers(module.graph)
    fix_logit_factors(module.graph)
    for node in _sdpa_calls(module.graph):
        tensors = map(example, (node, *node.all_input_nodes))
        # A subclass such as DTensor is matched later, as aten ops on its local tensors.
        if all(torch_private.is_plain_fake(t) for t in tensors if isinstance(t, Tensor)):
            _mark(node)
    for op in (PAGED_ATTENTION, SDPA):
        for node in module.graph.find_nodes(op="call_function", target=op):
            node.update_kwarg("layer", torch_private.module_path(node))
    module.recompile()


def _mark(node: fx.Node) -> None:
    names = ("query", "key", "value", *_DEFAULTS)
    given = _DEFAULTS | dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    given |= {"out": node, "layer": torch_private.module_path(node)}
    given |= {"softcap": None, "sinks": None, "has_other_uses": False}
    arguments = tuple(given[each.name] for each in torch_private.schema_arguments(MARKER))
    with node.graph.inserting_after(node):
        marker = node.graph.call_function(MARKER, arguments)
    marker.meta = dict(node.meta)
    node.replace_all_uses_with(marker, delete_user_cb=lambda user: user is not marker)
