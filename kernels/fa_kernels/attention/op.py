"""The custom ops that rewritten graphs call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fa_kernels.attention.dispatch import route_for_sizes
from fa_kernels.attention.reference import mask as reference_mask
from fa_kernels.attention.reference.backend import finished
from fa_kernels.attention.schedule import summary_size
from fa_kernels.attention.spec import (
    AttentionCall,
    AttentionInputs,
    empty_outputs,
    mask_kind_of,
)
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.registration import define
from fa_kernels.runtime.replay import replayed
from fa_kernels.runtime.running import run_on
from fa_kernels.runtime.target import NAMED_TARGETS, target_of


def _attention(
    *tensors: Any,
    scale: float,
    backend: str,
    query_dtype: torch.dtype,
    causal: bool = False,
    output_quant: str | None = None,
    heads_first: bool = False,
    emulate: str | None = None,
    strict: bool = False,
    softcap: float | None = None,
    by_size: bool = False,
    short_tiles: Tensor | None = None,
) -> Sequence[Tensor]:
    """`AttentionInputs` describes the tensors. ``emulate`` names a GPU that is not here.

    ``by_size``: the route was picked for symbolic sizes, and short tensors take the one that they
    would get in a static graph. ``short_tiles`` is the mask's summary for a 16-bit query.
    """
    options = scale, causal, output_quant, heads_first, softcap
    route = backend, query_dtype, emulate, strict, by_size
    return replayed(_plan_and_run, (*tensors, short_tiles), *options, *route)


def _plan_and_run(
    tensors: Sequence[Any],
    scale: float,
    causal: bool,
    output_quant: str | None,
    heads_first: bool,
    softcap: float | None,
    backend: str,
    query_dtype: torch.dtype,
    emulate: str | None,
    strict: bool,
    by_size: bool,
) -> Sequence[Tensor]:
    *tensors, short_tiles = tensors
    if tensors[1].dtype == torch.uint8:  # a packed cache
        tensors[1:3] = (x.view(torch.float8_e4m3fn) for x in tensors[1:3])
    inputs = AttentionInputs(*tensors)
    q, k, v, mask = inputs.q, inputs.k, inputs.v, inputs.mask
    batch, heads, q_len, head_dim = q.shape
    _, kv_heads, kv_len, value_dim = v.shape
    call = AttentionCall(
        target=NAMED_TARGETS[emulate] if emulate else target_of(q.device),
        dtype=q.dtype,
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        q_len=q_len,
        kv_len=kv_len,
        head_dim=head_dim,
        value_dim=value_dim,
        scale=scale,
        query_dtype=query_dtype,
        kv_dtype=k.dtype,
        causal=causal,
        bounded=inputs.bounds is not None,
        mask_kind=None if mask is None else mask_kind_of(mask.dtype, mask.shape[1:3] != (1, 1)),
        output_quant=QuantScheme.parse(output_quant) if output_quant else None,
        softcap=softcap,
        has_sinks=inputs.sinks is not None,
        is_packed=inputs.k_centre is not None,
    )
    if 0 in (batch, q_len, kv_len):
        return finished(q.new_zeros(batch, heads, q_len, value_dim), call, inputs, heads_first)
    backend, call = route_for_sizes(backend, call, by_size)
    if short_tiles is not None and not call.quantizes_query:
        inputs = inputs._replace(tiles=short_tiles)
    return run_on(backend, call, emulate, strict, lambda on: on.run(call, inputs, heads_first))


def _attention_shapes(
    *tensors: Any, output_quant: str | None = None, heads_first: bool = False, **_: Any
) -> tuple[Tensor, Tensor]:
    inputs = AttentionInputs(*tensors)
    quant = QuantScheme.parse(output_quant) if output_quant else None
    return tuple(empty_outputs(inputs.q, inputs.v.shape[3], quant, heads_first))  # type: ignore[return-value]


def _summarize_mask(mask: Tensor, rows: int, keys: int) -> tuple[Tensor, Tensor]:
    if mask.numel() == 0:
        return _summary_shapes(mask, rows, keys)
    if target_of(mask.device) is None:
        return reference_mask.summarize_mask(mask, rows, keys)
    from fa_kernels.attention.triton.mask_summary import summarize_mask

    return summarize_mask(mask, rows, keys)


def _summary_shapes(mask: Tensor, rows: int, keys: int) -> tuple[Tensor, Tensor]:
    batch, _, q_len, kv_len = mask.shape
    tiles = mask.new_empty(summary_size(batch, q_len, kv_len, rows, keys), dtype=torch.int32)
    return tiles, mask.new_empty((batch, kv_len), dtype=torch.bool)


ATTENTION = define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? k_scale, Tensor? v_scale, Tensor? bounds,"
    " Tensor? span, Tensor? mask, Tensor? tiles, Tensor? seen, Tensor? out_scale,"
    " Tensor? sinks, Tensor? k_centre, Tensor? key_groups=None, *,"
    " float scale, str backend, ScalarType query_dtype, bool causal=False,"
    " str? output_quant=None, bool heads_first=False, str? emulate=None,"
    " bool strict=False, float? softcap=None, bool by_size=False, Tensor? short_tiles=None)"
    " -> (Tensor, Tensor)",
    _attention,
    _attention_shapes,
    only_in_graphs=True,
)
SUMMARIZE_MASK = define(
    "summarize_mask(Tensor mask, int rows, int keys) -> (Tensor, Tensor)",
    _summarize_mask,
    _summary_shapes,
)
