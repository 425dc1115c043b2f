"""Quantizes new keys or values and writes them to their slots of a paged cache."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from fa_kernels.plan import ceil_div, power_of_two
from fa_kernels.replay import launch
from fa_kernels.scheme import QuantScheme
from fa_kernels.triton.arguments import head_stride
from fa_kernels.triton.quant_steps import quant_constant, scaled

_BLOCK_HEADS = 8


@triton.jit(do_not_specialize=["slots_stride", "pages"], do_not_specialize_on_alignment=["slots"])
def append_kernel(
    x, x_strides, cache, cache_strides, scale, scale_stride, slots, slots_stride, pages,
    HEADS: tl.constexpr, BLOCK_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr,
    PADDED: tl.constexpr, QUANT: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]).to(tl.int64)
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
    slot = tl.load(slots + token * slots_stride).to(tl.int64)
    cache += slot // PAGE * cache_strides[0] + slot % PAGE * cache_strides[2]
    tl.store(
        cache + heads * cache_strides[1] + channels,
        values.to(cache.dtype.element_ty),
        mask=valid & (slot >= 0) & (slot // PAGE < pages),
    )


def append(x: Tensor, cache: Tensor, slots: Tensor, scale: Tensor | None) -> None:
    pages, heads, page_size, dim = cache.shape
    launch(
        append_kernel, (x.shape[0], ceil_div(heads, _BLOCK_HEADS)),
        x, x.stride(), cache, cache.stride()[:3], scale, head_stride(scale),
        slots, slots.stride(0), pages,
        HEADS=heads, BLOCK_HEADS=_BLOCK_HEADS, PAGE=page_size, DIM=dim, PADDED=power_of_two(dim),
        QUANT=quant_constant(QuantScheme("static")),
    )  # fmt: skip
