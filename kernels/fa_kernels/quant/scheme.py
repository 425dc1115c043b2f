"""An FP8 quantization scheme, as a value."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, Literal

import torch

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)

Granularity = Literal["static", "tensor", "token", "group"]


@dataclasses.dataclass(frozen=True)
class QuantScheme:
    """``codes = cast(clamp(x / scale, low, high))``, in fp32, rounding to nearest even.

    A static scale is given by the caller. A dynamic one is
    ``clamp(amax / divisor + scale_offset, scale_min, scale_max)`` rounded to ``scale_dtype``,
    with ``amax`` taken over the tensor, a token, or ``group_size`` neighbours within a token.
    """

    granularity: Granularity
    dtype: torch.dtype = torch.float8_e4m3fn
    group_size: int = 0
    low: float = -math.inf
    high: float = math.inf
    inverse: bool = False  # the static tensor holds 1 / scale, and x is multiplied by it
    divisor: float = 448.0
    scale_offset: float = 0.0
    scale_min: float = 0.0
    scale_max: float = math.inf
    scale_dtype: torch.dtype = torch.float32

    @property
    def is_static(self) -> bool:
        return self.granularity == "static"

    @property
    def scale_floor(self) -> float:
        """The least dynamic scale, so that zeros quantize to zeros and not to 0 / 0."""
        return 2.0**-24 if self.scale_dtype == torch.float16 else 2.0**-126

    def scale_shape(self, rows: tuple[int, ...], width: int) -> tuple[int, ...]:
        """The shape of the computed scales for an input of shape ``[*rows, width]``."""
        if self.granularity == "token":
            return (*rows, 1)
        if self.granularity == "group":
            return (*rows, width // self.group_size)
        return (0,) if self.is_static else ()

    def __str__(self) -> str:
        """The granularity, then each field that is not at its default. ``parse`` inverts it."""
        words: list[str] = [self.granularity]
        for field in dataclasses.fields(self)[1:]:
            value = getattr(self, field.name)
            if value != field.default:
                words.append(f"{field.name}={str(value).removeprefix('torch.')}")
        return " ".join(words)

    @staticmethod
    @functools.cache
    def parse(text: str) -> QuantScheme:
        granularity, *words = text.split()
        values: dict[str, Any] = {"granularity": granularity}
        for name, value in (word.split("=") for word in words):
            default = getattr(QuantScheme, name)
            if isinstance(default, torch.dtype):
                values[name] = getattr(torch, value)
            elif isinstance(default, bool):
                values[name] = value == "True"
            else:
                values[name] = type(default)(value)
        return QuantScheme(**values)
