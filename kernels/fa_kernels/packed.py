"""An FP8 cache that needs no calibration: each token of each head has a scale of its own.

K first loses a centre, which takes out a large bias, and is rotated, which spreads its outlier
channels. Codes are e4m3, held as bytes so that any indexing op takes them. Scales are bf16.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fa_kernels.library import define
from fa_kernels.reference import packing as reference
from fa_kernels.replay import replayed
from fa_kernels.running import by_triton_or_reference

_CENTRE_SAMPLES = 16


def centre_of(k: Tensor) -> Tensor:
    """``[batch, heads, 1, dim]``: a mean over some keys, which no single outlier can move."""
    tokens = k.shape[2]
    if tokens == 1:  # the same result, with less work
        return k.float().nan_to_num(0, 0, 0)
    picks = torch.arange(_CENTRE_SAMPLES, device=k.device) * tokens // _CENTRE_SAMPLES
    samples = k[:, :, picks].float().nan_to_num(0, 0, 0)
    # Few tokens are sampled several times, so every copy of an extreme is left out.
    is_inner = (samples > samples.amin(2, True)) & (samples < samples.amax(2, True))
    count = is_inner.sum(2, True)
    inner_mean = samples.where(is_inner, 0).sum(2, True) / count.clamp_min(1)
    low, high = samples.amin(2, True), samples.amax(2, True)
    return inner_mean.where(count > 0, low.where(low.abs() < high.abs(), high))


def _run_unpack(tensors: Sequence[Any], dtype: torch.dtype) -> Sequence[Tensor]:
    out = _unpacked_shape(*tensors, dtype)

    def by_triton() -> None:
        from fa_kernels.triton.packing import unpack_into

        unpack_into(out, *tensors)

    by_triton_or_reference(
        "cache unpacking", out, by_triton, lambda: reference.unpack_into(out, *tensors), True
    )
    return (out,)


def _unpack(codes: Tensor, scales: Tensor, centre: Tensor | None, dtype: torch.dtype) -> Tensor:
    return replayed(_run_unpack, (codes, scales, centre), dtype)[0]


def _unpacked_shape(codes: Tensor, *rest: Any) -> Tensor:
    return codes.new_empty(codes.shape, dtype=rest[-1])


# The passes look for this op ahead of attention, and have decode read the codes instead.
UNPACK = define(
    "unpack_cache(Tensor codes, Tensor scales, Tensor? centre, ScalarType dtype) -> Tensor",
    _unpack,
    _unpacked_shape,
    only_in_graphs=True,
)
