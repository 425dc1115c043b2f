"""Rewrites each attention: canonicalise, propose, select, then fuse or fall back."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import fx

from fa_fused.common import torch_private
from fa_fused.common.config import Settings
from fa_fused.common.report import Site
from fa_fused.graph import fusability
from fa_fused.graph.builder import Builder
from fa_fused.graph.markers import MARKER
from fa_fused.graph.nodes import NoMatch, source, value
from fa_fused.match.attention import attention_nodes
from fa_fused.match.consent import ends_in_fp8, foreign_quant
from fa_fused.match.mask import MaskProver
from fa_fused.match.parts import Part, match_parts
from fa_fused.match.quant import Quant, Unfusable, match_quant
from fa_fused.match.quant_results import quant_results, static_scale
from fa_fused.passes.lowering import KEEPS_QUANT
from fa_fused.passes.parts import QuantsStayApart, check_profit, part_results
from fa_fused.passes.sites.base import Candidate
from fa_fused.passes.sites.dense import DenseCandidate
from fa_fused.passes.sites.flex import FlexCandidate
from fa_fused.passes.sites.own_sdpa import OwnSdpaCandidate
from fa_fused.passes.sites.paged import PagedCandidate
from fa_fused.passes.sites.varlen import VarlenCandidate
from fa_kernels.attention.paged_op import PAGED_ATTENTION
from fa_kernels.attention.sdpa_op import SDPA
from fa_kernels.attention.selection import Route

LEAVES_GRAPH = "no FP8 quant follows in this graph"
_FOREIGN_QUANT = (
    "its quant is {}, an op that we cannot fuse;"
    " with torchao and mslk, quantize with kernel_preference=KernelPreference.TORCH"
)
_DENSE_KINDS: dict[object, type[DenseCandidate]] = {
    SDPA: OwnSdpaCandidate,
    torch_private.FLEX: FlexCandidate,
    **dict.fromkeys(torch_private.VARLEN_OPS, VarlenCandidate),
}


class _OutputQuant(NamedTuple):
    quant: Quant | None  # the one to fuse, or that of the first part
    parts: Sequence[Part] = ()
    is_only_used_as_fp8: bool = True
    reasons: tuple[str, ...] = ()  # why there is no quant to fuse


def _apart(reason: str, is_only_used_as_fp8: bool = True) -> _OutputQuant:
    return _OutputQuant(None, (), is_only_used_as_fp8, (reason,))


def layer_name(module: str, index: int) -> str:
    return module or f"attention_{index}"


def fuse_attention(builder: Builder, settings: Settings) -> list[tuple[Site, fx.Node | None]]:
    """What became of each attention, with our node if it got one."""
    fuser, nodes = _Fuser(builder, settings), attention_nodes(builder.graph)
    outcomes = [fuser.visit(node, index) for index, node in enumerate(nodes)]
    if outcomes:
        builder.finish()
    return outcomes


def leave_attention(graph: fx.Graph, settings: Settings, reason: str) -> list[Site]:
    fuser = _Fuser(Builder(graph), settings)
    sites = [fuser.visit(node, n, reason)[0] for n, node in enumerate(attention_nodes(graph))]
    if sites:
        fuser.builder.finish()
    return sites


class _Fuser:
    def __init__(self, builder: Builder, settings: Settings) -> None:
        self.builder = builder
        self._settings = settings
        self._prover_for = functools.cache(MaskProver)

    def visit(self, node: fx.Node, index: int, reason: str = "") -> tuple[Site, fx.Node | None]:
        """Fuses the site, unless there is a ``reason`` not to."""
        self.builder.anchor = node
        is_paged = node.target is PAGED_ATTENTION
        dense = _DENSE_KINDS.get(node.target, DenseCandidate)
        site = PagedCandidate(node) if is_paged else dense(node, self._prover_for)
        layer = layer_name(site.module, index)
        if skipped := self._settings.skips(layer):
            reason = "skip_layers names it"
        if not reason:
            try:
                return self._fuse(site, layer)
            except NoMatch as miss:
                reason = str(miss)
        # A site that is left alone gives what stock Inductor gives, its quant included.
        if skipped or not site.is_optional:
            (source(node) if node.target is MARKER else node).meta[KEEPS_QUANT] = True
        fallback = not (skipped or site.is_optional)
        return Site(layer, False, None, site.leave_alone(), reason=reason, fallback=fallback), None

    def _fuse(self, site: Candidate, layer: str) -> tuple[Site, fx.Node]:
        found = self._output_quant(site)
        if found.quant and not self._settings.fuse_output_quant:
            found = _apart("fuse_output_quant is off")
        try:
            return self._fuse_with(site, layer, found)
        except QuantsStayApart as miss:
            return self._fuse_with(site, layer, _apart(str(miss)))

    def _fuse_with(self, site: Candidate, layer: str, found: _OutputQuant) -> tuple[Site, fx.Node]:
        policy, quant = site.policy(self._settings), found.quant
        target, emulate = self._settings.target_for(value(site.out).device)
        proposal = site.describe(self.builder, target, quant.scheme if quant else None)
        route = site.route(proposal, policy, found.is_only_used_as_fp8 or proposal.has_fp8_kv)
        if route.backend is None:
            raise NoMatch("; ".join(route.fallbacks))
        quant = quant if route.spec.epilogue.quant else None
        parts = found.parts if quant else ()
        if parts:
            check_profit(parts, route)
        # Up to here nodes were only added, so a failure has left the graph's results as they were.
        node, replacements = self._build(site, quant, parts, route, emulate, policy)
        node.meta[KEEPS_QUANT] = not self._settings.fuse_output_quant
        self.builder.replace(replacements)
        fused = Site(
            layer,
            fused=True,
            backend=route.backend,
            query_dtype=route.spec.query_dtype,
            output_quant=route.spec.epilogue.quant,
            reason="; ".join((*route.fallbacks, *route.choices, *found.reasons)) or None,
            mask=site.mask,
            fallback=bool(route.fallbacks),
            requested_backend=policy.attention_backend,
            emulated_target=emulate,
        )
        return fused, node

    def _output_quant(self, site: Candidate) -> _OutputQuant:
        layout, width = site.output_layout()
        self.builder.read_sizes_from_inputs()
        try:
            if quant := match_quant(site.out, layout, width):
                return _OutputQuant(quant)
        except NoMatch as miss:
            return _apart(str(miss), isinstance(miss, Unfusable))
        try:
            parts = match_parts(site.out, layout, width)
            return _OutputQuant(parts[0].quant, parts)
        except NoMatch as miss:
            if ends_in_fp8(site.out):
                return _apart(str(miss))
        if site.has_partial_output and ends_in_fp8(site.out, is_partial=True):
            return _apart("its quant follows a merge with other attention, and runs apart")
        if op := foreign_quant(site.out):
            return _apart(_FOREIGN_QUANT.format(op), is_only_used_as_fp8=False)
        reason = LEAVES_GRAPH if fusability.is_returned(site.out) else "no FP8 quant follows"
        return _apart(reason, is_only_used_as_fp8=False)

    def _build(
        self,
        site: Candidate,
        quant: Quant | None,
        parts: Sequence[Part],
        route: Route,
        emulate: str | None,
        policy: Settings,
    ) -> tuple[fx.Node, dict[fx.Node, fx.Node]]:
        """Our node, and what is to take the place of each node that others read."""
        builder = self.builder
        out, scales = site.build(
            builder,
            route.spec,
            static_scale(builder, quant) if quant else None,
            backend=route.backend,
            query_dtype=route.spec.query_dtype,
            output_quant=str(quant.scheme) if quant else None,
            emulate=emulate,
            strict=self._settings.strict,
            **({"by_size": True} if _is_open_to_sizes(route, policy) else {}),
        )
        if parts:
            results = part_results(builder, parts, site.out, out, scales)
        else:
            results = quant_results(builder, quant, out, scales) if quant else {site.out: out}
        results |= site.other_results(builder, source(scales))
        return source(scales), {
            old: builder.with_strides_of(new, old) for old, new in results.items()
        }


def _is_open_to_sizes(route: Route, policy: Settings) -> bool:
    """Whether `auto` took symbolic sizes for large ones, and might route small ones otherwise."""
    spec = route.spec
    if policy.attention_backend != "auto" or spec.is_decode or spec.mask.has_blocks:
        return False
    if spec.is_paged:
        return route.backend != "triton" and None in (spec.batch, spec.tokens)
    is_symbolic = None in (spec.batch, spec.queries.length, spec.kv.length)
    if spec.quantizes_query:
        return policy.fp8_attention == "auto" and is_symbolic
    return route.backend != "triton" and is_symbolic
