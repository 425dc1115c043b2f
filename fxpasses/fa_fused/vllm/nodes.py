"""Finds vLLM's ops in a graph."""

from __future__ import annotations

from torch import fx

from fa_fused.common import torch_private


def name_of(node: fx.Node) -> str:
    """Such as ``_C.cutlass_scaled_mm.default``.

    An op that writes to its arguments is wrapped. What it writes are then its results from 1 on.
    """
    return str(node.args[0] if node.target is torch_private.FUNCTIONALIZED_V1 else node.target)
