"""How much scratch memory `paged_attention` may take."""

from __future__ import annotations

import torch

from fa_fused.common import config
from fa_fused.common.checks import CACHE_DTYPES, check_choice, checked_integer
from fa_kernels.attention.backends import auto_order, backend_for
from fa_kernels.attention.schedule import SHORT_QUERY_ROWS, ceil_div
from fa_kernels.attention.spec import AttentionCall, Paging
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.target import NAMED_TARGETS, current_target


def workspace_bytes(
    heads: int,
    kv_heads: int,
    head_dim: int,
    *,
    max_batch: int,
    max_length: int,
    max_tokens: int | None = None,
    page_size: int = 64,
    window: int | None = None,
    cache_dtype: torch.dtype = torch.float8_e4m3fn,
    quantized_output: bool = False,
    backend: str = "auto",
    target: str | None = None,
) -> int:
    """The most that one call within these limits allocates, beyond its results.

    ``max_length`` is what a row of the block tables has room for. ``max_tokens`` is for calls
    with ``cu_seqlens_q``. ``target`` names a GPU; the default is the current one, or else sm90.
    """
    heads, kv_heads = checked_integer("heads", heads), checked_integer("kv_heads", kv_heads)
    head_dim = checked_integer("head_dim", head_dim)
    page_size = checked_integer("page_size", page_size)
    max_batch = checked_integer("max_batch", max_batch)
    max_length = checked_integer("max_length", max_length)
    max_tokens = None if max_tokens is None else checked_integer("max_tokens", max_tokens)
    window = None if window is None else checked_integer("window", window)
    check_choice("cache_dtype", cache_dtype, CACHE_DTYPES)
    check_choice("quantized_output", quantized_output, (False, True))
    if heads % kv_heads:
        raise ValueError(f"{heads} query heads do not divide among {kv_heads} KV heads")
    config.checked({"target": target, "attention_backend": backend})
    if backend in ("reference", "flash"):
        raise ValueError(f"the {backend} backend has no bounded workspace over a paged cache")
    gpu = NAMED_TARGETS[target] if target else current_target()
    capacity = ceil_div(max_length, page_size) * page_size
    largest = AttentionCall(
        gpu or NAMED_TARGETS["sm90"], torch.float16, max_batch, heads, kv_heads, 1, capacity,
        head_dim, head_dim, 1.0, torch.float16, cache_dtype,
        output_quant=QuantScheme("tensor") if quantized_output else None,
        paging=Paging(page_size, max_batch, window),
    )  # fmt: skip

    # Splits never fall with the length, but tokens x splits is not monotonic in the tokens.
    # Ragged tokens get the most splits in the fewest sequences, for either size of row tile.
    calls = [largest.resized(batch, batch) for batch in range(1, max_batch + 1)]
    for tokens in range(1, (max_tokens or 0) + 1):
        short = min(ceil_div(tokens * heads // kv_heads, SHORT_QUERY_ROWS), max_batch)
        calls += [largest.resized(batch, tokens, q_len=None) for batch in {1, short, max_batch}]
    # A call that a backend cannot serve goes to `auto`'s choice, and `triton` serves them all.
    names = {"triton"} if backend == "triton" else {backend, *auto_order(largest)} - {"auto"}
    return max(backend_for(name, call).workspace_bytes(call) for name in names for call in calls)
