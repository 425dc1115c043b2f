"""Puts back what a call changes in a model: its attributes, its buffers and its caches."""

from __future__ import annotations

import collections
import contextlib
import copy
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fa_fused.common import torch_private

# Not their subclasses, which may refuse a change, as a diffusers config does.
_CONTAINERS = dict, collections.OrderedDict, collections.defaultdict, list, set


def weights_of(modules: Sequence[nn.Module]) -> list[tuple[int, int]]:
    """Each parameter's identity, and its count of changes."""
    weights = (x for module in modules for x in module.parameters(recurse=False))
    return [(id(x), torch_private.version_of(x)) for x in weights]


@contextlib.contextmanager
def restoring(modules: Sequence[nn.Module], others: Sequence[Any]) -> Iterator[list[Tensor]]:
    """Yields the tensors that it will put back. Parameters are not among them."""
    found = _reachable([*map(vars, modules), *others])
    contents = [(x, copy.copy(x)) for x in found if type(x) in _CONTAINERS]
    tensors = [x for x in found if type(x) is Tensor and x.layout == torch.strided]
    saved = [(x, x.clone()) for x in tensors if not (x.is_nested or x.is_meta)]
    identities = [key for key, _ in weights_of(modules)]
    try:
        yield [x for x, _ in saved]
    finally:
        # A model that has made its weights in this call, as a lazy one does, cannot go back.
        if identities == [key for key, _ in weights_of(modules)]:
            for container, before in contents:
                if not _holds_the_same(container, before):
                    container.clear()
                    (container.extend if type(container) is list else container.update)(before)
            for tensor, before in saved:
                if not torch.equal(_comparable(tensor), _comparable(before)):
                    tensor.resize_as_(before).copy_(before)


def _reachable(roots: list[Any]) -> list[Any]:
    """Through containers, and objects that call themselves a cache."""
    found: dict[int, Any] = {}
    while roots:
        x = roots.pop()
        if id(x) in found:
            continue
        found[id(x)] = x
        if isinstance(x, dict):  # a buffer may also hold a weight, which is large and constant
            roots += [part for key, part in x.items() if key != "weight"]
        elif isinstance(x, list | tuple):
            roots += x
        elif hasattr(x, "__dict__") and any("Cache" in k.__name__ for k in type(x).__mro__):
            roots.append(vars(x))
    return list(found.values())


def _holds_the_same(a: Any, b: Any) -> bool:
    a, b = ([*x, *x.values()] if isinstance(x, dict) else x for x in (a, b))
    return len(a) == len(b) and all(map(operator.is_, a, b))


def _comparable(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.element_size() == 1 else x
