"""Quantizes new keys and values, and writes them to their slots of a paged cache."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fa_kernels.plan import ceil_div, power_of_two
from fa_kernels.replay import launch
from fa_kernels.scheme import QuantScheme
from fa_kernels.triton.arguments import head_stride
from fa_kernels.triton.quant_steps import quant_constant, scaled

_BLOCK_HEADS = tl.constexpr(8)


@triton.jit
def _append_heads(
    x, x_strides, cache, cache_strides, scale, scale_stride, slot, pages,
    HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    QUANT: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * _BLOCK_HEADS + tl.arange(0, _BLOCK_HEADS)[:, None]).to(tl.int64)
    channels = tl.arange(0, PADDED)[None, :]
    valid = (heads < HEADS) & (channels < DIM)
    source = x + token * x_strides[0] + heads * x_strides[1] + channels * x_strides[2]
    values = tl.load(source, mask=valid, other=0.0).to(tl.float32)
    if scale is not None:
        divisor = tl.load(scale + heads * scale_stride, mask=heads < HEADS, other=1.0)
        if cache.dtype.element_ty.primitive_bitwidth == 8:
            values = scaled(values, divisor.to(tl.float32), QUANT)
        else:
            values = tl.math.div_rn(values, tl.broadcast_to(divisor.to(tl.float32), values.shape))
    cache += slot // PAGE * cache_strides[0] + slot % PAGE * cache_strides[2]
    tl.store(
        cache + heads * cache_strides[1] + channels,
        values.to(cache.dtype.element_ty),
        mask=valid & (slot >= 0) & (slot // PAGE < pages),
    )


@triton.jit(
    do_not_specialize=["slots_stride", "k_pages", "v_pages"],
    do_not_specialize_on_alignment=["slots"],
)
def append_kernel(
    slots, slots_stride,
    k, k_strides, k_cache, k_cache_strides, k_scale, k_scale_stride, k_pages,
    K_PAGE: tl.constexpr, K_DIM: tl.constexpr,
    v, v_strides, v_cache, v_cache_strides, v_scale, v_scale_stride, v_pages,
    V_PAGE: tl.constexpr, V_DIM: tl.constexpr,
    HEADS: tl.constexpr, PADDED: tl.constexpr, QUANT: tl.constexpr,
):  # fmt: skip
    slot = tl.load(slots + tl.program_id(0).to(tl.int64) * slots_stride).to(tl.int64)
    if tl.program_id(2) == 0:
        _append_heads(
            k, k_strides, k_cache, k_cache_strides, k_scale, k_scale_stride, slot, k_pages,
            HEADS, K_PAGE, K_DIM, PADDED, QUANT,
        )  # fmt: skip
    elif v is not None:
        _append_heads(
            v, v_strides, v_cache, v_cache_strides, v_scale, v_scale_stride, slot, v_pages,
            HEADS, V_PAGE, V_DIM, PADDED, QUANT,
        )  # fmt: skip


def _write(x: Tensor, cache: Tensor, scale: Tensor | None) -> tuple[Any, ...]:
    pages, _, page_size, dim = cache.shape
    return x, x.stride(), cache, cache.stride()[:3], scale, head_stride(scale), pages, page_size, dim


def append(slots: Tensor, k: Tensor, k_cache: Tensor, k_scale: Tensor | None, *values: Any) -> None:
    """``values`` are V, its cache and its scale, if the same launch is to write those too."""
    tokens, heads, _ = k.shape
    keys = _write(k, k_cache, k_scale)
    second = _write(*values) if values else (None, None, None, None, None, None, 0, 0, 0)
    launch(
        append_kernel, (tokens, ceil_div(heads, _BLOCK_HEADS.value), 2 if values else 1),
        slots, slots.stride(0), *keys, *second,
        HEADS=heads, PADDED=power_of_two(max(keys[-1], second[-1])),
        QUANT=quant_constant(QuantScheme("static")),
    )  # fmt: skip
