"""The public functions over a paged cache: argument checks, then the custom ops."""

from __future__ import annotations

import sys

import torch
from torch import Tensor

from fa_fused.common.checks import (
    CACHE_DTYPES,
    MODEL_DTYPES,
    Scale,
    check_choice,
    check_tensor,
    checked_integer,
    checked_number,
    checked_scale,
)
from fa_fused.common.config import ATTENTION_BACKENDS
from fa_kernels.attention.paged_op import PAGED_ATTENTION
from fa_kernels.kv_cache.op import APPEND_TO_CACHE, APPEND_TO_CACHES
from fa_kernels.quant.scheme import FP8_DTYPES
from fa_kernels.runtime.log import warn_once

_INDEX_DTYPES = (torch.int32, torch.int64)
_NUMBER = "a positive number that is finite"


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
    _check_caches(k_cache, v_cache, is_written=True)
    device, kv_heads = k_cache.device, k_cache.shape[1]
    check_tensor("slots", slots, _INDEX_DTYPES, (None,), device)
    check_tensor("k", k, MODEL_DTYPES, (slots.shape[0], kv_heads, k_cache.shape[3]), device)
    check_tensor("v", v, MODEL_DTYPES, (slots.shape[0], kv_heads, v_cache.shape[3]), device)
    k_scale = checked_scale("k_scale", k_scale, kv_heads, device)
    v_scale = checked_scale("v_scale", v_scale, kv_heads, device)
    if (k_scale is None or v_scale is None) and k_cache.dtype in FP8_DTYPES:
        _warn_of_missing_scales()
    if torch.compiler.is_compiling():
        APPEND_TO_CACHE(k, k_cache, slots, k_scale)
        APPEND_TO_CACHE(v, v_cache, slots, v_scale)
    elif torch.is_grad_enabled() and _need_gradients(k, v, k_scale, v_scale):
        with torch.no_grad():  # or the caches would keep every step's autograd graph alive
            APPEND_TO_CACHES(k, v, k_cache, v_cache, slots, k_scale, v_scale)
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
    if window is not None:
        window = checked_integer("window", window, wanted="a positive integer or None")
        if window > sys.maxsize:  # the op takes 64 bits, and no sequence is that long
            window = None
    scale = None if scale is None else checked_number("scale", scale, _NUMBER)
    softcap = None if softcap is None else checked_number("softcap", softcap, _NUMBER)
    check_choice("backend", backend, ATTENTION_BACKENDS)
    q_scale = checked_scale("q_scale", q_scale, heads, device)
    k_scale = checked_scale("k_scale", k_scale, kv_heads, device)
    v_scale = checked_scale("v_scale", v_scale, kv_heads, device)
    if (k_scale is None or v_scale is None) and k_cache.dtype in FP8_DTYPES:
        _warn_of_missing_scales()
    return PAGED_ATTENTION(
        q,
        k_cache,
        v_cache,
        block_tables,
        seq_lens,
        cu_seqlens_q,
        q_scale,
        k_scale,
        v_scale,
        None if sinks is None else sinks.float(),
        scale=scale,
        window=window,
        softcap=softcap,
        backend=backend,
    )


@torch.compiler.assume_constant_result  # Dynamo calls it while tracing, and breaks no graph
def _warn_of_missing_scales() -> None:
    warn_once(
        "an FP8 cache was given without k_scale or v_scale, so that scale is 1: large values"
        " saturate and small ones vanish. Pass the largest value to expect, over 448, or 1.0."
    )


def _check_caches(k_cache: Tensor, v_cache: Tensor, is_written: bool = False) -> None:
    check_tensor("k_cache", k_cache, CACHE_DTYPES, (None,) * 4, None)
    check_tensor("v_cache", v_cache, (k_cache.dtype,), (*k_cache.shape[:3], None), k_cache.device)
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if cache.numel() == 0:
            raise ValueError(f"{name} is empty: its shape is {list(cache.shape)}")
        strides = cache.stride()
        if strides[3] != 1:
            raise ValueError(f"{name} must have stride 1 along its last dimension")
        if is_written and strides[0] * strides[1] * strides[2] == 0 and _is_expanded(cache):
            raise ValueError(f"{name} is an expanded view, so its slots share memory")


def _need_gradients(*tensors: Tensor | None) -> bool:
    return any([tensor is not None and tensor.requires_grad for tensor in tensors])


def _is_expanded(cache: Tensor) -> bool:
    return any(cache.stride(dim) == 0 and cache.shape[dim] > 1 for dim in range(3))
