"""Puts our nodes into the form that an AOTInductor package can call.

A package stores each op's arguments as JSON, by their Python types. When it is loaded, it refuses
an integer where the schema has a float, and torch 2.11 reads a dtype back as another one.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fa_fused.common import torch_private
from fa_kernels.runtime.registration import DTYPES_BY_NAME, OPS


def make_packageable(graph: fx.Graph) -> None:
    for node in graph.nodes:
        is_wrapped = node.target is torch_private.FUNCTIONALIZED  # it takes only keywords
        op = node.args[0] if is_wrapped else node.target
        if op not in OPS:
            continue
        for index, parameter in enumerate(torch_private.schema_arguments(op)):
            if parameter.name in node.kwargs:
                node.update_kwarg(parameter.name, _stored(node.kwargs[parameter.name], parameter))
            elif index < len(node.args) and not is_wrapped:
                node.update_arg(index, _stored(node.args[index], parameter))
        if op in DTYPES_BY_NAME and is_wrapped:
            node.update_arg(0, DTYPES_BY_NAME[op])
        elif op in DTYPES_BY_NAME:
            node.target = DTYPES_BY_NAME[op]


def _stored(argument: Any, parameter: Any) -> Any:
    if isinstance(argument, torch.dtype):
        return str(argument)
    takes_float = str(parameter.type) in ("float", "Optional[float]")
    return float(argument) if takes_float and isinstance(argument, int) else argument
