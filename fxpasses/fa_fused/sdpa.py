"""`scaled_dot_product_attention`: argument checks, then the custom op on 4-D tensors."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

# Bound now, as a program may put our function in its place.
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

from fa_fused.common.checks import MODEL_DTYPES, check_choice, check_tensor
from fa_fused.common.config import QK_FORMATS
from fa_kernels.attention.sdpa_op import SDPA
from fa_kernels.runtime.log import warn_once

_DTYPES = (*MODEL_DTYPES, torch.float64)


def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    qk_format: str = "fp8",
    return_lse: bool = False,
) -> Any:
    """As torch's function of this name, in 8 bits wherever a kernel supports the call.

    With ``return_lse`` it also returns each query's log-sum-exp of its logits: fp32, natural log,
    shaped like ``q`` without its last dimension, and -inf for a query that sees no key.
    """
    check_choice("qk_format", qk_format, QK_FORMATS)
    check_tensor("q", q, _DTYPES)
    check_tensor("k", k, _DTYPES, None, q.device)
    check_tensor("v", v, _DTYPES, None, q.device)
    if attn_mask is not None:
        check_tensor("attn_mask", attn_mask, (torch.bool, *_DTYPES), None, q.device)
    if reason := _left_to_torch(dropout_p, q, k, v, attn_mask):
        if return_lse:
            raise ValueError(f"return_lse is not supported when {reason}")
        _warn_of_torch(reason)
        return torch_sdpa(
            q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )

    if torch.is_autocast_enabled(q.device.type):
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
        attn_mask = None if attn_mask is None else _autocast(attn_mask)
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}")
    q, k, v = _broadcast(q, k, v, enable_gqa)
    rows = q.shape[:-1]
    if attn_mask is not None:
        attn_mask = _checked_mask(attn_mask, (*rows, k.shape[-2]))
        if is_causal and attn_mask.dtype != torch.bool:
            is_later = q.new_ones(rows[-1], k.shape[-2], dtype=torch.bool).triu(1)
            attn_mask, is_causal = attn_mask.masked_fill(is_later, -math.inf), False
    out, lse = SDPA(
        _as_4d(q),
        _as_4d(k),
        _as_4d(v),
        attn_mask,
        is_causal=is_causal,
        scale=scale,
        qk_format=qk_format,
        returns_lse=return_lse,
    )
    if len(rows) != 3:
        out, lse = out.reshape(*rows, v.shape[-1]), lse.view(rows) if return_lse else lse
    return (out, lse) if return_lse else out


def _left_to_torch(dropout_p: float, *tensors: Tensor | None) -> str | None:
    given = [x for x in tensors if x is not None]
    if dropout_p:
        return "dropout is on"
    if torch.is_grad_enabled() and any([x.requires_grad for x in given]):
        return "gradients are needed; use torch.no_grad()"
    return "a tensor is nested" if any([x.is_nested for x in given]) else None


@torch.compiler.assume_constant_result  # Dynamo calls it while tracing, and breaks no graph
def _warn_of_torch(reason: str) -> None:
    warn_once(f"scaled_dot_product_attention runs torch's own, as {reason}")


def _autocast(x: Tensor) -> Tensor:
    return x.to(torch.get_autocast_dtype(x.device.type)) if x.dtype in MODEL_DTYPES else x


def _broadcast(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, ...]:
    """With one rank and the same leading sizes. K and V may keep fewer heads than the query."""
    q_shape, k_shape, v_shape = shapes = [tuple(x.shape) for x in (q, k, v)]
    if min(map(len, shapes)) < 2 or q_shape[-1] != k_shape[-1] or k_shape[-2] != v_shape[-2]:
        raise ValueError(
            "q, k and v must be [..., queries, d], [..., keys, d] and [..., keys, any size], not"
            f" {_shapes(q, k, v)}"
        )
    if q_shape[:-2] == k_shape[:-2] == v_shape[:-2]:
        return q, k, v
    q_heads, k_heads, v_heads = [shape[-3] if len(shape) > 2 else 1 for shape in shapes]
    kv_heads = max(k_heads, v_heads)
    heads = kv_heads if q_heads == 1 else q_heads
    if kv_heads not in (1, heads) and not enable_gqa:
        raise ValueError(f"q has {heads} heads, and k and v {kv_heads}; pass enable_gqa=True")
    if kv_heads == 0 or heads % kv_heads or min(k_heads, v_heads) not in (1, kv_heads):
        raise ValueError(f"{heads} query heads do not divide among those of {_shapes(k, v)}")
    batch = q_shape[:-3]
    if q_shape[:-2] == (*batch, heads) and k_shape[:-2] == v_shape[:-2] == (*batch, kv_heads):
        return q, k, v  # expanding would take the host longer than all these checks
    batch = torch.broadcast_shapes(batch, k_shape[:-3], v_shape[:-3])
    k, v = [x.expand(*batch, kv_heads, -1, -1) for x in (k, v)]
    return q.expand(*batch, heads, -1, -1), k, v


def _shapes(*tensors: Tensor) -> str:
    return " and ".join([str(list(x.shape)) for x in tensors])


def _checked_mask(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    """4-D. Its dimensions of size 1 stay so, where the batch has one dimension."""
    sizes = (1,) * (len(scores) - mask.dim()) + mask.shape
    if len(sizes) > len(scores) or any([sizes[i] not in (1, n) for i, n in enumerate(scores)]):
        raise ValueError(f"attn_mask must broadcast to {list(scores)}, not {list(mask.shape)}")
    mask = mask.view(sizes)
    if math.prod(sizes[:-3]) != 1:
        mask = mask.expand(*scores[:-3], -1, -1, -1)
    return _as_4d(mask)


def _as_4d(x: Tensor) -> Tensor:
    if x.dim() == 4:
        return x
    return x.flatten(0, -4) if x.dim() > 4 else x[(None,) * (4 - x.dim())]
