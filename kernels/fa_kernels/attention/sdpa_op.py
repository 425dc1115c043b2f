"""The op behind `fa_fused.scaled_dot_product_attention`. One plan prepares the mask and attends."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_kernels.attention.dispatch import plan_attention
from fa_kernels.attention.mask import plan_groups, plan_summary
from fa_kernels.attention.op import describe_dense
from fa_kernels.attention.schedule import prefill_tiling
from fa_kernels.attention.selection import Policy, Route, select
from fa_kernels.attention.spec import AttentionSpec, DenseInputs, Epilogue, empty_outputs
from fa_kernels.runtime.buffer import Buffer, Operand
from fa_kernels.runtime.execute import execute
from fa_kernels.runtime.log import warn_once
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.registration import define


def eager_route(spec: AttentionSpec, qk_format: str) -> Route:
    """The route of a call that the passes have not rewritten."""
    return select(spec, Policy(fp8_attention="always", qk_format=qk_format), is_fp8_already=True)


def _epilogue(q: Operand, returns_lse: bool) -> Epilogue:
    """As in torch, the output's memory order follows the query's."""
    return Epilogue(heads_first=bool(q.stride()[1] >= q.stride()[2]), returns_lse=returns_lse)


def _by_torch(q: Tensor, k: Tensor, v: Tensor, mask: Any, is_causal: bool, scale: float) -> Any:
    if mask is not None and is_causal:  # not all of torch's kernels take both
        mask, is_causal = mask.expand(-1, -1, q.shape[2], -1).tril(), False
    with torch.autocast(q.device.type, enabled=False):
        return torch.ops.aten.scaled_dot_product_attention(
            q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )


def _plan(
    plan: Plan,
    q: Buffer,
    k: Buffer,
    v: Buffer,
    mask: Buffer | None,
    *,
    is_causal: bool,
    scale: float | None,
    qk_format: str,
    returns_lse: bool,
) -> tuple[Buffer, Buffer]:
    q_len, kv_len = q.shape[2], k.shape[2]
    if mask is not None and mask.shape[3] == 1:
        mask = mask.as_strided((*mask.shape[:3], kv_len), (*mask.strides[:3], 0))
    inputs, scale = DenseInputs(q, k, v, mask=mask), q.shape[3] ** -0.5 if scale is None else scale
    spec = describe_dense(inputs, plan.target, scale, is_causal, None, _epilogue(q, returns_lse))
    route = eager_route(spec, qk_format)
    takes_torch = not (route.backend or returns_lse or spec.is_empty)
    if route.fallbacks and not spec.is_empty:
        instead = "torch's own" if takes_torch else "the slow reference backend"
        last_resort = () if route.backend else (f"it runs through {instead}",)
        warn_once("scaled_dot_product_attention: " + "; ".join(route.fallbacks + last_resort))
    if takes_torch:
        out, no_scales, _ = empty_outputs(plan.empty, q, v.shape[3], spec.epilogue)
        plan.call(_by_torch, q, k, v, mask, is_causal, scale, result=out)
        return out, no_scales
    if mask is not None:
        tiles, key_mask = plan_summary(plan, mask, *prefill_tiling(route.spec)[:2])
        inputs = inputs._replace(tiles=tiles, key_mask=key_mask)
        # Under padding all queries see the same keys, which are then one group.
        if route.spec.quantizes_keys and route.spec.hides_keys and not returns_lse:
            groups = plan_groups(plan, None, mask, q_len, kv_len, is_causal)
            inputs = inputs._replace(key_groups=groups)
    out, no_scales, lse = plan_attention(plan, route, inputs)
    return out, lse or no_scales


def _shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any, returns_lse: bool, **__: Any) -> Any:
    out, no_scales, lse = empty_outputs(q.new_empty, q, v.shape[3], _epilogue(q, returns_lse))
    return out, lse if returns_lse else no_scales


# All tensors are 4-D. An additive mask excludes ``is_causal``. Without ``returns_lse``, the second
# result is empty.
SDPA = define(
    "sdpa(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, *, bool is_causal,"
    " float? scale, str qk_format, bool returns_lse, str layer='') -> (Tensor, Tensor)",
    lambda *tensors, layer="", **options: execute(_plan, *tensors, **options),
    _shapes,
)
