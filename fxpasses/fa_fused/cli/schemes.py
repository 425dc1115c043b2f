"""Reads from a ``quantization_config`` how each linear is quantized."""

from __future__ import annotations

import dataclasses
import fnmatch
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from fa_fused.scaled_linear import BLOCK


class UnknownSchemeError(Exception):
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
    method = str(described.get("quant_method"))
    if method.startswith("modelopt") or "quant_algo" in described:
        return _from_modelopt(described.get("quantization", described))
    if method == "compressed-tensors":
        groups = (described.get("config_groups") or {}).values()
        schemes = [(group["targets"], _from_compressed_tensors(group)) for group in groups]
        return Recipe(
            schemes, described.get("ignore") or (), bool(described.get("kv_cache_scheme"))
        )
    if method != "fp8":
        raise UnknownSchemeError(f"it is quantized by {method}")
    is_static, block = (
        described.get("activation_scheme") == "static",
        described.get("weight_block_size"),
    )
    if block and (is_static or list(block) != [BLOCK, BLOCK]):
        raise UnknownSchemeError(f"its blocks are not {BLOCK} x {BLOCK} with dynamic inputs")
    scheme = _BY_BLOCK if block else _STATIC if is_static else Scheme("token", "tensor")
    return for_all(
        scheme, described.get("modules_to_not_convert") or described.get("ignored_layers")
    )


def _from_modelopt(fields: dict[str, Any]) -> Recipe:
    schemes = {"FP8": _STATIC, "FP8_PER_CHANNEL_PER_TOKEN": BY_FLAG["token"], None: None}
    if (algorithm := fields.get("quant_algo")) not in schemes:
        raise UnknownSchemeError(f"it is quantized as {algorithm}")
    cache = fields.get("kv_cache_quant_algo") or fields.get("kv_cache_scheme")
    ignored = fields.get("exclude_modules") or fields.get("ignore")
    return for_all(schemes[algorithm], ignored, bool(cache))


def _from_compressed_tensors(group: dict[str, Any]) -> Scheme:
    weights, inputs = (group.get(part) or {} for part in ("weights", "input_activations"))
    if any((part.get("type"), part.get("num_bits")) != ("float", 8) for part in (weights, inputs)):
        raise UnknownSchemeError("its weights and its inputs are not both FP8")
    by_weight, by_input = (part.get("strategy") or "tensor" for part in (weights, inputs))
    is_static = not inputs.get("dynamic")
    sizes = weights.get("block_structure"), inputs.get("group_size")
    if Scheme(by_input, by_weight, is_static) == _BY_BLOCK and sizes == ([BLOCK] * 2, BLOCK):
        return _BY_BLOCK
    kinds = ("tensor",) if is_static else ("tensor", "token")
    if by_weight not in ("tensor", "channel") or by_input not in kinds:
        raise UnknownSchemeError(f"it has weights by {by_weight} with inputs by {by_input}")
    return Scheme(by_input, by_weight, is_static)


def _matches(name: str, pattern: str) -> bool:
    if pattern.startswith("re:"):
        return re.match(pattern.removeprefix("re:"), name) is not None
    # transformers has moved the step "model" about in the names of multimodal models.
    name, pattern = (
        ".".join(x for x in each.split(".") if x != "model") for each in (name, pattern)
    )
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")
