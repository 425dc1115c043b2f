"""An FP8 cache that needs no calibration: each token of each head has a scale of its own.

K first loses a centre, which takes out a large bias, and is rotated, which spreads its outlier
channels. Codes are e4m3, held as bytes so that any indexing op takes them. Scales are bf16.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_kernels.library import define
from fa_kernels.plan import packed_rotation
from fa_kernels.reference.attention import rotated_in_blocks

_LEAST_SCALE = 2.0**-60  # the decode kernel divides weights by it
_CENTRE_SAMPLES = 16


def centre_of(k: Tensor) -> Tensor:
    """``[batch, heads, 1, dim]``: a mean over some keys, which no single outlier can move."""
    tokens = k.shape[2]
    if tokens == 1:  # the same result, without the work in every decode step
        return k.float().nan_to_num(0, 0, 0)
    picks = torch.arange(_CENTRE_SAMPLES, device=k.device) * tokens // _CENTRE_SAMPLES
    samples = k[:, :, picks].float().nan_to_num(0, 0, 0)
    # Few tokens are sampled several times, so every copy of an extreme is left out.
    is_inner = (samples > samples.amin(2, True)) & (samples < samples.amax(2, True))
    count = is_inner.sum(2, True)
    inner_mean = samples.where(is_inner, 0).sum(2, True) / count.clamp_min(1)
    low, high = samples.amin(2, True), samples.amax(2, True)
    return inner_mean.where(count > 0, low.where(low.abs() < high.abs(), high))


def pack(x: Tensor, centre: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes and the scales of K, which has a ``centre``, or of V."""
    values = x.float()
    if centre is not None:
        values = rotated_in_blocks(values - centre, packed_rotation(x.shape[3])).float()
    scales = (values.abs().amax(3, True) / 448).clamp_min(_LEAST_SCALE).bfloat16()
    codes = (values / scales.float()).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), scales


def _unpack(codes: Tensor, scales: Tensor, centre: Tensor | None, dtype: torch.dtype) -> Tensor:
    values = codes.view(torch.float8_e4m3fn).float().mul_(scales)
    if centre is not None:
        with torch.autocast(codes.device.type, enabled=False):
            values = rotated_in_blocks(values, packed_rotation(codes.shape[3])).add_(centre)
    return values.to(dtype).contiguous()


def _unpacked_shape(codes: Tensor, *rest: Any) -> Tensor:
    return codes.new_empty(codes.shape, dtype=rest[-1])


# The passes look for this op ahead of attention, and have decode read the codes instead.
UNPACK = define(
    "unpack_cache(Tensor codes, Tensor scales, Tensor? centre, ScalarType dtype) -> Tensor",
    _unpack,
    _unpacked_shape,
    only_in_graphs=True,
)
