"""Gives a command its model, with the FP8 linears that the config or ``--fp8`` asks for."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fa_fused.cli.errors import failing_as
from fa_fused.cli.sources import Source
from fa_fused.common import config, recipes
from fa_fused.optimizing.linears import is_linear, quantize_linears
from fa_fused.optimizing.regions import blocks_or_whole
from fa_fused.scaled_linear import ScaledLinear, to_codes
from fa_kernels.linear.spec import BLOCK

_STATIC_SCALE = 2.0**-4  # for random weights, whose activations are of about unit size


def settings_for(model: Any) -> dict[str, Any]:
    """``skip_layers`` from the environment. Its names may start at the model's head or below it."""
    patterns, prefix = config.resolve({}).skip_layers, getattr(model, "base_model_prefix", "")
    names = [name for name, _ in model.named_modules()]

    def fitting(pattern: str) -> str:
        forms = pattern, pattern.removeprefix(f"{prefix}."), f"{prefix}.{pattern}"
        fits = (x for x in forms if any(map(config.Settings(skip_layers=(x,)).skips, names)))
        return next(fits, pattern)

    return {"skip_layers": [*map(fitting, patterns)]}


def recipe_of(source: Source, options: argparse.Namespace) -> recipes.Recipe:
    """``--fp8`` overrules the config."""
    if options.fp8 or not source.quantization:
        return recipes.for_all(recipes.BY_FLAG.get(options.fp8 or "token"))
    with failing_as("cannot read its quantization_config", "Pass --fp8 to overrule it."):
        try:
            recipe = recipes.read_recipe(source.quantization)
        except recipes.UnknownSchemeError as reason:
            print(f"Its linears are taken as 16-bit ones, as {reason}.", file=sys.stderr)
            return recipes.Recipe()
    found = [*dict.fromkeys(str(x) for _, x in recipe.schemes), *["a cache"] * recipe.has_fp8_cache]
    print(f"Its config has in FP8: {'; '.join(found) or 'nothing'}.", file=sys.stderr)
    return recipe


def quantize(model: Any, source: Source, recipe: recipes.Recipe, target: str) -> None:
    """In place. It leaves the linears that `optimize` would, such as the head."""
    if not recipe.schemes:
        return
    with failing_as("cannot quantize its linears", "Pass --fp8 none to leave them."):
        twin = source.build("meta")
        left = quantize_linears(twin, blocks_or_whole(twin))
        static: dict[str, Tensor] = {}  # siblings share one, as Q, K and V do in a checkpoint
        for name, module in list(model.named_modules()):
            if is_linear(module) and name not in left and (scheme := recipe.scheme_of(name)):
                linear = _quantized(module, scheme, target)
                if scheme.is_static:
                    scale = linear.weight_scale.new_full((), _STATIC_SCALE)
                    linear.input_scale = static.setdefault(name.rpartition(".")[0], scale)
                model.set_submodule(name, linear)


class _HopperLinear(ScaledLinear):
    """On the meta device, it multiplies blocks as it would on an sm90 GPU."""

    def _has_fp8_gemm(self, device: torch.device) -> bool:
        return not (self.in_features % (4 * BLOCK) or self.out_features % BLOCK)


def _quantized(module: Any, scheme: recipes.Scheme, target: str) -> ScaledLinear:
    weight = module.weight.detach().float()
    weight = weight if isinstance(module, nn.Linear) else weight.T.contiguous()  # Conv1D
    if scheme.weights == "block":
        amax = F.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True)[0]
    else:
        amax = weight.abs().amax(1 if scheme.weights == "channel" else (0, 1), keepdim=True)
    is_planned = weight.is_meta and scheme.weights == "block" and target == "sm90"
    kind = _HopperLinear if is_planned else ScaledLinear
    linear = kind(weight, amax.clamp_min(1e-12) / 448, module.bias, scheme.inputs)
    linear.weight = to_codes(weight, linear.by_element())
    return linear
