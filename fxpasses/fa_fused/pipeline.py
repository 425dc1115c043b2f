"""The passes over one post-grad graph, in order."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from torch import fx

from fa_fused import torch_private
from fa_fused.config import Settings
from fa_fused.graph.builder import Builder
from fa_fused.marking import remove_barriers
from fa_fused.passes.attention import fuse_attention
from fa_fused.passes.cache_writes import join_cache_writes
from fa_fused.passes.counters import batch_counters
from fa_fused.passes.lowering import lower_quants
from fa_fused.passes.prologue import fuse_prologue
from fa_fused.passes.sharing import share_quants
from fa_fused.report import QuantSite, Site, enforce_strict


def run(graph: fx.Graph, settings: Settings) -> tuple[list[Site], list[QuantSite]]:
    """Rewrites ``graph`` in place, and tells what became of each attention and each other quant."""
    remove_barriers(graph)
    is_inference = not torch_private.is_training_graph(graph)
    quants: list[QuantSite] = []
    if is_inference:
        with _pass_over(graph, settings) as builder:
            share_quants(builder)
    attention = fuse_attention(Builder(graph), settings)
    sites = [site for site, _ in attention]
    if is_inference:
        with _pass_over(graph, settings) as builder:
            join_cache_writes(builder)
        with _pass_over(graph, settings) as builder:
            for index, (site, node) in enumerate(attention):
                if node and settings.fuse_prologue:
                    route = {"emulate": site.emulated_target, "strict": settings.strict}
                    fused = fuse_prologue(builder, node, **route)
                    sites[index] = dataclasses.replace(site, prologue=fused)
        if any(site.prologue for site in sites):
            with _pass_over(graph, settings) as builder:
                batch_counters(builder)
        with _pass_over(graph, settings) as builder:
            lower_quants(builder, settings, quants)
    if settings.strict:
        enforce_strict(sites, quants)
    return sites, quants


@contextlib.contextmanager
def _pass_over(graph: fx.Graph, settings: Settings) -> Iterator[Builder]:
    """A pass replaces results only with finished nodes, so the graph is whole if it fails."""
    builder = Builder(graph)
    try:
        yield builder
    except Exception as error:  # a fault of ours must not stop the user's model
        if settings.strict:
            raise
        logging.getLogger("fa_fused").warning(
            "fa_fused: a pass failed, and left the rest of its work to Inductor: %r", error
        )
    if builder.has_added:
        builder.finish()
