"""Decides which linear layers of a model may take FP8 weights."""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from fa_fused.common.module_private import WrapsWeight

_CONV1D = "transformers.pytorch_utils.Conv1D"
_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"
_LAYOUT = {"dtype", "device", "shape", "size"}  # which an FP8 weight tells as the old one did
_MULTIPLE = 16
_UNNAMED = "?"  # a module that the code reaches by an index or a variable
_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or _CONV1D in map(_class_name, type(module).__mro__)


def has_our_weight(module: nn.Module) -> bool:
    """As against a torchao weight that the user chose."""
    return isinstance(module, WrapsWeight) and type(module.weight) is not nn.Parameter


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def quantize_linears(model: nn.Module, regions: Iterable[nn.Module]) -> dict[str, str]:
    """In place, within the ``regions`` that get compiled. Tells why each other linear is left."""
    from fa_fused.optimizing.weights import quantize_weight

    compiled = {x for region in regions for x in region.modules()}
    roles = dict(reversed(list(_special_roles(model))))
    owners = collections.Counter(id(x) for m in model.modules() for x in m.parameters(False))
    left = {}
    for name, module in model.named_modules():
        if not is_linear(module) or has_our_weight(module):
            continue
        if reason := roles.get(module) or _why_unfit(module):
            left[name] = reason
        elif owners[id(module.weight)] > 1:
            left[name] = "its weight is tied to another module's"
        elif module not in compiled:
            left[name] = "it is not compiled, and eager FP8 is slower"
        else:
            quantize_weight(module)
    return left


def _why_unfit(module: Any) -> str | None:
    if type(module) is not nn.Linear and _class_name(type(module)) != _CONV1D:
        return f"it is a {type(module).__name__}, which may behave otherwise"
    if "forward" in vars(module):
        return "its forward is wrapped, as under offloading or a device_map"
    weight = module.weight
    if type(weight) is not nn.Parameter:
        return f"its weight is a {type(weight).__name__}, and not a plain parameter"
    if weight.dtype not in (torch.bfloat16, torch.float16):
        return f"its weight is {str(weight.dtype).removeprefix('torch.')}"
    if any(size % _MULTIPLE or not size for size in weight.shape):
        return f"its sizes are not multiples of {_MULTIPLE}"
    return None


def _special_roles(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Modules that have to keep their precision, or their plain weight. The first reason wins."""
    for parent in model.modules():
        children = dict(parent.named_children())
        kind: Any = type(parent)
        for module in _modules_read_by(parent):
            yield module, f"{kind.__name__} reads its weight directly"
        # PEFT's, whose weights may be swapped or merged later.
        for name in getattr(kind, "adapter_layer_names", ()):
            for module in children[name].modules() if name in children else ():
                yield module, "it is an adapter"
        kept = [*(getattr(parent, "_keep_in_fp32_modules", None) or ())]
        kept += getattr(parent, "_keep_in_fp32_modules_strict", None) or ()
        for name, module in parent.named_modules() if kept else ():
            if any(re.search(rf"(^|\.){pattern}(\.|$)", name) for pattern in kept):
                yield module, "the model keeps it in fp32"
        if hasattr(kind, "get_output_embeddings"):
            yield from _roles_in_transformers(parent)


def _roles_in_transformers(model: Any) -> Iterator[tuple[nn.Module, str]]:
    config = model.config.get_text_config(decoder=True)
    experts = [getattr(config, name, None) for name in _EXPERT_COUNTS]
    body = set(model.base_model.modules())
    for module in model.modules():
        if module not in body:
            yield module, "it is part of the output head"
        elif isinstance(module, nn.Linear) and module.out_features in experts:
            yield module, "it routes tokens to experts"
    if (head := model.get_output_embeddings()) is not None:
        yield head, "it is part of the output head"


def _modules_read_by(parent: nn.Module) -> list[nn.Module]:
    """Those whose weight the parent's own code may compute with."""
    kind: Any = type(parent)
    if not (names := _weights_read_by(kind)):
        return []
    children = dict(parent.named_children())
    found = [children[name] for name in names & children.keys()]
    deeper = names - children.keys()  # as in self.mlp.up.weight
    found += [x for path, x in parent.named_modules() if path.rpartition(".")[2] in deeper]
    # An adapter reads the weight below it only to merge with it.
    if _UNNAMED in names and not hasattr(kind, "adapter_layer_names"):
        lists = (x for x in children.values() if isinstance(x, _CONTAINERS))
        found += [*children.values(), *(x for each in lists for x in each.children())]
    return found


@functools.cache
def _weights_read_by(kind: Any) -> set[str]:
    """Each x whose ``x.weight`` is computed with, by ``forward`` or by a method that it calls.

    An FP8 weight supports few ops other than a linear layer's own.
    """
    # These two read them only if they are plain tensors.
    if kind in (nn.TransformerEncoder, nn.TransformerEncoderLayer):
        return set()
    found, methods = set(), ["forward"]
    for method in methods:
        function = inspect.unwrap(inspect.getattr_static(kind, method))
        names = (
            [*map(_name_in, dis.get_instructions(function))] if inspect.isfunction(function) else []
        )
        triples = zip(names, names[1:], names[2:], strict=False)
        found |= {x for x, part, use in triples if part == "weight" and use not in _LAYOUT}
        methods += {x for x in names if x not in methods and hasattr(kind, x)}
    return found - {""}


def _name_in(instruction: dis.Instruction) -> str:
    """The attribute that it loads. It is empty for ``self``, whose weight is not a child's."""
    value = instruction.argval
    if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return str(value)
    last = value[-1] if isinstance(value, tuple) and value else value  # it may load two at once
    return "" if isinstance(last, str) and last == "self" else _UNNAMED
