"""Picks a route for an attention call: what a backend supports, then what should be used."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

import torch

from fa_kernels.attention.backends import auto_order, backend_for
from fa_kernels.attention.profit import TOO_SHORT
from fa_kernels.attention.spec import AttentionCall

_QUERY_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}


@dataclasses.dataclass(frozen=True)
class Policy:
    """The settings that say what should be used. None of them reaches a support check."""

    attention_backend: str = "auto"
    fp8_attention: str = "auto"
    qk_format: str = "fp8"


@dataclasses.dataclass(frozen=True)
class Route:
    backend: str | None  # None: nothing fits, and the original ops stay
    call: AttentionCall
    choices: tuple[str, ...] = ()  # why the call got less, by setting, consent or profit
    fallbacks: tuple[str, ...] = ()  # why it got less than it was meant to


def select(call: AttentionCall, policy: Policy, consents: bool) -> Route:
    """``call`` has a model-dtype query. ``consents``: its output or its cache is FP8 already."""
    if call.is_packed and not call.is_decode:  # by design, so it is no fallback
        call = dataclasses.replace(call, kv_dtype=call.dtype, is_packed=False)
    forced = policy.attention_backend
    if forced == "auto":
        return _select_among(auto_order(call), call, policy, consents)
    route = _select_among((forced,), call, policy, consents)
    if route.backend:
        return route
    why_not = route.fallbacks[-1]
    route = _select_among(auto_order(call), call, policy, consents)
    refusal = f"the {forced} backend cannot serve: {why_not}"
    others = tuple(reason for reason in route.fallbacks if reason != why_not)
    return dataclasses.replace(route, fallbacks=(refusal, *others))


@functools.lru_cache(maxsize=1024)
def route_for_sizes(backend: str, call: AttentionCall, by_size: bool) -> tuple[str, AttentionCall]:
    """``call`` may have been routed for symbolic sizes, and now has its real ones.

    ``by_size``: `auto` routed it for speed. Any other route stays, if it can serve these sizes.
    """
    if by_size:
        policy = Policy(qk_format="int8" if call.query_dtype == torch.int8 else "fp8")
        plain = dataclasses.replace(call, query_dtype=call.dtype)
        route = select(plain, policy, call.quantizes_query)
        if route.backend and not route.fallbacks:
            return route.backend, route.call
    if call.is_decode and call.query_dtype == torch.int8:
        call = dataclasses.replace(call, query_dtype=_QUERY_DTYPES["fp8"])
    return backend_for_sizes(backend, call), call


def backend_for_sizes(backend: str, call: AttentionCall, must_profit: bool = False) -> str:
    """A graph is not guarded on all that a support check reads, and ``triton`` serves any size."""
    picked = backend_for(backend, call)
    gives_way = picked.unsupported(call) or (must_profit and picked.unprofitable(call))
    return "triton" if gives_way else backend


def _select_among(
    names: tuple[str, ...], call: AttentionCall, policy: Policy, consents: bool
) -> Route:
    refusals: list[str] = []
    for variant, loss in _variants(call):
        choice = _why_not_8_bits(call, policy, consents)
        # INT8 is for dense prefill only.
        format = "fp8" if call.is_decode or call.paging else policy.qk_format
        proposal = dataclasses.replace(variant, query_dtype=_QUERY_DTYPES[format])
        refusal, proposal_refusal = _refusal(names, variant), _refusal(names, proposal)
        fallbacks = [f"{loss}: {reason}" for reason in refusals[:1]]
        if not choice and not proposal_refusal:
            name, objection = _best(names, proposal)
            if objection is None or policy.fp8_attention == "always" or refusal:
                return Route(name, proposal, (), tuple(fallbacks))
            choice = f"an 8-bit query would not be faster: {objection}"
        if refusal:
            refusals.append(refusal)
            continue
        if not choice:
            fallbacks.append(f"the query is back in the model dtype: {proposal_refusal}")
        choices = (choice,) if choice else ()
        return Route(_best(names, variant)[0], variant, choices, tuple(fallbacks))
    return Route(None, call, (), (refusals[-1],))


def _why_not_8_bits(call: AttentionCall, policy: Policy, consents: bool) -> str | None:
    if policy.fp8_attention == "never":
        return "fp8_attention is 'never'"
    if policy.fp8_attention == "auto" and not consents:
        return "neither the output nor the cache is FP8, so the query is not either"
    if policy.fp8_attention == "auto" and call.paging and not call.has_fp8_cache:
        return "the cache is not FP8, so the query is not either"
    return None


def _variants(call: AttentionCall) -> Iterator[tuple[AttentionCall, str]]:
    """The call, then the call with more and more left to the graph around it."""
    yield call, ""
    if call.has_fp8_cache and not call.paging:
        call = dataclasses.replace(call, kv_dtype=call.dtype, is_packed=False)
        yield call, "the cache is dequantized first"
    if call.output_quant:
        yield dataclasses.replace(call, output_quant=None), "the output quant is not fused"


def _refusal(names: tuple[str, ...], call: AttentionCall) -> str | None:
    """None if some backend supports the call, else the last one's reason."""
    reasons = [backend_for(name, call).unsupported(call) for name in names]
    return reasons[-1] if all(reasons) else None


def _best(names: tuple[str, ...], call: AttentionCall) -> tuple[str, str | None]:
    """The first backend that supports the call and profits, else the last, with its objection."""
    able = [name for name in names if backend_for(name, call).unsupported(call) is None]
    verdicts = [(name, backend_for(name, call).unprofitable(call)) for name in able]
    # That 16 bits would be faster does not change the order among 8-bit kernels.
    mildest = (each for wanted in (None, TOO_SHORT) for each in verdicts if each[1] == wanted)
    return next(mildest, verdicts[-1])
