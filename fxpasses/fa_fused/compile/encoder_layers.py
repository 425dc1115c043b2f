"""Opens up the fast path of ``nn.TransformerEncoderLayer``, which is one op around attention."""

from __future__ import annotations

import functools
from typing import Any

import torch.nn.functional as F
from torch import fx

from fa_fused.common import torch_private
from fa_fused.match.hints import example

_KEY_PADDING = 1  # the `mask_type` of a mask that is [batch, keys]


def expand_encoder_layers(graph: fx.Graph) -> None:
    """In Dynamo's graph, so that the SDPA call inside is marked like any other."""
    as_proxy: Any = functools.partial(fx.Proxy, tracer=fx.proxy.GraphAppendingTracer(graph))
    for node in graph.find_nodes(op="call_function", target=torch_private.ENCODER_LAYER):
        x = example(node)
        if node.kwargs or not torch_private.is_plain_fake(x) or x.dim() != 3:
            continue
        last = node.prev
        with graph.inserting_before(node):
            result = _encoder_layer(*fx.map_arg(node.args, as_proxy)).node
        while (last := last.next) is not node:
            last.meta = {key: node.meta[key] for key in node.meta if key != "example_value"}
        result.meta = node.meta
        node.replace_all_uses_with(result)
        graph.erase_node(node)


def _encoder_layer(
    x: Any,
    width: int,
    heads: int,
    qkv_weight: Any,
    qkv_bias: Any,
    out_weight: Any,
    out_bias: Any,
    uses_gelu: bool,
    norms_first: bool,
    eps: float,
    norm_weight_1: Any,
    norm_bias_1: Any,
    norm_weight_2: Any,
    norm_bias_2: Any,
    up_weight: Any,
    up_bias: Any,
    down_weight: Any,
    down_bias: Any,
    mask: Any = None,
    mask_type: int | None = None,
) -> Any:
    if mask is not None:
        mask = mask == 0  # the op hides a key for any other entry, also in a float mask
        mask = mask[:, None, None] if mask_type == _KEY_PADDING else mask

    def attend(x: Any) -> Any:
        qkv = F.linear(x, qkv_weight, qkv_bias).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        out = F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], mask)
        return F.linear(out.transpose(1, 2).flatten(2), out_weight, out_bias)

    def feed_forward(x: Any) -> Any:
        hidden = (F.gelu if uses_gelu else F.relu)(F.linear(x, up_weight, up_bias))
        return F.linear(hidden, down_weight, down_bias)

    for block, weight, bias in (
        (attend, norm_weight_1, norm_bias_1),
        (feed_forward, norm_weight_2, norm_bias_2),
    ):
        if norms_first:
            x = x + block(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x.contiguous()
