"""Finds attention: a marked SDPA call, one of torch's attention ops, or a call of our own."""

from __future__ import annotations

import dataclasses
import math
import operator
from typing import NamedTuple

from torch import fx

from fa_fused.common import torch_private
from fa_fused.graph.markers import MARKER
from fa_fused.graph.nodes import (
    NoMatch,
    arguments,
    is_float_cast,
    is_view,
    op_name,
    results_of,
    shape,
    source,
)
from fa_kernels.attention.paged_op import PAGED_ATTENTION
from fa_kernels.attention.sdpa_op import SDPA

# The log-sum-exp of a row that sees nothing, for the ops that do not give -inf.
_LSE_OF_NOTHING: dict[object, float] = {
    torch_private.CPU_FLASH: 0.0,
    torch_private.EFFICIENT: 0.0,
    **dict.fromkeys((torch_private.FLASH, *torch_private.VARLEN_OPS), math.inf),
}


class Lse(NamedTuple):
    """An op's log-sum-exp, which the program uses."""

    node: fx.Node
    of_nothing: float  # what it is for a row that sees no key
    factor: float = 1.0  # that turns a natural log into it
    multiple: int = 1  # the rows are padded with inf, to a multiple of this


@dataclasses.dataclass(frozen=True)
class Attention:
    """``out = softmax(scale * q @ k.T + mask) @ v``, with zeros for a row that sees nothing."""

    out: fx.Node
    q: fx.Node
    k: fx.Node
    v: fx.Node
    mask: fx.Node | None
    causal: bool
    scale: float | None
    dropout: float
    module: str
    other_use: str | None = None  # of what the node would not compute
    softcap: float | None = None
    sinks: fx.Node | None = None
    lse: Lse | None = None


def attention_nodes(graph: fx.Graph) -> list[fx.Node]:
    """In graph order. The aten op behind a marker is part of the marker's site."""
    markers = graph.find_nodes(op="call_function", target=MARKER)
    covered = {original_op(marker) for marker in markers}
    return [
        node
        for node in graph.nodes
        if node.target in (MARKER, PAGED_ATTENTION)
        or (
            node.target in (*torch_private.ATTENTION_OPS, SDPA)
            and node not in covered
            and results_of(node, 0)
        )
    ]


def read_attention(node: fx.Node) -> Attention:
    """Read it just before rewriting it: an earlier site's rewrite may replace its inputs."""
    is_flex, marked = node.target is torch_private.FLEX, node.target is MARKER
    given = torch_private.flex_arguments(node) if is_flex else arguments(node)
    out, lse = (node, None) if marked else (results_of(node, 0)[0], _used_lse(node))
    return Attention(
        out=out,
        q=given["query"],
        k=given["key"],
        v=given["value"],
        mask=given.get("attn_mask") or given.get("attn_bias"),
        causal=given.get("is_causal", False),
        scale=given["scale"],
        dropout=given.get("dropout_p", 0.0),
        module=given["layer"] if marked else given.get("layer") or torch_private.module_path(node),
        other_use=_other_use(node, out, lse),
        softcap=given.get("softcap"),
        sinks=given.get("sinks"),
        lse=lse,
    )


def _used_lse(node: fx.Node) -> Lse | None:
    lse = next((item for item in results_of(node, 1) if item.users), None)
    if lse is None:
        return None
    return Lse(
        lse,
        _LSE_OF_NOTHING.get(node.target, -math.inf),
        factor=math.log2(math.e) if node.target is torch_private.FLEX else 1.0,
        multiple=32 if node.target is torch_private.EFFICIENT else 1,
    )


def _other_use(node: fx.Node, out: fx.Node, lse: Lse | None) -> str | None:
    if node.target is MARKER:
        is_used = arguments(node)["has_other_uses"]
        return "the attention weights or logits are used too" if is_used else None
    if any(user.users for user in node.users if user not in (out, lse and lse.node)):
        return "a result of the op other than its output and its log-sum-exp is used"
    given = arguments(node)
    if lse and not given.get("compute_log_sumexp", given.get("returns_lse", True)):
        return "the op's log-sum-exp is used, but the call does not ask for it"
    if lse and node.target is torch_private.CUDNN and given["attn_bias"]:
        return "cuDNN does not define the log-sum-exp of a row that its bias hides"
    return None


def check_options(attention: Attention) -> None:
    """Declines what an attention node cannot stand for, whatever the tensors' shapes."""
    if attention.dropout != 0:
        raise NoMatch("dropout is on; call model.eval()")
    if attention.other_use:
        raise NoMatch(attention.other_use)
    if (
        isinstance(attention.softcap, fx.Node)
        or (attention.softcap or 1) < 0
        or attention.softcap == 0
    ):
        raise NoMatch("the soft cap is not a positive constant")
    if not isinstance(attention.causal, bool) or isinstance(attention.scale, fx.Node):
        raise NoMatch("is_causal or the softmax scale is only known at run time")


def check_attention(node: fx.Node, attention: Attention) -> None:
    """Declines what an attention node cannot stand for."""
    check_options(attention)
    q, k, v = shape(attention.q), shape(attention.k), shape(attention.v)
    if not len(q) == len(k) == len(v) == 4:
        raise NoMatch("q, k and v are not all [batch, heads, length, head size]")
    if 0 in q + k + v:
        raise NoMatch("an input is empty")
    # Sizes that must agree may still have different symbols, but a symbol never stands for 1.
    agreeing = (q[0], k[0], v[0]), (k[1], v[1]), *zip(q[:3], shape(attention.out), strict=False)
    if any(len({size == 1 for size in sizes}) > 1 for sizes in agreeing):
        raise NoMatch("q, k and v broadcast against each other")
    if node.target is torch_private.FLASH and attention.causal and q[2] != k[2]:
        raise NoMatch("this call aligns a causal mask to the last key; use SDPA, which does not")


def remove_marker(node: fx.Node) -> None:
    if node.target is MARKER:
        node.replace_all_uses_with(source(node))
        node.graph.erase_node(node)


def original_op(marker: fx.Node) -> fx.Node:
    """What the marked call ends in. SDPA slices its result if it has padded the head size."""
    node = source(marker)
    while (
        is_view(node)
        or is_float_cast(node)
        or op_name(node) == "slice"
        or node.target is operator.getitem
    ):
        node = source(node)
    return node
