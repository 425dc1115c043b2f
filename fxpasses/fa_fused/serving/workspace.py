"""How much scratch memory `paged_attention` may take."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import torch

from fa_fused.common import config
from fa_fused.common.checks import CACHE_DTYPES, check_choice, checked_integer
from fa_kernels.attention.dispatch import plan_scheduled
from fa_kernels.attention.schedule import SHORT_QUERY_ROWS
from fa_kernels.attention.selection import Route, auto_order, backend_for
from fa_kernels.attention.spec import KV, AttentionSpec, Epilogue, Mask, PagedInputs, Queries
from fa_kernels.common.layout import ceil_div
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.plan import Plan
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
    dtype = cache_dtype if cache_dtype.itemsize == 2 else torch.float16  # the query's
    decode = AttentionSpec(
        gpu or NAMED_TARGETS["sm90"], dtype, dtype, 1, heads, kv_heads,
        head_dim, head_dim, 1.0, Queries("dense", 1), KV("paged", cache_dtype, capacity, page_size),
        Mask(window=window),
    )  # fmt: skip

    # Splits never fall with the length, but tokens x splits is not monotonic in the tokens.
    # Ragged tokens get the most splits in the fewest sequences, for either size of row tile.
    sweeps = [(decode, [(batch, 1) for batch in range(1, max_batch + 1)])]
    if max_tokens:
        sizes = [
            (batch, tokens)
            for tokens in range(1, max_tokens + 1)
            for batch in (1, ceil_div(tokens * decode.group, SHORT_QUERY_ROWS), max_batch)
            if batch <= max_batch
        ]
        sweeps.append((dataclasses.replace(decode, queries=Queries("ragged", 1)), sizes))
    # Each of these is the most costly scheme for some shape.
    schemes = QuantScheme("tensor"), QuantScheme("group", group_size=heads * head_dim)
    return max(
        _scratch_bytes(name, spec, sizes, schemes if quantized_output else (None,))
        for kind, sizes in sweeps
        for name, spec in _routes(kind, backend)
    )


def _routes(spec: AttentionSpec, backend: str) -> Iterator[tuple[str, AttentionSpec]]:
    """A call that ``backend`` cannot serve goes to `auto`'s choice, and `triton` serves them all.

    What is installed here does not count, as the answer may be for another machine.
    """
    yield "triton", spec
    if backend == "triton":
        return
    for name in {backend, *auto_order(spec)} - {"auto", "triton"}:
        for each in (dataclasses.replace(spec, query_dtype=torch.float8_e4m3fn), spec):
            if backend_for(name, each).beyond_kernels(each) is None:
                yield name, each
                break


def _scratch_bytes(
    name: str,
    spec: AttentionSpec,
    sizes: list[tuple[int, int]],
    schemes: tuple[QuantScheme | None, ...],
) -> int:
    """``sizes`` rise. For a given count of splits, the last of them takes the most memory."""
    backend, largest = backend_for(name, spec), {}
    for batch, queries in sizes:
        sized = spec.resized(batch, queries, spec.kv.length)
        schedule = backend.largest_schedule(sized)
        largest[schedule.splits, schedule.by_length] = sized, schedule
    plans = []
    for (sized, schedule), scheme in itertools.product(largest.values(), schemes):
        route = Route(name, dataclasses.replace(sized, epilogue=Epilogue(scheme)))
        options = {"route": route, "schedule": schedule}
        # A strict plan keeps its backend, even one that has failed to build in this process.
        plans.append(Plan(plan_scheduled, _meta_inputs(sized), options, spec.target, strict=True))
    return max(plan.scratch_bytes for plan in plans)


def _meta_inputs(spec: AttentionSpec) -> PagedInputs:
    q = torch.empty(spec.tokens, spec.heads, spec.head_dim, dtype=spec.dtype, device="meta")
    cache = q.new_empty(1, spec.kv_heads, spec.kv.page_size, spec.head_dim, dtype=spec.kv.dtype)
    tables = q.new_empty(spec.batch, spec.kv.length // spec.kv.page_size, dtype=torch.int32)
    edges = tables.new_empty(spec.batch + 1) if spec.is_ragged else None
    return PagedInputs(q, cache, cache, tables, tables[:, 0], edges)
