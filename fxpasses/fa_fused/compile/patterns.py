"""Warns of a pattern in ``skip_layers`` that names no layer."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from torch import fx, nn

from fa_fused.common import torch_private
from fa_fused.common.config import Settings
from fa_fused.common.report import GraphRecord
from fa_fused.compile import regions
from fa_kernels.runtime.log import warn_once

_NUMBERED = re.compile(r"(attention|quant|linear)_[\d*?\[]")  # a name that only a graph has


def warn_of_unused(settings: Settings, model: Any, names: Iterable[str] = ()) -> None:
    """A pattern has to match a module of ``model``, or one of these other ``names``."""
    if not settings.skip_layers:
        return
    is_module = isinstance(model, nn.Module)
    model = torch_private.uncompiled_module(model) if is_module else model
    known = dict.fromkeys([*(_names_in(model) if is_module else ()), *names])
    for pattern in settings.skip_layers:
        if not any(map(Settings(skip_layers=(pattern,)).skips, known)):
            # The commonest slip is to leave out the start of the name.
            near = next(filter(Settings(skip_layers=(f"*.{pattern}",)).skips, known), None)
            hint = f"; did you mean {near!r}?" if near else ""
            owner = type(model).__name__ if is_module else "the compiled function"
            warn_once(f"skip_layers has {pattern!r}, which matches no layer of {owner}{hint}")


def check_graph(settings: Settings, traced: fx.GraphModule, records: Sequence[GraphRecord]) -> None:
    """While ``traced`` is compiled. It stays silent on what another graph might still match."""
    if not settings.skip_layers:
        return
    is_whole, callers = torch_private.is_whole_call(traced), regions.callers_of_compiled_code()
    if not (is_whole or callers):
        return
    names = names_in_graph(traced.graph, records, regions.running_name())
    root = regions.outermost_holder(callers) if callers else None
    if root is not None:
        # A pattern may start at any module that gets a graph of its own.
        root = torch_private.uncompiled_module(root)
        kind = type(torch_private.uncompiled_module(callers[0]))
        for module in regions.modules_in(root).values():
            is_region = type(module) is kind or torch_private.is_compiled(module)
            names |= set(_names_in(module)) if is_region or not is_whole else set()
    if not is_whole or regions.running_name():
        kept = tuple(x for x in settings.skip_layers if not _NUMBERED.search(x))
        settings = Settings(skip_layers=kept)
    warn_of_unused(settings, root, sorted(names))


def names_in_graph(graph: fx.Graph, records: Sequence[GraphRecord], caller: str) -> set[str]:
    """Each as the graph has it, and from the model down, if the module ``caller`` runs it."""
    names = {*map(torch_private.module_path, graph.nodes)}
    names |= {each.layer for record in records for each in record.outcomes}
    return names | {f"{caller}.{name}".strip(".") for name in names}


def _names_in(model: nn.Module) -> list[str]:
    return [*map(torch_private.without_wrappers, regions.modules_in(model))]
