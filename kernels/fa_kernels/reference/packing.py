"""The cache that `fa_kernels.packed` describes, in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_kernels.plan import packed_rotation
from fa_kernels.reference.attention import rotated_in_blocks
from fa_kernels.scheme import PACKED_SCHEME


def pack(x: Tensor, centre: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes and the scales of K, which has a ``centre``, or of V."""
    values = x.float()
    if centre is not None:
        values = _rotated(values - centre)
    scales = (values.abs().amax(3, True) / 448).clamp_min(PACKED_SCHEME.scale_min).bfloat16()
    codes = (values / scales.float()).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), scales


def unpack_into(out: Tensor, codes: Tensor, scales: Tensor, centre: Tensor | None) -> None:
    values = codes.view(torch.float8_e4m3fn).float().mul_(scales)
    out.copy_(values if centre is None else _rotated(values).add_(centre))


def _rotated(x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return rotated_in_blocks(x, packed_rotation(x.shape[3]))
