"""Calls one backend directly, as the attention op would."""

import torch

from fa_kernels.attention import op as ops
from fa_kernels.attention.backends import BACKENDS
from fa_kernels.attention.dispatch import route_for_sizes
from fa_kernels.attention.mask import GROUP_KEYS
from fa_kernels.attention.reference.backend import ReferenceBackend
from fa_kernels.attention.schedule import prefill_tiling
from fa_kernels.attention.spec import AttentionCall, AttentionInputs, AttentionOutputs, mask_kind_of
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.target import NAMED_TARGETS, target_of
from support import numerics

# A value on the edge between two codes may round either way, which is all that may differ.
SAME_ROUNDING = 0.015


def describe(q, k, v, *, query_dtype=None, causal=False, scale=None, quant=None, **more):
    mask, target = more.get("mask"), more.get("target") or target_of(q.device)
    return AttentionCall(
        target=target or NAMED_TARGETS["sm90"],
        dtype=q.dtype,
        batch=q.shape[0],
        heads=q.shape[1],
        kv_heads=k.shape[1],
        q_len=q.shape[2],
        kv_len=k.shape[2],
        head_dim=q.shape[3],
        value_dim=v.shape[3],
        scale=scale or q.shape[3] ** -0.5,
        query_dtype=query_dtype or q.dtype,
        kv_dtype=k.dtype,
        causal=causal,
        bounded=more.get("bounds") is not None,
        mask_kind=None if mask is None else mask_kind_of(mask.dtype, mask.shape[1:3] != (1, 1)),
        output_quant=QuantScheme.parse(quant) if quant else None,
        softcap=more.get("softcap"),
        has_sinks=more.get("sinks") is not None,
        is_packed=more.get("k_centre") is not None,
    )


def key_groups(backend, call, bounds, mask):
    arguments = bounds, mask, call.q_len, call.kv_len, call.causal
    groups = GROUP_KEYS(*arguments)
    if backend == "triton" and not groups.is_cuda:  # there, the op has taken `reference`
        from fa_kernels.attention.triton.key_groups import group_keys

        group_keys(groups.zero_(), *arguments)
    return groups


def run(backend, q, k, v, heads_first=False, imitates=None, **options):
    """Options are those of `describe`, and the optional tensors of `AttentionInputs`."""
    call = describe(q, k, v, **options)
    tensors = {name: options[name] for name in AttentionInputs._fields if name in options}
    if (bounds := tensors.get("bounds")) is not None:
        tensors["span"] = torch.stack([bounds[..., 0].amin(1), bounds[..., 1].amax(1)], 1)
    if (mask := tensors.get("mask")) is not None:
        summarize = ops.SUMMARIZE_MASK
        if backend == "triton":
            from fa_kernels.attention.triton.mask_summary import summarize_mask as summarize
        tiling = prefill_tiling(call)
        tensors["tiles"], tensors["seen"] = summarize(mask, tiling.rows, tiling.keys)
    if call.quantizes_keys and call.centres_keys and (bounds is not None or mask is not None):
        tensors["key_groups"] = key_groups(backend, call, bounds, mask)
    inputs = AttentionInputs(q, k, v, **tensors)
    if imitates:
        return ReferenceBackend(imitates).run(call, inputs, heads_first)
    assert route_for_sizes(backend, call, False) == (backend, call), "the op would take another"
    if not q.is_cuda:
        return BACKENDS[backend].run(call, inputs, heads_first)

    # On a GPU the first call of a kind records its launches, and the second replays them.
    settings = {"scale": call.scale, "query_dtype": call.query_dtype, "causal": call.causal}
    settings |= {"output_quant": options.get("quant"), "heads_first": heads_first}
    settings["softcap"] = call.softcap
    first, second = (
        AttentionOutputs(*ops.ATTENTION(*inputs, backend=backend, strict=True, **settings))
        for _ in range(2)
    )
    for recorded, replayed in zip(first, second, strict=True):
        assert recorded.stride() == replayed.stride()
        torch.testing.assert_close(
            recorded.float(), replayed.float(), atol=0, rtol=0, equal_nan=True
        )
    return second


def check(backend, inputs, exact_mask=None, **options):
    """Against float64, and against `reference`, which rounds as the backend does."""
    out = run(backend, *inputs, **options).out
    exact_mask = options.get("mask") if exact_mask is None else exact_mask
    features = {name: options[name] for name in ("causal", "softcap", "sinks") if name in options}
    exact = numerics.exact_attention(*inputs, exact_mask, **features)
    limit = numerics.FP8_ATTENTION if options.get("query_dtype") else numerics.MODEL_DTYPE
    assert numerics.relative_error(out, exact) < limit
    emulated = run("reference", *inputs, imitates=backend, **options).out
    assert numerics.relative_error(out, emulated) < min(limit, SAME_ROUNDING)
