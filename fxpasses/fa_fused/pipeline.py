"""The passes over one post-grad graph: canonicalise, propose, select, then fuse or fall back."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable

import torch
from torch import fx

from fa_fused import torch_private
from fa_fused.config import Settings
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import NoMatch, value
from fa_fused.match.attention import attention_nodes
from fa_fused.match.mask import MaskProver
from fa_fused.match.quant import Quant, Unfusable, match_quant
from fa_fused.passes.cache_writes import join_cache_writes
from fa_fused.report import Site, enforce_strict
from fa_fused.sites.base import Candidate
from fa_fused.sites.dense import DenseCandidate
from fa_fused.sites.output_quant import quant_results, static_scale
from fa_fused.sites.paged import PagedCandidate
from fa_kernels.paged_ops import PAGED_ATTENTION
from fa_kernels.selection import Route, select
from fa_kernels.target import NAMED_TARGETS, Target, target_of

NEEDS_GRADIENTS = "the graph needs gradients; run inference under torch.no_grad()"

logger = logging.getLogger("fa_fused")


def layer_name(module: str, index: int) -> str:
    return module or f"attention_{index}"


def run(graph: fx.Graph, settings: Settings) -> list[Site]:
    """Rewrites ``graph`` in place, and tells what became of each attention."""
    builder = Builder(graph)
    fuser = _Fuser(builder, settings)
    sites = [fuser.visit(node, index) for index, node in enumerate(attention_nodes(graph))]
    if sites:
        builder.finish()
    if not torch_private.is_training_graph(graph):
        _run_pass(join_cache_writes, graph, settings)
    if settings.strict:
        enforce_strict(sites)
    return sites


def _run_pass(graph_pass: Callable[[Builder], None], graph: fx.Graph, settings: Settings) -> None:
    """A pass replaces results only with finished nodes, so the graph is whole if it fails."""
    builder = Builder(graph)
    try:
        graph_pass(builder)
    except Exception as error:  # a fault of ours must not stop the user's model
        if settings.strict:
            raise
        logger.warning("fa_fused: a pass failed, and left the rest to Inductor: %r", error)
    if builder.has_added:
        builder.finish()


class _Fuser:
    def __init__(self, builder: Builder, settings: Settings) -> None:
        self.builder = builder
        self._settings = settings
        self._is_training = torch_private.is_training_graph(builder.graph)
        self._prover_for = functools.cache(MaskProver)

    def visit(self, node: fx.Node, index: int) -> Site:
        self.builder.anchor = node
        is_paged = node.target is PAGED_ATTENTION
        site = PagedCandidate(node) if is_paged else DenseCandidate(node, self._prover_for)
        layer = layer_name(site.module, index)
        skipped = self._settings.skips(layer)
        reason = NEEDS_GRADIENTS if self._is_training else "skip_layers names it"
        if not (skipped or self._is_training):
            try:
                return self._fuse(site, layer)
            except NoMatch as miss:
                reason = str(miss)
            except Exception as error:  # a fault of ours must not stop the user's model
                if self._settings.strict:
                    raise
                logger.debug("the passes failed on %s", layer, exc_info=True)
                reason = f"fa_fused failed here: {type(error).__name__}: {error}".splitlines()[0]
        return Site(layer, False, None, site.leave_alone(), reason=reason, fallback=not skipped)

    def _fuse(self, site: Candidate, layer: str) -> Site:
        policy = self._settings
        if site.backend != "auto":
            policy = dataclasses.replace(policy, attention_backend=site.backend)
        target, emulate = self._target(value(site.out).device)
        quant, is_only_used_as_fp8, quant_note = self._output_quant(site)
        proposal = site.describe(self.builder, target, quant.scheme if quant else None)
        route = select(proposal, policy, consents=is_only_used_as_fp8 or proposal.has_fp8_cache)
        if route.backend is None:
            raise NoMatch("; ".join(route.fallbacks))
        quant = quant if route.call.output_quant else None
        # Up to here nodes were only added, so a failure has left the graph's results as they were.
        for old, new in self._replacements(site, quant, route, emulate, policy).items():
            old.replace_all_uses_with(new)
        return Site(
            layer,
            fused=True,
            backend=route.backend,
            query_dtype=route.call.query_dtype,
            output_quant=route.call.output_quant,
            reason="; ".join((*route.fallbacks, *route.choices, *quant_note)) or None,
            mask=site.mask,
            fallback=bool(route.fallbacks),
            requested_backend=policy.attention_backend,
            emulated_target=emulate,
        )

    def _target(self, device: torch.device) -> tuple[Target | None, str | None]:
        """What to plan for, and its name if the tensors are not on such a GPU."""
        here, wanted = target_of(device), self._settings.target
        if wanted is None or wanted == str(here):
            return here, None
        return NAMED_TARGETS[wanted], wanted

    def _output_quant(self, site: Candidate) -> tuple[Quant | None, bool, tuple[str, ...]]:
        """The quant to fuse; whether the output is only ever used as FP8; why there is none."""
        layout, width = site.output_layout()
        self.builder.read_sizes_from_inputs()
        try:
            quant = match_quant(site.out, layout, width)
        except NoMatch as miss:
            return None, isinstance(miss, Unfusable), (str(miss),)
        if quant is None:
            return None, False, ("no FP8 quant follows",)
        if not self._settings.fuse_output_quant:
            return None, True, ("fuse_output_quant is off",)
        return quant, True, ()

    def _replacements(
        self, site: Candidate, quant: Quant | None, route: Route, emulate: str | None, policy: Settings
    ) -> dict[fx.Node, fx.Node]:
        builder, call = self.builder, route.call
        is_unsized = call.paging and call.q_len is None and None in (call.batch, call.paging.tokens)
        by_size = is_unsized and route.backend != "triton" and policy.attention_backend == "auto"
        out, scales = site.build(
            builder,
            route.call,
            static_scale(builder, quant) if quant else None,
            backend=route.backend,
            query_dtype=route.call.query_dtype,
            output_quant=str(quant.scheme) if quant else None,
            emulate=emulate,
            strict=self._settings.strict,
            **({"by_size": True} if by_size else {}),
        )
        results = quant_results(builder, quant, out, scales) if quant else {site.out: out}
        return {old: builder.with_strides_of(new, old) for old, new in results.items()}
