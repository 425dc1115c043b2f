"""The custom ops that attend over a paged cache. `fa_fused.serving` checks their arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fa_kernels.attention.dispatch import plan_attention, route_of_node
from fa_kernels.attention.selection import Policy, Route, select
from fa_kernels.attention.spec import (
    KV,
    AttentionSpec,
    Epilogue,
    Mask,
    PagedInputs,
    Queries,
    Size,
    empty_outputs,
)
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime import dry_run
from fa_kernels.runtime.buffer import Buffer, Operand
from fa_kernels.runtime.execute import execute
from fa_kernels.runtime.log import warn_once
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.registration import define
from fa_kernels.runtime.target import NAMED_TARGETS, Target, target_of

_TENSORS = (
    "Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_tables, Tensor seq_lens,"
    " Tensor? cu_seqlens_q, Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, Tensor? sinks"
)
_OPTIONS = "float? scale=None, int? window=None, float? softcap=None, str backend='auto'"


def describe_paged(
    inputs: PagedInputs,
    target: Target | None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    quant: QuantScheme | None = None,
    known: Callable[[Any], Size] = int,
) -> AttentionSpec:
    """``known`` turns a size into an int, or into None where it has to stay symbolic."""
    q, k, v = inputs[:3]
    (heads, head_dim), (kv_heads, page_size, value_dim) = (map(int, x.shape[1:]) for x in (q, v))
    batch, width = inputs.block_tables.shape
    is_ragged, steps = inputs.cu_seqlens_q is not None, list(zip(k.shape, k.stride(), strict=True))
    offsets = [*(step * k.dtype.itemsize for step in k.stride()[:3]), _start(k), _start(v)]
    is_aligned = all(offset % 16 == 0 for offset in offsets)
    kv = KV(
        "paged", k.dtype, known(width * page_size), page_size,
        is_regular=is_aligned and k.stride() == v.stride() and 0 not in k.stride(),
        is_huge=(known(sum((size - 1) * step for size, step in steps)) or 0) >= 1 << 31,
        has_row_strides=all(size == 1 or step % head_dim == 0 for size, step in steps[:3]),
    )  # fmt: skip
    return AttentionSpec(
        target, q.dtype, q.dtype, known(batch), heads, kv_heads, head_dim, value_dim,
        head_dim**-0.5 if scale is None else scale,
        Queries("ragged", known(q.shape[0])) if is_ragged else Queries("dense", 1), kv,
        Mask(window=window), Epilogue(quant), softcap, has_sinks=inputs.sinks is not None,
    )  # fmt: skip


def _start(cache: Operand) -> int:
    """In bytes. Memory from DLPack may start anywhere, but a fake tensor has only its offset."""
    is_real = type(cache) in (Tensor, Buffer)
    return cache.data_ptr() if is_real else cache.storage_offset() * cache.dtype.itemsize


def eager_route(spec: AttentionSpec, backend: str) -> Route:
    """The route of a call that the passes have not rewritten."""
    return select(spec, Policy(attention_backend=backend), is_fp8_already=spec.has_fp8_kv)


def _route(
    inputs: PagedInputs,
    here: Target | None,
    backend: str = "auto",
    query_dtype: torch.dtype | None = None,
    output_quant: str | None = None,
    emulate: str | None = None,
    by_size: bool = False,
    **options: Any,
) -> Route:
    """Only a node that the passes have routed has a ``query_dtype``."""
    quant = Epilogue.of_node(output_quant).quant
    spec = describe_paged(
        inputs, NAMED_TARGETS[emulate] if emulate else here, quant=quant, **options
    )
    if query_dtype:
        return route_of_node(spec, backend, query_dtype, by_size)
    route = eager_route(spec, backend)
    if route.fallbacks and (here or backend != "auto"):
        last_resort = () if route.backend else ("it runs through the slow reference backend",)
        warn_once("paged_attention: " + "; ".join(route.fallbacks + last_resort))
    return route


def _plan(plan: Plan, *buffers: Buffer | None, **options: Any) -> tuple[Buffer, ...]:
    inputs = PagedInputs(*buffers)
    route = _route(inputs, plan.target, **options)
    return plan_attention(plan, route, inputs, options.get("emulate"))[:2]


def attend_paged(*tensors: Any, strict: bool = False, **options: Any) -> tuple[Tensor, ...]:
    """Takes `PagedInputs`, unchecked. Returns the output and its scales."""
    if dry_run.current.get() is None:
        return execute(_plan, *tensors, strict=strict, **options)
    inputs = PagedInputs(*tensors)
    route = _route(inputs, target_of(inputs.q.device), **options)
    backend = "reference" if options.get("emulate") else route.backend or "reference"
    kind = backend, route.spec.resized(None, None, None)
    dry_run.note(inputs, kind, (Route(backend, route.spec), inputs))
    out, scales = _shapes(*tensors, **options)
    return out.zero_(), scales.fill_(1)


def _shapes(*tensors: Any, output_quant: str | None = None, **_: Any) -> tuple[Tensor, ...]:
    q, v_cache = tensors[0], tensors[2]
    return empty_outputs(q.new_empty, q, v_cache.shape[3], Epilogue.of_node(output_quant))[:2]


PAGED_ATTENTION = define(
    f"paged_attention({_TENSORS}, *, {_OPTIONS}, str layer='') -> Tensor",
    lambda *tensors, layer="", **options: attend_paged(*tensors, **options)[0],
    lambda *tensors, **_: _shapes(*tensors)[0],
)
# What the passes turn it into, once they have picked a route.
ROUTED_PAGED_ATTENTION = define(
    f"routed_paged_attention({_TENSORS}, Tensor? out_scale, *, {_OPTIONS}, ScalarType query_dtype,"
    " str? output_quant=None, str? emulate=None, bool strict=False, bool by_size=False)"
    " -> (Tensor, Tensor)",
    attend_paged,
    _shapes,
    only_in_graphs=True,
)
