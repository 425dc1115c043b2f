"""Attention in plain PyTorch, rounding to 8 bits wherever the kernels do."""

from __future__ import annotations

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fa_kernels.attention.numerics import (
    P_REACH,
    P_SHIFT,
    STEADY_RANGE,
    has_half_scores,
    scales_masked_keys,
)
from fa_kernels.attention.reference.centres import key_centres
from fa_kernels.attention.reference.mask import masked_tiles, query_rows, used_keys, visible_keys
from fa_kernels.attention.schedule import CUDA_ROWS, prefill_tiling
from fa_kernels.attention.spec import AttentionSpec, DenseInputs
from fa_kernels.common.hadamard import ROTATION_BLOCK, rotated_in_blocks
from fa_kernels.common.layout import padded_dim
from fa_kernels.kv_cache.reference.fp8_cache import chosen_centres, with_no_centre
from fa_kernels.kv_cache.spec import cache_rotation
from fa_kernels.quant.reference import cast_without_overflow, saturating_cast

_SCORES_AT_ONCE = 1 << 24
_TERMS_AT_ONCE = 2048
_TOP_CODE, _TOP_VALUE = 126, 448.0  # of e4m3
_MMA_DEPTH = 32


def attention(spec: AttentionSpec, inputs: DenseInputs, like_cuda: bool) -> tuple[Tensor, Tensor]:
    """Returns ``[batch, heads, q_len, value_dim]`` in the model dtype, and the log-sum-exp.

    ``like_cuda``: scores and 8-bit weights are made as by the CUDA prefill kernel.
    """
    wide = torch.promote_types(spec.dtype, torch.float32)
    used = used_keys(inputs, spec.mask.causal)
    q = inputs.q.to(wide)
    k = _dequantized(inputs.k, inputs.k_scale, wide).where(used, 0)
    v = _dequantized(inputs.v, inputs.v_scale, wide).where(used, 0)
    tiling = prefill_tiling(spec)
    rows, tile = tiling.rows, tiling.keys
    shift = masked = centres = None
    half_scores = like_cuda and has_half_scores(spec)
    if inputs.k_centre is not None and inputs.k_scale is not None:
        shift = grouped_matmul(q, with_no_centre(inputs.k_centre).to(wide).mT)
        choices = chosen_centres(inputs.k_scale).mT.repeat_interleave(spec.group, 1)
        q = rotated_in_blocks(q, cache_rotation(spec.head_dim))
    if spec.quantizes_keys:
        if spec.centres_keys:  # which shifts each row of logits as a whole
            centres = key_centres(spec, inputs, k, used)
            k = (k - centres).where(used, 0)
        q, k = _rotated(q), _rotated(k.bfloat16().to(wide))
        if scales_masked_keys(spec):
            k_by_key = rounded(k, (-1,), spec.query_dtype)
            masked = masked_tiles(
                inputs, spec.mask.causal, CUDA_ROWS if like_cuda else rows, tiling
            )
        k_scale = _tile_scales(k, tile, spec.query_dtype, half_scores)
        k = _rounded_under(k, k_scale, spec.query_dtype)
    if spec.quantizes_query:
        q = rounded(q, (-1,), spec.query_dtype)
    if spec.quantizes_values:
        v = rounded(v, (-2,), torch.float8_e4m3fn)

    batch, heads, q_len, _ = q.shape
    step = max(1, _SCORES_AT_ONCE // (batch * heads * k.shape[2]))
    chunks, lse = [], []
    for queries in (slice(start, start + step) for start in range(0, q_len, step)):
        if half_scores:
            scores = _half_scores(q[:, :, queries], k, k_scale)
        else:
            scores = grouped_matmul(q[:, :, queries], k.mT)
        if masked is not None:
            by_key = masked[:, :, queries].repeat_interleave(tile, 3)[..., : k.shape[2]]
            scores = grouped_matmul(q[:, :, queries], k_by_key.mT).where(by_key, scores)
        if shift is not None:
            scores = scores + shift[:, :, queries].take_along_dim(choices, 3)
        if centres is not None and spec.epilogue.returns_lse:
            scores = scores + grouped_matmul(inputs.q[:, :, queries].to(wide), centres.mT)
        scores = scores * spec.scale
        if spec.softcap:
            scores = spec.softcap * torch.tanh(scores / spec.softcap)
        if inputs.mask is not None and spec.mask.kind == "bias":
            scores = scores + query_rows(inputs.mask, queries)
        scores = scores.where(visible_keys(inputs, spec.mask.causal, queries), -math.inf)
        row_max = scores.amax(-1, keepdim=True)
        row_max = row_max.where(row_max != -math.inf, 0)
        weights = (scores - row_max).exp()
        if like_cuda:
            weights = coded_weights(weights, tile)
        total = weights.sum(-1, keepdim=True)
        if inputs.sinks is not None:
            total = total + (inputs.sinks[:, None, None] - row_max).exp()
        if spec.quantizes_values and not like_cuda:
            weights = _rounded_weights(weights, tile)
        chunks.append((grouped_matmul(weights, v) / total).where(total != 0, 0))
        lse.append(row_max + total.log())
    return cast_without_overflow(torch.cat(chunks, 2), spec.dtype), torch.cat(lse, 2)[..., 0]


def grouped_matmul(per_head: Tensor, per_kv_head: Tensor) -> Tensor:
    batch, heads, rows, width = per_head.shape
    stacked = per_head.reshape(batch, per_kv_head.shape[1], -1, width)
    # In blocks, because some CPUs' matmuls add one term at a time, and lose a long, small tail.
    blocks = zip(
        stacked.split(_TERMS_AT_ONCE, 3), per_kv_head.split(_TERMS_AT_ONCE, 2), strict=True
    )
    return functools.reduce(torch.add, (a @ b for a, b in blocks)).reshape(batch, heads, rows, -1)


def _dequantized(x: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    if scale is None:
        return x.to(dtype)
    return x.to(dtype) * (scale if scale.dim() == 4 else scale[:, :, None, None]).to(dtype)


def rounded(x: Tensor, dims: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """``x`` after a trip through 8 bits, with one scale over ``dims``. Infinities become NaN."""
    return _rounded_under(x, _scales(x, dims, dtype), dtype)


def _scales(x: Tensor, dims: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    limit = 127.0 if dtype == torch.int8 else torch.finfo(dtype).max
    return (x.where(x.isfinite(), 0).abs().amax(dims, keepdim=True) / limit).clamp_min(2.0**-126)


def _rounded_under(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (saturating_cast(x / scale, dtype).to(x.dtype) * scale).where(x.isfinite(), math.nan)


def _rotated(x: Tensor) -> Tensor:
    width = padded_dim(x.shape[-1])
    return rotated_in_blocks(F.pad(x, (0, width - x.shape[-1])), min(width, ROTATION_BLOCK))


def _tile_scales(k: Tensor, tile: int, dtype: torch.dtype, steadies: bool) -> Tensor:
    """Repeated for each key."""
    tiles = F.pad(k, (0, 0, 0, -k.shape[2] % tile)).unflatten(2, (-1, tile))
    least, scale = _scales(tiles, (-1,), dtype).aminmax(dim=-2)
    if steadies:
        steadied = 8 * 16 ** ((scale.double().log2() - 3) / 4).ceil()
        scale = steadied.to(k.dtype).where(least * STEADY_RANGE >= scale, scale)
    return scale.repeat_interleave(tile, 2)[:, :, : k.shape[2]]


def _by_tile(weights: Tensor, tile: int) -> tuple[Tensor, Tensor]:
    """The weights as tiles, and the largest of each."""
    tiles = F.pad(weights, (0, -weights.shape[-1] % tile)).unflatten(-1, (-1, tile))
    return tiles, tiles.amax(-1, keepdim=True).clamp_min(2.0**-P_REACH)


def _rounded_weights(weights: Tensor, tile: int) -> Tensor:
    tiles, largest = _by_tile(weights, tile)
    scale = largest * 2.0**-P_SHIFT
    codes = saturating_cast(tiles / scale, torch.float8_e4m3fn)
    return (codes.to(weights.dtype) * scale).flatten(-2)[..., : weights.shape[-1]]


def coded_weights(weights: Tensor, tile: int) -> Tensor:
    """Takes each weight's e4m3 code from its logarithm, as cuda/prefill_scores.cuh explains."""
    tiles, largest = _by_tile(weights, tile)
    bits = (8 * (tiles / largest).log2() + _TOP_CODE).round().clamp_min(0).nan_to_num(127)
    codes = bits.to(torch.uint8).view(torch.float8_e4m3fn)
    return (codes.to(weights.dtype) / _TOP_VALUE * largest).flatten(-2)[..., : weights.shape[-1]]


def half_sums(q: Tensor, k: Tensor, headroom: Tensor | int) -> Tensor:
    """``q @ k.mT`` for e4m3 codes, added up in fp16. ``headroom`` prevents an overflow."""
    q = (q / headroom).to(torch.float8_e4m3fn).to(q.dtype)
    sums = q.new_zeros(())
    for a, b in zip(q.split(_MMA_DEPTH, 3), k.split(_MMA_DEPTH, 3), strict=True):
        sums = (sums + grouped_matmul(a, b.mT)).half().to(q.dtype)
    return sums * headroom


def row_scales(x: Tensor) -> Tensor:
    """Those that `rounded` gave the rows of e4m3 ``x``."""
    return (x.nan_to_num(0).abs().amax(-1, keepdim=True) / _TOP_VALUE).clamp_min(2.0**-126)


def _half_scores(q: Tensor, k: Tensor, k_scale: Tensor) -> Tensor:
    q_scale = row_scales(q)
    sums = half_sums(q / q_scale, k / k_scale, 4 * q.shape[-1])
    return sums * q_scale * k_scale.mT.repeat_interleave(q.shape[1] // k.shape[1], 1)
