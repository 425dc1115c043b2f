"""Attention whose stock kernel we only beat in 8 bits, and so otherwise leave alone."""

from __future__ import annotations

import dataclasses

from fa_fused.common.config import Settings
from fa_fused.graph.nodes import NoMatch
from fa_fused.passes.sites.dense import DenseCandidate
from fa_kernels.attention.schedule import CUDA_ROWS
from fa_kernels.attention.selection import Route, select
from fa_kernels.attention.spec import AttentionSpec

_ONLY_8_BITS = "the stock kernel stays unless prefill runs in 8 bits"


class OptionalCandidate(DenseCandidate):
    is_optional = True
    _visible_keys: int | None = None  # how many a query sees on average, at most, if that is known

    def route(self, spec: AttentionSpec, policy: Settings, is_fp8_already: bool) -> Route:
        # Blocks have no 16-bit route, and without one `select` would take 8 bits at any price.
        plain = dataclasses.replace(spec, mask=spec.mask._replace(has_blocks=False))
        _check(select(self._with_equal_work(plain), policy, is_fp8_already))
        route = select(spec, dataclasses.replace(policy, fp8_attention="always"), is_fp8_already)
        _check(route)
        return route

    def _with_equal_work(self, spec: AttentionSpec) -> AttentionSpec:
        """Selection takes ranges to show half of the keys, so it is asked about shorter prompts."""
        if self._visible_keys is None or spec.is_decode:
            return spec
        length = max(2 * self._visible_keys, CUDA_ROWS)
        if any(
            size is not None and size <= length for size in (spec.queries.length, spec.kv.length)
        ):
            return spec
        return spec.resized(spec.tokens and spec.tokens // length, length, length)


def _check(route: Route) -> None:
    if route.spec.is_decode:
        raise NoMatch(f"{_ONLY_8_BITS}: this call is decode")
    if route.fallbacks or not route.spec.quantizes_query:
        raise NoMatch(f"{_ONLY_8_BITS}: {'; '.join((*route.fallbacks, *route.choices))}")
