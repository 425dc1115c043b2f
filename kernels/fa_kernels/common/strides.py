"""Host-side helpers that turn tensors into kernel arguments."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fa_kernels.attention.spec import AttentionCall, AttentionInputs

TRITON_DTYPES = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e5m2: tl.float8e5,
    torch.int8: tl.int8,
}


def broadcast_strides(tensor: Tensor | None, rank: int) -> tuple[int, ...]:
    """Strides with 0 for each dimension of size 1, and all zeros for an absent tensor."""
    if tensor is None:
        return (0,) * rank
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return tuple([0 if size == 1 else stride for size, stride in pairs])


def vectorizable(x: Tensor) -> Tensor:
    """``x`` itself if its rows are dense and 16-byte aligned, or else a copy whose rows are."""
    *outer, inner = x.stride()
    unit = 16 // x.element_size()
    # The last test keeps offsets within one tile inside 32 bits.
    if inner == 1 and x.data_ptr() % 16 == 0 and outer[-1] < 1 << 22:
        sizes = x.shape
        if not any([stride % unit and sizes[dim] > 1 for dim, stride in enumerate(outer)]):
            return x
    return x.clone(memory_format=torch.contiguous_format)


def head_stride(scale: Tensor | None) -> int:
    """The stride of a scale that has one element for each head, or just one."""
    return 0 if scale is None or scale.numel() == 1 else scale.stride(0)


class UsedKeys(NamedTuple):
    """What tells a prologue kernel whether some query sees a key."""

    span: Tensor | None
    span_strides: tuple[int, ...]
    seen: Tensor | None
    seen_stride: int
    key_limit: int


def used_keys(call: AttentionCall, inputs: AttentionInputs) -> UsedKeys:
    span, seen, kv_len = inputs.span, inputs.seen, inputs.k.shape[2]
    limit = min(inputs.q.shape[2], kv_len) if call.causal else kv_len
    return UsedKeys(span, broadcast_strides(span, 2), seen, broadcast_strides(seen, 2)[0], limit)
