"""QK-norm, RoPE and cache writes in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_kernels.kv_cache.reference.fp8_cache import pack, set_free_centre
from fa_kernels.kv_cache.spec import Rotation, Tables, Write
from fa_kernels.quant.reference import cast_without_overflow, rms_norm, saturating_cast


def _normed(write: Write, rotation: Rotation) -> Tensor:
    if rotation.eps is None:
        return write.x.to(torch.float32, copy=True)
    by_token = write.x.transpose(1, 2)
    rows = by_token.flatten(2 if rotation.spans_heads else 3).float()
    rows = rows - rows.mean(-1, keepdim=True) if rotation.layer_norm else rows
    rows = rms_norm(rows, write.weight, rotation.eps, rotation.weight_offset)
    rows = rows if write.bias is None else rows + write.bias.float()
    return rows.reshape(by_token.shape).transpose(1, 2)


def _rotated(write: Write, tables: Tables) -> Tensor:
    x, (rotation, cos, sin) = write.x, tables
    pairs, values = rotation.pairs, _normed(write, rotation)
    if not pairs:
        return cast_without_overflow(values, x.dtype)
    a, b = slice(pairs), slice(pairs, 2 * pairs)
    if rotation.interleaved:
        a, b = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    for_a, for_b = (slice(pairs),) * 2 if rotation.compact else (a, b)
    values[..., a], values[..., b] = (
        values[..., a] * cos[..., for_a] - values[..., b] * sin[..., for_a],
        values[..., b] * cos[..., for_b] + values[..., a] * sin[..., for_b],
    )
    return cast_without_overflow(values, x.dtype)


def _write(write: Write, slots: Tensor | None, tables: Tables | None) -> None:
    x, out, place, scale, _, centre, _ = write
    values = (_rotated(write, tables) if tables else x).float()
    if centre is not None and x.shape[2] == 1:
        if place == "run" and slots is not None:
            centre.masked_fill_(slots == 0, 0)
        set_free_centre(centre, values)
    if place == "run" and slots is not None:
        slots = slots + torch.arange(x.shape[2], device=slots.device)
    if write.packs and scale is not None:
        for target, stored in zip((out, scale), pack(values, centre), strict=True):
            _store(target, stored, place, slots)
        return
    if scale is not None:
        values = values / scale.float().reshape(-1, 1, 1)
    is_converted = scale is not None or out.dtype != x.dtype
    stored = saturating_cast(values, out.dtype) if is_converted else values.to(out.dtype)
    _store(out, stored, place, slots)


def _store(out: Tensor, stored: Tensor, place: str, slots: Tensor | None) -> None:
    if slots is None or place == "same":
        out.copy_(stored)
    elif place != "slot":
        out[:, :, slots] = stored
    else:
        pages, _, page_size, _ = out.shape
        inside = (slots >= 0) & (slots < pages * page_size)
        slots = slots[inside].long()
        out[slots // page_size, :, slots % page_size] = stored[0].transpose(0, 1)[inside]


def write_heads(
    q: Write | None, k: Write, v: Write | None, slots: Tensor | None, tables: Tables | None
) -> None:
    for write, rotates in ((q, tables), (k, tables), (v, None)):
        if write:
            _write(write, slots, rotates)
