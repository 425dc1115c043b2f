"""The attention node of a rewritten graph, over dense K and V or an FP8 cache."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from fa_kernels.attention.dispatch import plan_attention, route_of_node
from fa_kernels.attention.spec import (
    KV,
    AttentionSpec,
    DenseInputs,
    Epilogue,
    Mask,
    Queries,
    empty_outputs,
    mask_kind_of,
)
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.execute import planned
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.registration import define
from fa_kernels.runtime.target import NAMED_TARGETS, Target


def describe_dense(
    inputs: DenseInputs,
    target: Target | None,
    scale: float,
    causal: bool = False,
    softcap: float | None = None,
    epilogue: Epilogue = Epilogue(),  # noqa: B008
) -> AttentionSpec:
    """With the query in the model dtype."""
    q, mask = inputs.q, inputs.mask
    (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, value_dim) = q.shape, inputs.v.shape
    kv = KV("dense" if inputs.k_centre is None else "fp8_cache", inputs.k.dtype, kv_len)
    kind = None if mask is None else mask_kind_of(mask.dtype, mask.shape[1:3] != (1, 1))
    masking = Mask(causal, inputs.bounds is not None, kind, has_blocks=inputs.blocks is not None)
    return AttentionSpec(
        target, q.dtype, q.dtype, batch, heads, kv_heads, head_dim, value_dim, scale,
        Queries("dense", q_len), kv, masking, epilogue, softcap, has_sinks=inputs.sinks is not None,
    )  # fmt: skip


def _plan(
    plan: Plan,
    *buffers: Buffer | None,
    scale: float,
    backend: str,
    query_dtype: torch.dtype,
    causal: bool = False,
    output_quant: str | None = None,
    heads_first: bool = False,
    emulate: str | None = None,
    softcap: float | None = None,
    by_size: bool = False,
    returns_lse: bool = False,
) -> tuple[Buffer, ...]:
    inputs = DenseInputs(*buffers)
    if inputs.k.dtype == torch.uint8:  # an FP8 cache holds its codes as bytes
        k, v = (dataclasses.replace(x, dtype=torch.float8_e4m3fn) for x in inputs[1:3])
        inputs = inputs._replace(k=k, v=v)
    target = NAMED_TARGETS[emulate] if emulate else plan.target
    epilogue = Epilogue.of_node(output_quant, heads_first, returns_lse)
    spec = describe_dense(inputs, target, scale, causal, softcap, epilogue)
    if backend != "reference" and (reason := spec.beyond_limits()):
        raise ValueError(f"{reason}; with dynamic=False, such a call is left to stock Inductor")
    route = route_of_node(spec, backend, query_dtype, by_size)
    if inputs.short_tiles is not None and not route.spec.quantizes_query:
        inputs = inputs._replace(tiles=inputs.short_tiles)
    return plan_attention(plan, route, inputs, emulate)[: 2 + returns_lse]


def _shapes(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *_: Any,
    output_quant: str | None = None,
    heads_first: bool = False,
    returns_lse: bool = False,
    **__: Any,
) -> tuple[Tensor, ...]:
    epilogue = Epilogue.of_node(output_quant, heads_first, returns_lse)
    return empty_outputs(q.new_empty, q, v.shape[3], epilogue)[: 2 + returns_lse]


# `DenseInputs` describes the tensors, and `dispatch` the route.
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? k_scale, Tensor? v_scale, Tensor? bounds,"
    " Tensor? span, Tensor? mask, Tensor? tiles, Tensor? key_mask, Tensor? out_scale,"
    " Tensor? sinks, Tensor? k_centre, Tensor? key_groups=None, Tensor? short_tiles=None,"
    " Tensor? blocks=None, Tensor? block_bounds=None, *,"
    " float scale, str backend, ScalarType query_dtype, bool causal=False,"
    " str? output_quant=None, bool heads_first=False, str? emulate=None,"
    " bool strict=False, float? softcap=None, bool by_size=False"
)
ATTENTION = define(
    f"attention({_ARGUMENTS}) -> (Tensor, Tensor)", planned(_plan), _shapes, only_in_graphs=True
)
# Its ``key_groups`` come from the bounds alone, so that a range's first key tells a query's group.
ATTENTION_WITH_LSE = define(
    f"attention_with_lse({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    functools.partial(planned(_plan), returns_lse=True),
    functools.partial(_shapes, returns_lse=True),
    only_in_graphs=True,
)
