"""Marks written-out attention, in the functional ATen graph before Inductor's own patterns.

All markers are 4-D afterwards, those of SDPA too.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from fa_fused.common import torch_private
from fa_fused.common.report import Unmatched
from fa_fused.graph import layout as layouts
from fa_fused.graph.builder import Builder
from fa_fused.graph.frame import Frame, frame_of, other_shapes, product
from fa_fused.graph.layout import ONE
from fa_fused.graph.markers import BARRIER, MARKER
from fa_fused.graph.nodes import (
    NoMatch,
    arguments,
    aten,
    dtype,
    expression,
    is_float_cast,
    is_view,
    keeps_order,
    op_name,
    shape,
    source,
    value,
)
from fa_fused.match.attention import original_op
from fa_fused.match.operands import find_operand
from fa_fused.match.softmax import Suspect, find_suspects, product_at
from fa_fused.match.written_out import WrittenOut, match_written_out
from fa_fused.passes.sites.logit_masks import additive_mask, check_masks

# The permutes that Inductor's attention patterns are written for: heads first, and K's transpose.
_HEADS_FIRST, _TRANSPOSES = [0, 2, 1, 3], ([0, 1, 3, 2], [0, 2, 1])


def has_work(graph: fx.Graph) -> bool:
    """Most graphs have none, and need no backup."""
    markers = graph.find_nodes(op="call_function", target=MARKER)
    has_foreign = any(map(torch_private.foreign_attention, graph.nodes))
    return has_foreign or any(len(shape(x)) != 4 for x in markers) or bool(find_suspects(graph))


def mark_written_out(builder: Builder) -> list[Unmatched]:
    """Returns the attention that it saw and could not mark."""
    graph = builder.graph
    markers = graph.find_nodes(op="call_function", target=MARKER)
    covered = set(map(original_op, markers))  # SDPA's own math route
    suspects = [each for each in find_suspects(graph) if each.out not in covered]
    missed = {
        node: f"{name} is not supported"
        for node in graph.nodes
        if (name := torch_private.foreign_attention(node))
    }
    for marker in markers:
        _bring_to_four_dims(builder, marker)
    misleading = set()
    for suspect in suspects:
        _specialize_head_counts(suspect)
    if suspects:
        builder.read_sizes_from_inputs()
    for suspect in suspects:
        try:
            attention = match_written_out(suspect)
            if _is_permuted_otherwise(attention):
                misleading.add(suspect)
            _mark(builder, attention)
        except NoMatch as miss:
            missed[suspect.out] = str(miss)
    # Inductor's attention patterns read no dims and no `alpha`, and so take look-alikes for it.
    for weights in (x.softmax.nodes[-1] for x in suspects if x in misleading or x.out in missed):
        users, builder.anchor = list(weights.users), weights.next
        _redirect(users, weights, builder.call(BARRIER, weights))
    return [
        Unmatched(torch_private.module_path(node) or f"unmatched_{index}", missed[node])
        for index, node in enumerate(sorted(missed))
    ]


def _specialize_head_counts(suspect: Suspect) -> None:
    """Those that hold a quotient, such as ``heads // kv_heads``, which layouts cannot compare.

    A fused graph is specialised on its head counts in any case.
    """
    sizes = list(value(suspect.softmax.nodes[-1]).shape[1:-2])
    result = product_at(suspect.out)
    assert result is not None
    node = result.right
    while is_view(node) or is_float_cast(node):
        before = source(node)
        if node.target is aten.expand.default:  # how V's heads are repeated
            pairs = zip(value(node).shape[::-1], shape(before)[::-1], strict=False)
            sizes += [size for size, earlier in list(pairs)[2:-1] if earlier == 1]
        node = before
    for size in sizes:
        if not expression(size).is_polynomial():
            torch_private.specialize(size)


def _mark(builder: Builder, attention: WrittenOut) -> None:
    check_masks(attention.masks)
    scores, result, out = attention.scores, attention.result, attention.result.nodes[-1]
    *leading, q_len, kv_len = attention.sizes
    shapes = [*(shape(mask.at) for mask in attention.masks), attention.sizes]
    hints = other_shapes(scores.left, out) if attention.group == 1 else ()
    frame = frame_of([*shapes, *hints], product(leading))
    if (kv_heads := layouts.exact_quotient(frame.heads, attention.group * ONE)) is None:
        frame, kv_heads = Frame(shape(scores.left)[0], attention.group * ONE), ONE
    if attention.sinks and tuple(frame) != tuple(leading):
        raise NoMatch("the sinks are not one logit for each head")
    batch, head_dim, value_dim = frame.batch, shape(scores.left)[2], shape(out)[2]
    q = find_operand(scores.left, [*frame, q_len, head_dim], dtype(out), True)
    k = find_operand(scores.right, [batch, kv_heads, head_dim, kv_len], dtype(out), True)
    v = find_operand(result.right, [batch, kv_heads, kv_len, value_dim], dtype(out), False)

    layer = torch_private.module_path(out)
    if len(out.users) == 1 and keeps_order(view := next(iter(out.users))):
        out = view  # Inductor's patterns end in it
    builder.anchor = out
    given: dict[str, Any] = {
        name: layouts.arrange_repeating(builder, operand.base, operand.layout)
        for name, operand in (("query", q), ("key", k.transposed()), ("value", v))
    }
    sinks = attention.sinks
    for dim in (3, 2, 0):
        sinks = sinks and builder.call(aten.select.int, sinks, dim, 0)
    given |= {
        "attn_mask": additive_mask(builder, frame, attention.masks),
        "dropout_p": attention.dropout,
        "is_causal": False,
        "scale": float(attention.scale * q.factor * k.factor),
        "layer": layer,
        "softcap": attention.softcap,
        "sinks": sinks,
        "has_other_uses": attention.has_other_uses,
    }
    _insert_marker(builder, out, [*frame, q_len, value_dim], given, replaces=out)


def _bring_to_four_dims(builder: Builder, marker: fx.Node) -> None:
    given = arguments(marker)
    out, q, k, v, mask = (given[name] for name in ("out", "query", "key", "value", "attn_mask"))
    leading, kv_leading = shape(out)[:-2], shape(k)[:-2]
    # A symbol never stands for 1, so this tells whether anything is broadcast over the batch.
    ones = {tuple(size == 1 for size in shape(x)[:-3]) for x in (out, q, k, v)}
    is_plain = len(ones) == 1 and shape(q)[:-2] == leading and shape(v)[:-2] == kv_leading
    if len(leading) == 2 or not is_plain or len(kv_leading) != len(leading):
        return
    if len(leading) < 2 and leading == kv_leading:
        frame = kv_frame = frame_of(other_shapes(q, marker), product(leading))
    else:
        frame, kv_frame = (Frame(product(each[:-1]), each[-1]) for each in (leading, kv_leading))
    builder.anchor = marker
    for name, parts in (("query", frame), ("key", kv_frame), ("value", kv_frame)):
        given[name] = builder.reshape(given[name], [*parts, *shape(given[name])[-2:]])
    given["attn_mask"] = mask and frame.broadcasting(builder, mask, leading)
    _insert_marker(builder, out, [*frame, *shape(out)[-2:]], given, replaces=marker)
    builder.erase(marker)


def _insert_marker(
    builder: Builder, out: fx.Node, sizes: list[Any], given: dict[str, Any], replaces: fx.Node
) -> None:
    users = list(replaces.users)
    given = given | {"out": builder.reshape(out, sizes)}
    names = (parameter.name for parameter in torch_private.schema_arguments(MARKER))
    marker = builder.call_anew(MARKER, *(given[name] for name in names))
    _redirect(users, replaces, builder.reshape(marker, shape(out)))


def _redirect(users: list[fx.Node], old: fx.Node, new: fx.Node) -> None:
    for user in users:
        user.replace_input_with(old, new)


def _is_permuted_otherwise(attention: WrittenOut) -> bool:
    scores, result = attention.scores, attention.result
    q, k, v = map(_permutes, (scores.left, scores.right, result.right))
    is_transposed = not k or k[0] in _TRANSPOSES
    return not is_transposed or any(order != _HEADS_FIRST for order in (*q, *k[1:], *v))


def _permutes(node: fx.Node) -> list[list[int]]:
    """Those among the views that lead to ``node``, last first."""
    orders = []
    while is_view(node) or is_float_cast(node) or op_name(node) in ("mul", "div"):
        if node.target is aten.permute.default:
            orders.append([dim % len(shape(node)) for dim in arguments(node)["dims"]])
        node = node.all_input_nodes[0]
    return orders
