"""Tells whether a tensor is only ever used as FP8, though no one quant takes it as it is."""

from __future__ import annotations

from torch import fx

from fa_fused.graph import fusability
from fa_fused.graph.nodes import is_float_cast, is_fp8_cast
from fa_fused.graph.vocabulary import known_op

_SCALINGS = ("mul", "div", "clamp", "clamp_min", "clamp_max")


def ends_in_fp8(tensor: fx.Node) -> bool:
    """Through splits, concats and gates, which keep each element's relative error as it is."""
    reached, is_quantized = [tensor], False
    for node in reached:  # it grows
        for user in node.users:
            if is_fp8_cast(user):
                is_quantized = True
            elif _passes_on(user, node):
                reached += [] if user in reached else [user]
            elif not _finds_amax(user):
                return False
    return is_quantized


def _passes_on(user: fx.Node, node: fx.Node) -> bool:
    name = known_op(user)
    if name in ("mul", "cat"):
        return True
    is_kept = name in _SCALINGS or is_float_cast(user) or fusability.is_free(user)
    return is_kept and user.args[0] is node


def _finds_amax(node: fx.Node) -> bool:
    def is_reduced(user: fx.Node) -> bool:
        is_kept = is_float_cast(user) or fusability.is_free(user)
        return all(map(is_reduced, user.users)) if is_kept else known_op(user) in ("amax", "max")

    return known_op(node) == "abs" and all(map(is_reduced, node.users))
