"""Reads from a ``quantization_config`` how each linear is quantized.

The checkpoint loader and the command line both ask here, so they agree on what is supported.
"""

from __future__ import annotations

import dataclasses
import fnmatch
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from fa_kernels.linear.spec import BLOCK

_FP8_CACHE = {"dynamic": False, "num_bits": 8, "type": "float"}


class UnknownSchemeError(ValueError):
    """The message says what the checkpoint has."""


class Scheme(NamedTuple):
    inputs: str  # "token", "tensor" or "group"
    weights: str  # "channel", "tensor" or "block"
    is_static: bool = False

    def __str__(self) -> str:
        inputs = "with a static scale" if self.is_static else f"by {self.inputs}"
        return f"weights by {self.weights}, inputs {inputs}"


BY_FLAG = {"token": Scheme("token", "channel"), "tensor": Scheme("tensor", "tensor")}
_BY_BLOCK, _STATIC = Scheme("group", "block"), Scheme("tensor", "tensor", True)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Each scheme comes with the patterns of the linears that it is for."""

    schemes: Sequence[tuple[Sequence[str], Scheme]] = ()
    ignored: Sequence[str] = ()
    has_fp8_cache: bool = False

    def scheme_of(self, name: str) -> Scheme | None:
        if any(_matches(name, pattern) for pattern in self.ignored):
            return None
        # A name beats the class, whichever comes first.
        named = (x for targets, x in self.schemes if any(_matches(name, t) for t in targets))
        return next(named, next((x for targets, x in self.schemes if "Linear" in targets), None))


def for_all(scheme: Scheme | None, ignored: Any = None, has_fp8_cache: bool = False) -> Recipe:
    return Recipe([(["Linear"], scheme)] if scheme else [], ignored or (), has_fp8_cache)


def read_recipe(described: dict[str, Any]) -> Recipe:
    if is_modelopt(described):
        return _from_modelopt(described.get("quantization", described))
    method = described.get("quant_method")
    if method == "compressed-tensors":
        groups = (described.get("config_groups") or {}).values()
        # A group without weights describes attention, whose queries it rounds.
        schemes = [(x["targets"], compressed_scheme(x)) for x in groups if x.get("weights")]
        return Recipe(
            schemes, described.get("ignore") or (), bool(described.get("kv_cache_scheme"))
        )
    if method != "fp8":
        raise UnknownSchemeError(f"it is quantized by {method}")
    is_static = described.get("activation_scheme") == "static"
    ignored = described.get("modules_to_not_convert") or described.get("ignored_layers")
    if "weight_block_size" in described:
        return for_all(fine_grained_scheme(described["weight_block_size"], is_static), ignored)
    has_fp8_cache = bool(described.get("kv_cache_scheme"))  # this is AutoFP8's format
    return for_all(Scheme("tensor", "tensor", is_static), ignored, has_fp8_cache)


def is_modelopt(described: dict[str, Any]) -> bool:
    method = described.get("quant_method", "modelopt" if "quant_algo" in described else None)
    producer = (described.get("producer") or {}).get("name")
    return producer == "modelopt" or str(method).startswith("modelopt")


def _from_modelopt(fields: dict[str, Any]) -> Recipe:
    schemes = {"FP8": _STATIC, "FP8_PER_CHANNEL_PER_TOKEN": BY_FLAG["token"]}
    algorithm = fields.get("quant_algo")
    cache = fields.get("kv_cache_quant_algo") or fields.get("kv_cache_scheme")
    if algorithm not in schemes and (algorithm or not cache):
        raise UnknownSchemeError(f"it is quantized as {algorithm}, and not {' or '.join(schemes)}")
    is_fp8 = isinstance(cache, dict) and cache.items() >= _FP8_CACHE.items()
    if cache not in (None, "FP8") and not is_fp8:
        raise UnknownSchemeError(f"its cache is {cache}, and not FP8")
    ignored = fields.get("exclude_modules") or fields.get("ignore")
    return for_all(schemes.get(str(algorithm)), ignored, bool(cache))


def fine_grained_scheme(block: Sequence[int] | None, is_static: bool) -> Scheme:
    if block is None:
        return _STATIC if is_static else Scheme("token", "tensor")
    if is_static or list(block) != [BLOCK, BLOCK]:
        raise UnknownSchemeError(f"its blocks are not {BLOCK} x {BLOCK} with dynamic inputs")
    return _BY_BLOCK


def compressed_scheme(group: dict[str, Any]) -> Scheme:
    """Of one of compressed-tensors' ``config_groups``."""
    check_compressed_is_fp8(group, "weights", "input_activations")
    weights, inputs = group["weights"], group["input_activations"]
    if any(str(part.get("scale_dtype")) == "torch.uint8" for part in (weights, inputs)):
        raise UnknownSchemeError("its scales are powers of two")
    by_weight, by_input = (part.get("strategy") or "tensor" for part in (weights, inputs))
    is_static = not inputs.get("dynamic")
    sizes = list(weights.get("block_structure") or ()), inputs.get("group_size")
    if Scheme(by_input, by_weight, is_static) == _BY_BLOCK and sizes == ([BLOCK] * 2, BLOCK):
        return _BY_BLOCK
    kinds = ("tensor",) if is_static else ("tensor", "token")
    if by_weight not in ("tensor", "channel") or by_input not in kinds:
        raise UnknownSchemeError(f"it has weights by {by_weight} with inputs by {by_input}")
    return Scheme(by_input, by_weight, is_static)


def check_compressed_is_fp8(group: dict[str, Any], *parts: str) -> None:
    for part in (group.get(name) or {} for name in parts):
        found = part.get("type"), part.get("num_bits"), part.get("symmetric", True)
        if found != ("float", 8, True):
            raise UnknownSchemeError("its scheme is not symmetric FP8 throughout")
    if group.get("output_activations"):
        raise UnknownSchemeError("it also quantizes its output")


def _matches(name: str, pattern: str) -> bool:
    if pattern.startswith("re:"):
        return re.match(pattern.removeprefix("re:"), name) is not None
    # transformers has moved the step "model" about in the names of multimodal models.
    name, pattern = (
        ".".join(x for x in each.split(".") if x != "model") for each in (name, pattern)
    )
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")
