"""The cache that `fa_kernels.kv_cache.fp8_cache` describes, in plain PyTorch."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fa_kernels.common.hadamard import rotated_in_blocks
from fa_kernels.kv_cache.fp8_cache import centre_of
from fa_kernels.kv_cache.spec import CACHE_CENTRES, CACHE_SCHEME, cache_rotation
from fa_kernels.quant.reference import saturating_cast


def pack(x: Tensor, centre: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes and the scales of K, which has a ``centre``, or of V."""
    values = x.float()
    if centre is not None:
        options = with_no_centre(centre)
        distances = [(values - each).square().sum(3, True) for each in options.split(1, 2)]
        choice = torch.stack(distances).nan_to_num(math.inf, math.inf).argmin(0)
        values = _rotated(values - options.take_along_dim(choice, 2))
    scales = (values.abs().amax(3, True) / 448).clamp_min(CACHE_SCHEME.scale_min).bfloat16()
    if centre is not None:
        scales = (scales.view(torch.int16) & ~1 | (choice & 1).short()).view(torch.bfloat16)
        scales = scales.where(choice < 2, -scales)
    codes = (values / scales.float()).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), scales


def with_no_centre(centre: Tensor) -> Tensor:
    """What each choice stands for, along dimension 2."""
    return F.pad(centre.expand(-1, -1, CACHE_CENTRES, -1), (0, 0, 1, 0))


def chosen_centres(k_scales: Tensor) -> Tensor:
    bits = k_scales.view(torch.int16).long()
    return 2 * (bits < 0) + (bits & 1)


def set_centres(k: Tensor, centre: Tensor, position: Tensor | None) -> None:
    centre.copy_(centre_of(k, centre if position is None else centre.where(position != 0, 0)))


def set_free_centre(centre: Tensor, key: Tensor) -> None:
    is_free = (centre == 0).all(3, keepdim=True)
    centre.copy_(key.nan_to_num(0, 0, 0).where(is_free & (is_free.cumsum(2) == 1), centre))


def unpack_into(out: Tensor, codes: Tensor, scales: Tensor, centre: Tensor | None) -> None:
    values = codes.view(torch.float8_e4m3fn).float().mul_(scales)
    if centre is not None:
        chosen = with_no_centre(centre).take_along_dim(chosen_centres(scales), 2)
        values = _rotated(values).add_(chosen)
    out.copy_(saturating_cast(values, out.dtype))


def _rotated(x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return rotated_in_blocks(x, cache_rotation(x.shape[3]))
