"""Compiles a model in the way that fits its kind."""

from __future__ import annotations

import collections
import inspect
from typing import Any

from torch import nn

from fa_fused.common.torch_private import compile_in_place, is_compiled, wrap_compiled_call
from fa_fused.compile.backend import Backend
from fa_fused.optimizing.blocks import call_block, is_callable, repeated_blocks, weight_shapes
from fa_fused.optimizing.linears import is_linear


def compile_regions(model: Any, backend: Backend, fp8_cache: bool) -> list[nn.Module]:
    """Returns the modules that will run compiled. Nothing is traced until their first call."""
    has_generate = hasattr(model, "generate")
    decoder = next(filter(_generates, model.modules()), None)
    if has_generate and decoder is not None:
        from fa_fused.hf.generation.entry import compile_generation, compiled_layers

        compile_generation(model, backend=backend, fp8_cache=fp8_cache)
        if layers := compiled_layers(decoder):
            return layers
        regions = _parts_without_a_cache(decoder)
    else:
        regions = blocks_or_whole(model)
    _compile_by_kind(regions, backend)
    for block in {x for each in model.modules() for x in repeated_blocks(each)} & {*regions}:
        wrap_compiled_call(block, call_block)
    return regions


def _compile_by_kind(regions: list[nn.Module], backend: Backend) -> None:
    """Modules of one class are kept apart where their weights differ in shape.

    The levels of a UNet differ in length too, which Dynamo would take for a length that varies.
    """
    kinds: dict[type, dict[frozenset[Any], nn.Module]] = collections.defaultdict(dict)
    firsts = [kinds[type(x)].setdefault(weight_shapes(x), x) for x in regions]
    for region, first in zip(regions, firsts, strict=True):
        compile_in_place(region, backend, first if len(kinds[type(region)]) > 1 else None)


def roots_of_names(model: nn.Module) -> set[nn.Module]:
    """The modules of a compiled model at which a pattern in ``skip_layers`` may start."""
    return {x for x in model.modules() if _generates(x) or is_compiled(x)}


def _generates(module: nn.Module) -> bool:
    return hasattr(type(module), "_prefill")  # transformers' own class, and no wrapper around it


def blocks_or_whole(model: nn.Module) -> list[nn.Module]:
    if blocks := repeated_blocks(model):
        return blocks
    if is_callable(model):
        return [model]
    return [x for child in model.children() for x in blocks_or_whole(child)]


def _parts_without_a_cache(model: Any) -> list[nn.Module]:
    """Of a model whose decoder layers cannot be compiled whole: its encoder and its MLPs."""
    regions = [model.get_encoder()] if model.config.is_encoder_decoder else []
    covered = {x for region in regions for x in region.modules()}
    for module in model.base_model.modules():
        if module not in covered and _is_feed_forward(module):
            regions.append(module)
            covered.update(module.modules())
    return regions


def _is_feed_forward(module: nn.Module) -> bool:
    """It takes the hidden states, and perhaps a residual."""
    if sum(map(is_linear, module.children())) < 2:
        return False
    parameters = inspect.signature(module.forward).parameters.values()
    return len(parameters) <= 2 and all(
        each.kind == each.POSITIONAL_OR_KEYWORD and each.default is each.empty
        for each in parameters
    )
