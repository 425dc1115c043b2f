"""Tells whether a tensor is only ever used as FP8, though no one quant takes it as it is."""

from __future__ import annotations

from torch import fx

from fa_fused.common import torch_private
from fa_fused.graph import fusability
from fa_fused.graph.nodes import (
    is_float_cast,
    is_fp8_cast,
    is_tensor,
    maker_of,
    op_name,
    source,
    value,
)
from fa_fused.graph.vocabulary import known_op
from fa_kernels.attention.op import ATTENTION_WITH_LSE
from fa_kernels.attention.sdpa_op import SDPA
from fa_kernels.quant.scheme import FP8_DTYPES

_SCALINGS = ("mul", "div", "clamp", "clamp_min", "clamp_max")
_MERGES = ("add", "sub", "slice_scatter", "copy")
_GIVE_LSE = (*torch_private.ATTENTION_OPS, ATTENTION_WITH_LSE, SDPA)


def ends_in_fp8(tensor: fx.Node, is_partial: bool = False) -> bool:
    """Through splits, concats, gates and all-to-alls, which keep each element's relative error.

    ``is_partial``: also through weighted sums of attention's outputs, as ring attention has them.
    """
    reached, is_quantized = [tensor], False
    merged = _merged_outputs(tensor.graph) if is_partial else set()
    for node in reached:  # it grows
        for user in node.users:
            if is_fp8_cast(user):
                is_quantized = True
            elif _passes_on(user, node) or user in merged:
                reached += [] if user in reached else [user]
            elif not _finds_amax(user):
                return False
    return is_quantized


def foreign_quant(tensor: fx.Node) -> str | None:
    """The name of another library's op that makes FP8 of ``tensor``, as mslk's does for torchao."""
    reached = [tensor]
    for node in reached:  # it grows
        for user in node.users:
            if fusability.is_free(user) or op_name(user) == "clone":
                reached.append(user)
            elif getattr(user.target, "namespace", "aten") not in ("aten", "prims", "fa_fused"):
                results = value(user) if isinstance(value(user), tuple | list) else [value(user)]
                if any(getattr(x, "dtype", None) in FP8_DTYPES for x in results):
                    return str(user.target).removesuffix(".default")
    return None


def _passes_on(user: fx.Node, node: fx.Node) -> bool:
    name = known_op(user)
    if name in ("mul", "cat"):
        return True
    is_kept = name in _SCALINGS or is_float_cast(user) or fusability.is_free(user)
    return (is_kept or torch_private.is_exchange(user)) and user.args[0] is node


def _merged_outputs(graph: fx.Graph) -> set[fx.Node]:
    """The outputs of the ops that can give a log-sum-exp, and all weighted sums of those alone."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        tensors = list(filter(is_tensor, node.all_input_nodes))
        if (op := maker_of(node, 0)) and op.target in _GIVE_LSE:
            is_merged = True
        elif known_op(node) in _MERGES:
            is_merged = found.issuperset(tensors)
        elif node.target is torch_private.force_stride_order_op():
            is_merged = source(node) in found
        else:
            is_merged = any(x in found and _passes_on(node, x) for x in node.all_input_nodes)
        if is_merged:
            found.add(node)
    return found


def _finds_amax(node: fx.Node) -> bool:
    def is_reduced(user: fx.Node) -> bool:
        is_kept = is_float_cast(user) or fusability.is_free(user)
        return all(map(is_reduced, user.users)) if is_kept else known_op(user) in ("amax", "max")

    return known_op(node) == "abs" and all(map(is_reduced, node.users))
