"""The custom ops over a paged cache. `fa_fused.paged` checks their arguments."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fa_kernels.backends.triton import can_run_triton
from fa_kernels.call import AttentionCall, PagedInputs, Paging, empty_paged_outputs
from fa_kernels.reference import paged as reference
from fa_kernels.replay import replayed
from fa_kernels.running import run_on
from fa_kernels.scheme import FP8_DTYPES, QuantScheme
from fa_kernels.selection import Policy, Route, select
from fa_kernels.target import NAMED_TARGETS, Target, target_of

_library = torch.library.Library("fa_fused", "FRAGMENT")

_TENSORS = (
    "Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_tables, Tensor seq_lens,"
    " Tensor? cu_seqlens_q, Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, Tensor? sinks"
)
_OPTIONS = "float? scale=None, int? window=None, float? softcap=None, str backend='auto'"
_KEEP_STRIDE_ORDER = (torch.Tag.needs_fixed_stride_order,)

_library.define(
    f"paged_attention({_TENSORS}, *, {_OPTIONS}, str layer='') -> Tensor", tags=_KEEP_STRIDE_ORDER
)
# What the passes turn it into, once they have picked a route.
_library.define(
    f"routed_paged_attention({_TENSORS}, Tensor? out_scale, *, {_OPTIONS}, ScalarType query_dtype,"
    " str? output_quant=None, str? emulate=None, bool strict=False) -> (Tensor, Tensor)",
    tags=_KEEP_STRIDE_ORDER,
)
# One cache a call. If an op writes two views of one buffer, Inductor copies the second, and
# torch 2.11 copies it from the wrong offset.
_library.define(
    "append_to_cache(Tensor x, Tensor(a!) cache, Tensor slots, Tensor? scale) -> ()",
    tags=_KEEP_STRIDE_ORDER,
)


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
        paging=Paging(int(page_size), known(tokens), window, softcap),
    )


def eager_route(call: AttentionCall, backend: str) -> Route:
    """The route of a call that the passes have not rewritten."""
    return select(call, Policy(attention_backend=backend), consents=call.has_fp8_cache)


@functools.cache
def _warn_once(reasons: tuple[str, ...]) -> None:
    logging.getLogger("fa_fused").warning("fa_fused: paged_attention: %s", "; ".join(reasons))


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
        _warn_once(route.fallbacks + last_resort)
    routed = route.backend or "reference", route.call.query_dtype
    return _run(inputs, scale, window, softcap, *routed, None, None, False)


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
) -> Sequence[Tensor]:
    inputs = PagedInputs(*tensors)
    target = NAMED_TARGETS[emulate] if emulate else target_of(inputs.q.device)
    quant = QuantScheme.parse(output_quant) if output_quant else None
    call = describe_paged(inputs, target, scale, window, softcap, query_dtype, quant)
    if inputs.q.numel() == 0 or inputs.block_tables.numel() == 0:
        backend = "reference"
    return run_on(backend, call, emulate, strict, lambda on: on.run_paged(call, inputs))


def _paged_attention(
    *tensors: Any,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    backend: str = "auto",
    layer: str = "",
) -> Tensor:
    return replayed(_select_and_run, tensors, scale, window, softcap, backend)[0]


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
) -> Sequence[Tensor]:
    route = backend, query_dtype, output_quant, emulate, strict
    return replayed(_run, tensors, scale, window, softcap, *route)


def _routed_shapes(*tensors: Any, output_quant: str | None = None, **_: Any) -> Sequence[Tensor]:
    quant = QuantScheme.parse(output_quant) if output_quant else None
    return tuple(empty_paged_outputs(tensors[0], tensors[2].shape[3], quant))


def _append_to_cache(x: Tensor, cache: Tensor, slots: Tensor, scale: Tensor | None) -> None:
    if x.numel() == 0:
        return
    target = target_of(x.device)
    if target and can_run_triton(target) and (target.has_fp8 or cache.dtype not in FP8_DTYPES):
        replayed(_append_by_triton, (x, cache, slots, scale))
    else:
        reference.append(x, cache, slots, scale)


def _append_by_triton(tensors: Sequence[Any]) -> Sequence[Tensor]:
    from fa_kernels.triton.append import append

    append(*tensors)
    return ()


for _name, _kernel, _shapes in (
    ("paged_attention", _paged_attention, lambda *tensors, **_: _routed_shapes(*tensors)[0]),
    ("routed_paged_attention", _routed_paged_attention, _routed_shapes),
    ("append_to_cache", _append_to_cache, lambda *_: None),
):
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fa_fused::{_name}", _shapes, lib=_library)

PAGED_ATTENTION = torch.ops.fa_fused.paged_attention.default
ROUTED_PAGED_ATTENTION = torch.ops.fa_fused.routed_paged_attention.default
APPEND_TO_CACHE = torch.ops.fa_fused.append_to_cache.default
