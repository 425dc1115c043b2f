"""Guesses where Dynamo's graph holds written-out attention. No rewrite rests on these guesses."""

from __future__ import annotations

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fa_fused.common import torch_private
from fa_fused.match.softmax import nearest

_SOFTMAXES = ("softmax", torch.softmax, F.softmax, torch.special.softmax)
_MATMULS = ("matmul", "bmm", "baddbmm", operator.matmul, torch.matmul, torch.bmm, torch.baddbmm)
_MATMULS += (torch.einsum,)  # type: ignore[assignment]


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def likely_attention(graph: fx.Graph) -> list[fx.Node]:
    """The matmul after each softmax that also has one before it."""
    pairs = (
        [nearest(node, step, _is_matmul, _is_linear) for step in (_inputs, _users)]
        for node in _softmaxes(graph)
    )
    return [after for before, after in pairs if before and after]


def fix_logit_factors(graph: fx.Graph) -> None:
    """Guards on each symbolic float that meets a softmax's logits, as kernels take constants.

    Under ``dynamic=True`` a float attribute is an input, and autograd would make it a tensor.
    """
    logits = {str(example(node).shape[-2:]) for node in _softmaxes(graph)}
    for node in graph.nodes if logits else ():
        if isinstance(number := example(node), torch.SymFloat):
            results = (example(user) for user in node.users)
            if any(str(getattr(x, "shape", ())[-2:]) in logits for x in results):
                torch_private.is_static(number, may_guard=True)


def _softmaxes(graph: fx.Graph) -> list[fx.Node]:
    calls = (node for node in graph.nodes if node.op != "placeholder")
    return [node for node in calls if node.target in _SOFTMAXES and _is_batched(node)]


def _is_batched(node: fx.Node) -> bool:
    return isinstance(example(node), torch.Tensor) and example(node).dim() > 2


def _is_matmul(node: fx.Node) -> bool:
    return node.op != "placeholder" and node.target in _MATMULS and _is_batched(node)


def _is_linear(node: fx.Node) -> bool:
    return node.target is F.linear


def _inputs(node: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes


def _users(node: fx.Node) -> list[fx.Node]:
    return list(node.users)
