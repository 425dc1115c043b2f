"""Picks a route for an attention call: what a backend supports, then what should be used."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fa_kernels.attention.backend import Backend
from fa_kernels.attention.cuda.backend import CudaBackend
from fa_kernels.attention.profit import TOO_SHORT
from fa_kernels.attention.reference.backend import ReferenceBackend
from fa_kernels.attention.spec import KV, AttentionSpec
from fa_kernels.attention.triton.backend import TritonBackend
from fa_kernels.attention.vendor.cudnn import CudnnPagedBackend
from fa_kernels.attention.vendor.sdpa import CudnnBackend, FlashBackend
from fa_kernels.attention.vendor.trtllm import TrtllmBackend

BACKENDS: dict[str, Backend] = {
    "cuda": CudaBackend(),
    "cudnn": CudnnBackend(),
    "flash": FlashBackend(),
    "triton": TritonBackend(),
    "trtllm": TrtllmBackend(),
    "reference": ReferenceBackend(),
}
_PAGED_BACKENDS = BACKENDS | {"cudnn": CudnnPagedBackend()}
_QUERY_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
_REMEDY = " (fp8_attention='always' forces one)"


@dataclasses.dataclass(frozen=True)
class Policy:
    """The settings that say what should be used. None of them reaches a support check."""

    attention_backend: str = "auto"
    fp8_attention: str = "auto"
    qk_format: str = "fp8"


class Route(NamedTuple):
    backend: str | None  # None: nothing fits, and the original ops stay
    spec: AttentionSpec
    choices: tuple[str, ...] = ()  # why the call got less, by a setting or for speed
    fallbacks: tuple[str, ...] = ()  # why it got less than it was meant to


def backend_for(name: str, spec: AttentionSpec) -> Backend:
    return (_PAGED_BACKENDS if spec.is_paged else BACKENDS)[name]


def auto_order(spec: AttentionSpec) -> tuple[str, ...]:
    """What `auto` tries, fastest first. The last is the most general, and explains a miss."""
    return ("cuda", "triton") if spec.is_paged else ("cuda", "cudnn", "flash", "triton")


def select(
    spec: AttentionSpec, policy: Policy, is_fp8_already: bool, can_rewrite: bool = True
) -> Route:
    """``spec`` has a model-dtype query. ``is_fp8_already``: the user quantizes its output or cache.

    ``can_rewrite``: the graph may still take over the output quant, or dequantize the cache.
    """
    if spec.has_fp8_cache and not spec.is_decode and can_rewrite:  # by design, so no fallback
        spec = _dequantized(spec)
    variants = list(_variants(spec)) if can_rewrite else [(spec, "")]
    choice, forced = _why_not_8_bits(spec, policy, is_fp8_already), policy.attention_backend
    names = auto_order(spec) if forced == "auto" else (forced,)
    route = _select_among(names, variants, policy, choice)
    if route.backend or forced == "auto":
        return route
    why_not = route.fallbacks[-1]
    route = _select_among(auto_order(spec), variants, policy, choice)
    others = [reason for reason in route.fallbacks if reason != why_not]
    return route._replace(fallbacks=(f"the {forced} backend cannot serve: {why_not}", *others))


def _select_among(
    names: tuple[str, ...],
    variants: list[tuple[AttentionSpec, str]],
    policy: Policy,
    choice: str | None,
) -> Route:
    """``choice`` says why the query has to stay in the model dtype, if it has to."""
    refusals: list[str] = []
    for spec, loss in variants:
        fallbacks = [f"{loss}: {reason}" for reason in refusals[:1]]
        plain, refusal = _best(names, spec)
        choices = [choice] if choice else []
        if not choice:
            format = "fp8" if spec.is_decode or spec.is_paged else policy.qk_format
            proposal = dataclasses.replace(spec, query_dtype=_QUERY_DTYPES[format])
            name, objection = _best(names, proposal)
            if name and (objection is None or policy.fp8_attention == "always" or not plain):
                return Route(name, proposal, (), tuple(fallbacks))
            if name:
                choices.append(f"an 8-bit query would not be faster: {objection}{_REMEDY}")
            else:
                fallbacks.append(f"the query is back in the model dtype: {objection}")
        if plain:
            return Route(plain, spec, tuple(choices), tuple(fallbacks))
        refusals.append(str(refusal))
    return Route(None, variants[0][0], (), (refusals[-1],))


def _why_not_8_bits(spec: AttentionSpec, policy: Policy, is_fp8_already: bool) -> str | None:
    if policy.fp8_attention == "never":
        return "fp8_attention is 'never'"
    if policy.fp8_attention == "auto" and not is_fp8_already:
        return f"neither the output nor the cache is FP8, so the query is not either{_REMEDY}"
    if policy.fp8_attention == "auto" and spec.is_paged and not spec.has_fp8_kv:
        return "the cache is not FP8, so the query is not either; store it as float8_e4m3fn"
    return None


def _variants(spec: AttentionSpec) -> Iterator[tuple[AttentionSpec, str]]:
    """The call, then the call with more and more left to the graph around it."""
    yield spec, ""
    if spec.has_fp8_kv and not spec.is_paged:
        spec = _dequantized(spec)
        yield spec, "the cache is dequantized first"
    if spec.epilogue.quant:
        unfused = spec.epilogue._replace(quant=None)
        yield dataclasses.replace(spec, epilogue=unfused), "the output quant is not fused"


def _dequantized(spec: AttentionSpec) -> AttentionSpec:
    return dataclasses.replace(spec, kv=KV("dense", spec.dtype, spec.kv.length))


def _best(names: tuple[str, ...], spec: AttentionSpec) -> tuple[str | None, str | None]:
    """The first backend that supports the call and profits, or else one with its objection.

    If none supports the call, there is no name, and the reason is the last backend's.
    """
    verdicts, refusal = [], None
    for name in names:
        backend = backend_for(name, spec)
        if (refusal := backend.unsupported(spec)) is None:
            verdicts.append((name, backend.unprofitable(spec)))
            if verdicts[-1][1] is None:
                return verdicts[-1]
    if not verdicts:
        return None, refusal
    # That 16 bits would be faster does not change the order among 8-bit kernels.
    return next((each for each in verdicts if each[1] == TOO_SHORT), verdicts[-1])
