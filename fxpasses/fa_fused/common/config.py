"""Settings: their values, and where they come from."""

from __future__ import annotations

import dataclasses
import fnmatch
import os
import re
from collections.abc import Mapping
from typing import Any

import torch

from fa_kernels.attention.selection import Policy
from fa_kernels.runtime.target import NAMED_TARGETS, Target, target_of

_ENVIRONMENT_PREFIX = "FA_FUSED_"
ATTENTION_BACKENDS = ("auto", "triton", "cuda", "trtllm", "cudnn", "flash", "reference")
QK_FORMATS = ("fp8", "int8")
_CHOICES = {
    "attention_backend": ATTENTION_BACKENDS,
    "quant_backend": ("auto", "triton", "cuda", "inductor"),
    "linear_backend": ("auto", "cuda", "triton", "torch"),
    "fp8_attention": ("auto", "always", "never"),
    "qk_format": QK_FORMATS,
    "target": tuple(NAMED_TARGETS),
}
_SEPARATOR = re.compile(r"[,\s]+")
_FLAGS = {"1": True, "true": True, "0": False, "false": False}


@dataclasses.dataclass(frozen=True)
class Settings(Policy):
    quant_backend: str = "auto"
    fuse_output_quant: bool = True
    fuse_prologue: bool = True
    skip_layers: tuple[str, ...] = ()
    strict: bool = False
    target: str | None = None
    linear_backend: str = "auto"

    def target_for(self, device: torch.device) -> tuple[Target | None, str | None]:
        """What to plan for, and its name if the tensors are not on such a GPU."""
        here = target_of(device)
        if self.target is None or self.target == str(here):
            return here, None
        return NAMED_TARGETS[self.target], self.target

    def skips(self, layer: str) -> bool:
        """A pattern that names a module covers everything inside it."""
        parts = layer.split(".")
        names = (".".join(parts[:count]) for count in range(1, len(parts) + 1))
        return any(fnmatch.fnmatchcase(name, glob) for name in names for glob in self.skip_layers)

    def skipped_within(self, module: str) -> tuple[str, ...]:
        """``skip_layers``, for a graph whose names start below ``module``."""
        if not module:
            return self.skip_layers
        if self.skips(module):
            return ("*",)
        # What is left of a pattern after the module's name. A star may match on both sides.
        rests = {
            glob[cut - 1 :] if glob[cut - 1] == "*" else glob[cut:]
            for glob in self.skip_layers
            for cut in range(1, len(glob) + 1)
            if fnmatch.fnmatchcase(f"{module}.", glob[:cut])
        }
        return tuple(sorted(rests - {""}))


_NAMES = tuple(field.name for field in dataclasses.fields(Settings))


def checked(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Raises ValueError, listing what is valid, for an unknown name or value."""
    for name in arguments:
        if name not in _NAMES:
            raise ValueError(f"unknown fa_fused setting {name!r}; valid: {', '.join(_NAMES)}")
    return {name: _value(name, value, name) for name, value in arguments.items()}


def resolve(arguments: Mapping[str, Any]) -> Settings:
    """The settings of one compile: the arguments, then the environment as it is now."""
    variables = {_ENVIRONMENT_PREFIX + name.upper(): name for name in _NAMES}
    values = checked(arguments)
    for variable, text in os.environ.items():
        if not variable.startswith(_ENVIRONMENT_PREFIX) or not text.strip():
            continue
        if variable not in variables:
            raise ValueError(f"unknown variable {variable}; valid: {', '.join(variables)}")
        if (name := variables[variable]) not in values:
            spelled = text if name == "skip_layers" else text.strip().lower()
            values[name] = _value(name, spelled, variable)
    return Settings(**values)


def _value(name: str, value: Any, source: str) -> Any:
    if name in _CHOICES:
        if value in _CHOICES[name] or (name == "target" and value is None):
            return value
        valid = ", ".join(_CHOICES[name])
    elif name == "skip_layers":
        globs = (
            _SEPARATOR.split(value) if isinstance(value, str) else () if value is None else value
        )
        if isinstance(globs, list | tuple) and all(isinstance(glob, str) for glob in globs):
            return tuple(glob.strip() for glob in globs if glob.strip())
        valid = "a list of glob patterns, or one string with commas between them"
    else:
        if str(value).lower() in _FLAGS:
            return _FLAGS[str(value).lower()]
        valid = "true, false, 1, 0"
    raise ValueError(f"invalid value {value!r} for {source}; valid: {valid}")
