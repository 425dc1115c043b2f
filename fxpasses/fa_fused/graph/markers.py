"""The ops that stand in a graph only between marking and our passes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from fa_kernels.runtime.registration import define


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
    softcap: float | None,
    sinks: Tensor | None,
    has_other_uses: bool,
) -> Tensor:
    return _same_layout(out).copy_(out)


def _same_layout(out: Tensor, *_: Any) -> Tensor:
    return out.new_empty_strided(out.shape, out.stride())


_marked_sdpa.register_fake(_same_layout)
MARKER = torch.ops.fa_fused.marked_sdpa.default
# It hides a softmax from Inductor's patterns, until `remove_barriers`.
BARRIER = define("barrier(Tensor x) -> Tensor", lambda x: _same_layout(x).copy_(x), _same_layout)


def remove_barriers(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=BARRIER):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)
