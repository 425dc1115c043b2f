"""The light pass that quantizes attention output whose scale spans several heads.

The input is ``[batch, tokens, heads, dim]`` with any outer strides, and the codes are dense in
that order. A program holds whole groups (a token is one group) in registers between their amax
and their cast, so the input is read once. A per-tensor scale takes an amax pass first.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa_kernels.plan import AMAX_PROGRAMS, ceil_div, power_of_two
from fa_kernels.replay import launch
from fa_kernels.scheme import QuantScheme
from fa_kernels.triton.arguments import broadcast_strides
from fa_kernels.triton.quant_steps import dynamic_scale, magnitude_bits, quant_constant, scaled


@triton.jit
def _load_groups(
    x, strides, tokens, groups, group_count,
    HEADS: tl.constexpr, DIM: tl.constexpr, GROUP: tl.constexpr, PADDED: tl.constexpr,
    DENSE: tl.constexpr,
):  # fmt: skip
    within = tl.arange(0, PADDED)[None, :]
    valid = (groups[:, None] < group_count) & (within < GROUP)
    dense_offsets = groups[:, None] * GROUP + within
    if DENSE:
        offsets = dense_offsets
    else:
        PER_TOKEN: tl.constexpr = HEADS * DIM // GROUP
        token = groups[:, None] // PER_TOKEN
        column = groups[:, None] % PER_TOKEN * GROUP + within
        offsets = token // tokens * strides[0] + token % tokens * strides[1]
        offsets = offsets + column // DIM * strides[2] + column % DIM * strides[3]
    return tl.load(x + offsets, mask=valid, other=0.0).to(tl.float32), dense_offsets, valid


@triton.jit(do_not_specialize=["tokens", "group_count"])
def amax_kernel(
    x, strides, tokens, group_count, partial_amax,
    HEADS: tl.constexpr, DIM: tl.constexpr, GROUP: tl.constexpr, PADDED: tl.constexpr,
    DENSE: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    largest = tl.zeros((GROUPS, PADDED), tl.int32)
    for block in range(tl.program_id(0), tl.cdiv(group_count, GROUPS), tl.num_programs(0)):
        groups = tl.cast(block, tl.int64) * GROUPS + tl.arange(0, GROUPS)
        values, _, _ = _load_groups(
            x, strides, tokens, groups, group_count, HEADS, DIM, GROUP, PADDED, DENSE
        )
        largest = tl.maximum(largest, magnitude_bits(values))
    tl.store(partial_amax + tl.program_id(0), tl.max(tl.max(largest, 1), 0))


@triton.jit(do_not_specialize=["tokens", "group_count", "partial_count"])
def quant_kernel(
    x, strides, tokens, group_count, codes, scales, static_scale, partial_amax, partial_count,
    HEADS: tl.constexpr, DIM: tl.constexpr, GROUP: tl.constexpr, PADDED: tl.constexpr,
    DENSE: tl.constexpr, GROUPS: tl.constexpr, QUANT: tl.constexpr, PARTIALS: tl.constexpr,
):  # fmt: skip
    groups = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    values, offsets, valid = _load_groups(
        x, strides, tokens, groups, group_count, HEADS, DIM, GROUP, PADDED, DENSE
    )
    if QUANT.static:
        values = scaled(values, tl.load(static_scale).to(tl.float32), QUANT)
    elif partial_amax is not None:
        parts = tl.arange(0, PARTIALS)
        amax = tl.max(tl.load(partial_amax + parts, mask=parts < partial_count, other=0), 0)
        scale = dynamic_scale(amax, QUANT)
        tl.store(scales, scale, mask=tl.program_id(0) == 0)
        values = scaled(values, scale, QUANT)
    else:
        scale = dynamic_scale(tl.max(magnitude_bits(values), 1), QUANT)
        tl.store(scales + groups, scale, mask=groups < group_count)
        values = scaled(values, scale[:, None], QUANT)
    tl.store(codes + offsets, values.to(codes.dtype.element_ty), mask=valid)


def quantize_into(
    codes: Tensor, scales: Tensor, x: Tensor, scheme: QuantScheme, static_scale: Tensor | None
) -> None:
    _, tokens, heads, dim = x.shape
    group = heads * dim if scheme.granularity == "token" else scheme.group_size or dim
    group_count = x.numel() // group
    padded = power_of_two(group)
    groups = max(1, 4096 // padded)
    blocks = ceil_div(group_count, groups)
    dense = x.is_contiguous()
    source = (x, broadcast_strides(None if dense else x, 4), tokens, group_count)
    shape = {
        "HEADS": heads, "DIM": dim, "GROUP": group, "PADDED": padded, "DENSE": dense,
        "GROUPS": groups, "num_warps": min(max(padded // 1024, 4), 16),
    }  # fmt: skip
    partial_amax, partial_count = None, min(blocks, AMAX_PROGRAMS)
    if scheme.granularity == "tensor":
        partial_amax = x.new_empty(partial_count, dtype=torch.int32)
        launch(amax_kernel, (partial_count,), *source, partial_amax, **shape)
    launch(
        quant_kernel, (blocks,),
        *source, codes, None if scheme.is_static else scales, static_scale, partial_amax,
        partial_count, QUANT=quant_constant(scheme), PARTIALS=AMAX_PROGRAMS, **shape,
    )  # fmt: skip
