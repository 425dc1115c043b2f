"""Calls one backend directly, as the attention op would."""

import dataclasses

import torch

from fa_kernels.attention.dispatch import route_of_node
from fa_kernels.attention.mask import GROUP_KEYS, SUMMARIZE_MASK
from fa_kernels.attention.op import ATTENTION, ATTENTION_WITH_LSE, describe_dense
from fa_kernels.attention.reference.backend import ReferenceBackend
from fa_kernels.attention.schedule import prefill_tiling
from fa_kernels.attention.selection import BACKENDS
from fa_kernels.attention.spec import DenseInputs, Epilogue, Outputs
from fa_kernels.attention.triton import key_groups, mask_summary
from fa_kernels.runtime.target import NAMED_TARGETS, target_of
from support import numerics, planning

# A value on the edge between two codes may round either way, which is all that may differ.
SAME_ROUNDING = 0.015


def _inputs(q, k, v, options):
    return DenseInputs(q, k, v, **{n: options[n] for n in DenseInputs._fields if n in options})


def describe(q, k, v, *, query_dtype=None, causal=False, scale=None, quant=None, **more):
    spec = describe_dense(
        _inputs(q, k, v, more),
        more.get("target") or target_of(q.device) or NAMED_TARGETS["sm90"],
        scale or q.shape[3] ** -0.5,
        causal,
        more.get("softcap"),
        Epilogue.of_node(quant, more.get("heads_first", False), more.get("returns_lse", False)),
    )
    return dataclasses.replace(spec, query_dtype=query_dtype or q.dtype)


def changed(spec, **changes):
    """As `dataclasses.replace`, which also reaches into the spec's parts."""
    mask = {name: changes.pop(name) for name in spec.mask._fields if name in changes}
    spec = spec.resized(
        spec.batch, changes.pop("q_len", spec.queries.length), changes.pop("kv_len", spec.kv.length)
    )
    kv = spec.kv._replace(dtype=changes.pop("kv_dtype", spec.kv.dtype))
    return dataclasses.replace(spec, kv=kv, mask=spec.mask._replace(**mask), **changes)


def prepared(backend, spec, inputs):
    """With what the graph makes from the mask. On a CPU the ops take `reference` for that."""
    interprets, bounds, mask = backend == "triton" and not inputs.q.is_cuda, *inputs[5:8:2]
    if bounds is not None:
        inputs = inputs._replace(
            span=torch.stack([bounds[..., 0].amin(1), bounds[..., 1].amax(1)], 1)
        )
    if mask is not None:
        arguments = mask, *prefill_tiling(spec)[:2]
        tiles, key_mask = SUMMARIZE_MASK(*arguments)
        if interprets:
            planning.run(mask_summary.summarize_mask, tiles.fill_(-1), key_mask, *arguments)
        inputs = inputs._replace(tiles=tiles, key_mask=key_mask)
    mask = None if spec.epilogue.returns_lse else mask
    if spec.quantizes_keys and spec.centres_keys and (bounds is not None or mask is not None):
        arguments = bounds, mask, spec.queries.length, spec.kv.length, spec.mask.causal
        inputs = inputs._replace(key_groups=GROUP_KEYS(*arguments))
        if interprets:
            planning.run(key_groups.group_keys, inputs.key_groups.zero_(), *arguments)
    return inputs


def run(backend, q, k, v, imitates=None, **options):
    """Options are those of `describe`, and the optional tensors of `DenseInputs`."""
    spec = describe(q, k, v, **options)
    inputs = prepared(backend, spec, _inputs(q, k, v, options))
    if imitates:
        return Outputs(*planning.run(ReferenceBackend(imitates).plan, spec, inputs, None))
    plain = dataclasses.replace(spec, query_dtype=spec.dtype)
    route = route_of_node(plain, backend, spec.query_dtype, by_size=False)
    assert route[:2] == (backend, spec), "the op would take another"
    if not q.is_cuda:
        return Outputs(*planning.run(BACKENDS[backend].plan, spec, inputs, None))

    # The first call of a kind makes its plan, and the second finds it.
    settings = {"scale": spec.scale, "query_dtype": spec.query_dtype, "causal": spec.mask.causal}
    settings |= {"output_quant": options.get("quant"), "heads_first": spec.epilogue.heads_first}
    op = ATTENTION_WITH_LSE if spec.epilogue.returns_lse else ATTENTION
    first, second = (
        op(*inputs[:-1], backend=backend, strict=True, softcap=spec.softcap, **settings)
        for _ in range(2)
    )
    for a, b in zip(first, second, strict=True):
        assert a.stride() == b.stride()
        torch.testing.assert_close(a.float(), b.float(), atol=0, rtol=0, equal_nan=True)
    return Outputs(*second)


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
