"""Finds vLLM's ops in a graph."""

from __future__ import annotations

import operator

from torch import fx

from fa_fused.common import torch_private
from fa_fused.graph.nodes import source


def name_of(node: fx.Node) -> str:
    """Such as ``_C.cutlass_scaled_mm.default``. An op that writes to its arguments is wrapped."""
    return str(node.args[0] if node.target is torch_private.FUNCTIONALIZED_V1 else node.target)


def maker_of(node: fx.Node, index: int) -> fx.Node | None:
    """The op whose result ``index`` is ``node``. A wrapped op counts what it writes from 1."""
    return source(node) if node.target is operator.getitem and node.args[1] == index else None


def results_of(node: fx.Node, index: int) -> list[fx.Node]:
    return [user for user in node.users if maker_of(user, index)]
