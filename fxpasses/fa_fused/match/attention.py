"""Finds attention: a marked SDPA call, one of the aten ops that SDPA becomes, or a paged call."""

from __future__ import annotations

import dataclasses
import operator

from torch import fx

from fa_fused.common import torch_private
from fa_fused.graph.markers import MARKER
from fa_fused.graph.nodes import NoMatch, arguments, is_float_cast, is_view, op_name, shape, source
from fa_kernels.attention.paged_op import PAGED_ATTENTION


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


def attention_nodes(graph: fx.Graph) -> list[fx.Node]:
    """In graph order. The aten op behind a marker is part of the marker's site."""
    markers = graph.find_nodes(op="call_function", target=MARKER)
    covered = {original_op(marker) for marker in markers}
    return [
        node
        for node in graph.nodes
        if node.target in (MARKER, PAGED_ATTENTION)
        or (
            node.target in torch_private.ATTENTION_OPS
            and node not in covered
            and _first_output(node)
        )
    ]


def read_attention(node: fx.Node) -> Attention:
    """Read it just before rewriting it: an earlier site's rewrite may replace its inputs."""
    given = arguments(node)
    marked = node.target is MARKER
    out = node if marked else _first_output(node)
    assert out is not None
    return Attention(
        out=out,
        q=given["query"],
        k=given["key"],
        v=given["value"],
        mask=given.get("attn_mask") or given.get("attn_bias"),
        causal=given["is_causal"],
        scale=given["scale"],
        dropout=given["dropout_p"],
        module=given["layer"] if marked else torch_private.module_path(node),
        other_use=_other_use(node, out),
        softcap=given.get("softcap"),
        sinks=given.get("sinks"),
    )


def _other_use(node: fx.Node, out: fx.Node) -> str | None:
    if node.target is MARKER:
        is_used = arguments(node)["has_other_uses"]
        return "the attention weights or logits are used too" if is_used else None
    is_used = any(user is not out and user.users for user in node.users)
    return "the op's log-sum-exp is used, as gradients need it" if is_used else None


def check_attention(node: fx.Node, attention: Attention) -> None:
    """Declines what an attention node cannot stand for."""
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


def _first_output(node: fx.Node) -> fx.Node | None:
    items = (user for user in node.users if user.target is operator.getitem)
    return next((item for item in items if item.args[1] == 0), None)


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
