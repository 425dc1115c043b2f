"""Ties a graph to the modules that run it.

Dynamo names layers from the compiled module down, and gives equal modules one graph. So the graph
of a repeated block does not say which block it is. The stack of module calls does.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fa_fused.common import torch_private
from fa_fused.common.config import Settings
from fa_fused.common.report import GraphRecord

_CALL = nn.Module.__call__.__code__
# For each graph, its records, and the ids of the live modules that have run it.
_graphs: weakref.WeakKeyDictionary[Any, tuple[list[GraphRecord], set[int]]]
_graphs = weakref.WeakKeyDictionary()
# For each root, the paths of the modules that were asked for. None if one lies outside it.
_paths = WeakIdKeyDictionary()


def _running_modules(frame: FrameType | None = None) -> Iterator[nn.Module]:
    """Those whose call has not returned, from the innermost out."""
    frame = frame or inspect.currentframe()
    while frame:
        if frame.f_code is _CALL:
            yield frame.f_locals["self"]
        frame = frame.f_back


def _path_in(root: nn.Module, module: nn.Module) -> str | None:
    if root is module:
        return ""
    known = _paths.get(root) or _paths.setdefault(root, WeakIdKeyDictionary())
    with contextlib.suppress(KeyError, AttributeError):  # blocks may have been moved or removed
        if (path := known[module]) is None or root.get_submodule(path) is module:
            return path  # type: ignore[no-any-return]
    known[module] = path = next((path for path, x in modules_in(root).items() if x is module), None)
    return path


def modules_in(root: nn.Module) -> dict[str, nn.Module]:
    """Not the root's own ``named_modules``, which fails for a pipeline that is a dataclass."""
    children = root.named_children()
    return dict(x for name, child in children for x in child.named_modules(prefix=name))


def callers_of_compiled_code() -> list[nn.Module]:
    """The running modules around the innermost ``torch.compile``, from the innermost out."""
    frame = torch_private.compiled_call_frame()
    return list(_running_modules(frame)) if frame else []


def outermost_holder(running: list[nn.Module]) -> nn.Module:
    """The last of these modules that holds the first."""
    return next(root for root in reversed(running) if _path_in(root, running[0]) is not None)


def running_name() -> str:
    """The innermost running module's name, within the outermost one that holds it."""
    running = list(_running_modules())
    path = _path_in(outermost_holder(running), running[0]) if running else ""
    return torch_private.without_wrappers(path or "")


def skipped_layers(settings: Settings) -> tuple[str, ...]:
    """``skip_layers`` for the graph that is being compiled.

    A guard keeps that graph from the blocks in which other layers are skipped.
    """
    if not settings.skip_layers:
        return ()
    within = functools.cache(settings.skipped_within)
    return settings.skip_layers + torch_private.guarded(lambda: within(running_name()))


def tracked(compiled: Callable[..., Any], records: list[GraphRecord]) -> Callable[..., Any]:
    """``compiled``, which also tells `records_of` whose graph it is."""
    callers: set[int] = set()

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        module = next(_running_modules(), None)
        if module is not None and id(module) not in callers:
            callers.add(id(module))
            weakref.finalize(module, callers.discard, id(module))
        return compiled(*args)

    _graphs[run] = records, callers
    return run


def records_of(model: nn.Module) -> list[GraphRecord] | None:
    """Each graph's records, with rows for every module that ran it. None if no module ran one."""
    names = {id(x): torch_private.without_wrappers(path) for path, x in model.named_modules()}
    used = [
        (records, modules)
        for records, callers in list(_graphs.values())
        if (modules := [name for key, name in names.items() if key in callers])
    ]
    return [each.within(modules) for records, modules in used for each in records] if used else None


def forget() -> None:
    _graphs.clear()
