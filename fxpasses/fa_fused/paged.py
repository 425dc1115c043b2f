"""The public functions over a paged cache: argument checks, then the custom ops."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fa_fused.checks import MODEL_DTYPES, Scale, check_tensor, checked_scale
from fa_fused.config import ATTENTION_BACKENDS
from fa_kernels.heads_ops import APPEND_TO_CACHE, APPEND_TO_CACHES
from fa_kernels.paged_ops import PAGED_ATTENTION
from fa_kernels.scheme import FP8_DTYPES

_INDEX_DTYPES = (torch.int32, torch.int64)


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> None:
    """Stores ``k / k_scale`` and ``v / v_scale``, each ``[tokens, kv_heads, dim]``, in place.

    ``slots[i] = page * page_size + offset``. A slot outside the cache, such as -1, writes nothing.
    """
    _check_caches(k_cache, v_cache)
    device, kv_heads = k_cache.device, k_cache.shape[1]
    check_tensor("slots", slots, _INDEX_DTYPES, (None,), device)
    check_tensor("k", k, MODEL_DTYPES, (slots.shape[0], kv_heads, k_cache.shape[3]), device)
    check_tensor("v", v, MODEL_DTYPES, (slots.shape[0], kv_heads, v_cache.shape[3]), device)
    k_scale = checked_scale("k_scale", k_scale, kv_heads, device)
    v_scale = checked_scale("v_scale", v_scale, kv_heads, device)
    if torch.compiler.is_compiling():
        APPEND_TO_CACHE(k, k_cache, slots, k_scale)
        APPEND_TO_CACHE(v, v_cache, slots, v_scale)
    else:
        APPEND_TO_CACHES(k, v, k_cache, v_cache, slots, k_scale, v_scale)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    scale: float | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Causal attention of ``q``, ``[tokens, heads, dim]``, over a paged cache. For inference.

    The queries are the last tokens of their sequence, and ``seq_lens`` counts them too. There is
    one for each sequence, unless ``cu_seqlens_q`` gives their running count. ``window`` counts
    the current token. ``q_scale`` is used only if the query is quantized.
    """
    _check_caches(k_cache, v_cache)
    device, kv_heads = k_cache.device, k_cache.shape[1]
    check_tensor("block_tables", block_tables, _INDEX_DTYPES, (None, None), device)
    batch = block_tables.shape[0]
    check_tensor("seq_lens", seq_lens, _INDEX_DTYPES, (batch,), device)
    if cu_seqlens_q is not None:
        check_tensor("cu_seqlens_q", cu_seqlens_q, _INDEX_DTYPES, (batch + 1,), device)
    tokens = batch if cu_seqlens_q is None else None
    q_dtypes = MODEL_DTYPES if k_cache.dtype in FP8_DTYPES else (k_cache.dtype,)
    check_tensor("q", q, q_dtypes, (tokens, None, k_cache.shape[3]), device)
    heads = q.shape[1]
    if heads == 0 or heads % kv_heads:
        raise ValueError(f"{heads} query heads do not divide among {kv_heads} KV heads")
    if sinks is not None:
        check_tensor("sinks", sinks, MODEL_DTYPES, (heads,), device)
    if window is not None and not (isinstance(window, int) and window > 0):
        raise ValueError(f"window must be a positive integer or None, not {window!r}")
    for name, number in (("scale", scale), ("softcap", softcap)):
        if number is not None and (isinstance(number, Tensor) or not 0 < number < math.inf):
            raise ValueError(f"{name} must be a positive, finite number or None, not {number!r}")
    if backend not in ATTENTION_BACKENDS:
        raise ValueError(f"invalid backend {backend!r}; valid: {', '.join(ATTENTION_BACKENDS)}")
    return PAGED_ATTENTION(
        q,
        k_cache,
        v_cache,
        block_tables,
        seq_lens,
        cu_seqlens_q,
        checked_scale("q_scale", q_scale, heads, device),
        checked_scale("k_scale", k_scale, kv_heads, device),
        checked_scale("v_scale", v_scale, kv_heads, device),
        None if sinks is None else sinks.float(),
        scale=scale,
        window=window,
        softcap=softcap,
        backend=backend,
    )


def _check_caches(k_cache: Tensor, v_cache: Tensor) -> None:
    check_tensor("k_cache", k_cache, (*FP8_DTYPES, *MODEL_DTYPES), (None,) * 4, None)
    check_tensor("v_cache", v_cache, (k_cache.dtype,), (*k_cache.shape[:3], None), k_cache.device)
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if cache.numel() == 0:
            raise ValueError(f"{name} is empty: its shape is {list(cache.shape)}")
        if cache.stride(3) != 1:
            raise ValueError(f"{name} must have stride 1 along its last dimension")
