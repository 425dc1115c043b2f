"""The custom ops that attend over a paged cache. `fa_fused.serving` checks their arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fa_kernels.attention.dispatch import Policy, Route, backend_for_sizes, select
from fa_kernels.attention.spec import AttentionCall, PagedInputs, Paging, empty_paged_outputs
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime import dry_run as rehearsal
from fa_kernels.runtime.log import warn_once
from fa_kernels.runtime.registration import define
from fa_kernels.runtime.replay import replayed
from fa_kernels.runtime.running import run_on
from fa_kernels.runtime.target import NAMED_TARGETS, Target, target_of

_TENSORS = (
    "Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_tables, Tensor seq_lens,"
    " Tensor? cu_seqlens_q, Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, Tensor? sinks"
)
_OPTIONS = "float? scale=None, int? window=None, float? softcap=None, str backend='auto'"


def describe_paged(
    inputs: PagedInputs,
    target: Target | None,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    query_dtype: torch.dtype | None = None,
    quant: QuantScheme | None = None,
    known: Callable[[Any], int | None] = int,
) -> AttentionCall:
    """``known`` turns a size into an int, or into None where it has to stay symbolic."""
    tokens, heads, head_dim = inputs.q.shape
    _, kv_heads, page_size, value_dim = inputs.v_cache.shape
    batch, width = inputs.block_tables.shape
    return AttentionCall(
        target=target,
        dtype=inputs.q.dtype,
        batch=known(batch),
        heads=int(heads),
        kv_heads=int(kv_heads),
        q_len=1 if inputs.cu_seqlens_q is None else None,
        kv_len=known(width * page_size),
        head_dim=int(head_dim),
        value_dim=int(value_dim),
        scale=int(head_dim) ** -0.5 if scale is None else scale,
        query_dtype=query_dtype or inputs.q.dtype,
        kv_dtype=inputs.k_cache.dtype,
        output_quant=quant,
        softcap=softcap,
        has_sinks=inputs.sinks is not None,
        paging=Paging(
            int(page_size),
            known(tokens),
            window,
            is_regular=_is_regular(inputs.k_cache, inputs.v_cache),
            is_huge=(known(_last_offset(inputs.k_cache)) or 0) >= 1 << 31,
            has_row_strides=_has_row_strides(inputs.k_cache),
        ),
    )


def _is_regular(k_cache: Tensor, v_cache: Tensor) -> bool:
    steps = [step * k_cache.element_size() for step in k_cache.stride()[:3]]
    is_aligned = all(step % 16 == 0 for step in (*steps, _start(k_cache), _start(v_cache)))
    return is_aligned and k_cache.stride() == v_cache.stride() and 0 not in k_cache.stride()


def _start(cache: Tensor) -> int:
    """In bytes. Memory from DLPack may start anywhere, but a fake tensor has only its offset."""
    offset: Any = cache.storage_offset()
    return cache.data_ptr() if type(cache) is Tensor else offset * cache.element_size()


def _has_row_strides(cache: Tensor) -> bool:
    steps = zip(cache.shape[:3], cache.stride()[:3], strict=True)
    return all(size == 1 or step % cache.shape[3] == 0 for size, step in steps)


def _last_offset(cache: Tensor) -> int:
    return sum((size - 1) * step for size, step in zip(cache.shape, cache.stride(), strict=True))


def eager_route(call: AttentionCall, backend: str) -> Route:
    """The route of a call that the passes have not rewritten."""
    return select(call, Policy(attention_backend=backend), consents=call.has_fp8_cache)


def _select_and_run(
    tensors: Sequence[Any],
    scale: float | None,
    window: int | None,
    softcap: float | None,
    backend: str,
) -> Sequence[Tensor]:
    inputs = PagedInputs(*tensors)
    call = describe_paged(inputs, target_of(inputs.q.device), scale, window, softcap)
    route = eager_route(call, backend)
    if route.fallbacks and (inputs.q.is_cuda or backend != "auto"):
        last_resort = () if route.backend else ("it runs through the slow reference backend",)
        warn_once("paged_attention: " + "; ".join(route.fallbacks + last_resort))
    routed = route.backend or "reference", route.call.query_dtype
    return _run(inputs, scale, window, softcap, *routed, None, None, False, False)


def _run(
    tensors: Sequence[Any],
    scale: float | None,
    window: int | None,
    softcap: float | None,
    backend: str,
    query_dtype: torch.dtype,
    output_quant: str | None,
    emulate: str | None,
    strict: bool,
    by_size: bool,
) -> Sequence[Tensor]:
    """``by_size``: the backend was picked for symbolic sizes, and may give some to ``triton``."""
    inputs = PagedInputs(*tensors)
    target = NAMED_TARGETS[emulate] if emulate else target_of(inputs.q.device)
    quant = QuantScheme.parse(output_quant) if output_quant else None
    call = describe_paged(inputs, target, scale, window, softcap, query_dtype, quant)
    if inputs.q.numel() == 0 or inputs.block_tables.numel() == 0 or call.beyond_limits():
        backend = "reference"
    elif not emulate:
        backend = backend_for_sizes(backend, call, must_profit=by_size)
    if rehearsed := rehearsal.current.get():
        seen = rehearsal.Attention("reference" if emulate else backend, call, inputs)
        rehearsed.note(inputs, seen.backend, call.resized(None, None, kv_len=None), call=seen)
        out, scales = empty_paged_outputs(inputs.q, call.value_dim, quant)
        return out.zero_(), scales.fill_(1)
    return run_on(backend, call, emulate, strict, lambda on: on.run_paged(call, inputs))


def _launched(
    run: Callable[..., Sequence[Tensor]], tensors: Sequence[Any], *options: Any
) -> Sequence[Tensor]:
    return run(tensors, *options) if rehearsal.current.get() else replayed(run, tensors, *options)


def _paged_attention(
    *tensors: Any,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    backend: str = "auto",
    layer: str = "",
) -> Tensor:
    return _launched(_select_and_run, tensors, scale, window, softcap, backend)[0]


def _routed_paged_attention(
    *tensors: Any,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    backend: str = "auto",
    query_dtype: torch.dtype,
    output_quant: str | None = None,
    emulate: str | None = None,
    strict: bool = False,
    by_size: bool = False,
) -> Sequence[Tensor]:
    route = backend, query_dtype, output_quant, emulate, strict, by_size
    return _launched(_run, tensors, scale, window, softcap, *route)


def _routed_shapes(*tensors: Any, output_quant: str | None = None, **_: Any) -> Sequence[Tensor]:
    quant = QuantScheme.parse(output_quant) if output_quant else None
    return tuple(empty_paged_outputs(tensors[0], tensors[2].shape[3], quant))


PAGED_ATTENTION = define(
    f"paged_attention({_TENSORS}, *, {_OPTIONS}, str layer='') -> Tensor",
    _paged_attention,
    lambda *tensors, **_: _routed_shapes(*tensors)[0],
)
# What the passes turn it into, once they have picked a route.
ROUTED_PAGED_ATTENTION = define(
    f"routed_paged_attention({_TENSORS}, Tensor? out_scale, *, {_OPTIONS}, ScalarType query_dtype,"
    " str? output_quant=None, str? emulate=None, bool strict=False, bool by_size=False)"
    " -> (Tensor, Tensor)",
    _routed_paged_attention,
    _routed_shapes,
    only_in_graphs=True,
)
