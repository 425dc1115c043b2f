"""The passes over one graph, in order."""

from __future__ import annotations

import functools

from torch import fx

from fa_fused.common import torch_private
from fa_fused.common.config import Settings
from fa_fused.common.report import (
    NEEDS_GRADIENTS,
    GraphRecord,
    Unmatched,
    enforce_strict,
    left_by_fault,
)
from fa_fused.graph.backup import Backup
from fa_fused.graph.builder import Builder, apply_rewrite
from fa_fused.graph.markers import remove_barriers
from fa_fused.passes.attention import fuse_attention, leave_attention
from fa_fused.passes.cache_writes import join_cache_writes
from fa_fused.passes.concats import drop_needless_concats
from fa_fused.passes.counters import batch_counters
from fa_fused.passes.linear_quants import fuse_linear_quants
from fa_fused.passes.linear_residuals import fuse_large_residuals, fuse_linear_residuals
from fa_fused.passes.linears import lower_linears
from fa_fused.passes.lowering import lower_quants
from fa_fused.passes.prologue import fuse_prologue
from fa_fused.passes.shared_inputs import store_shared_inputs
from fa_fused.passes.sharing import share_quants
from fa_fused.passes.written_out import has_work, mark_written_out


def mark(graph: fx.Graph, settings: Settings) -> list[Unmatched]:
    """Before Inductor's own patterns: marks written-out attention, and tells what it could not."""
    if torch_private.is_training_graph(graph) or not has_work(graph):
        return []
    torch_private.remove_metadata_asserts(graph)
    backup, builder = Backup(graph), Builder(graph)
    try:
        unmatched = mark_written_out(builder)
        builder.finish()
        return unmatched
    except Exception as error:  # a fault of ours must not stop the user's model
        if settings.strict:
            raise
        backup.restore()
        left_by_fault(error, lambda _: [])
        return []


def run(graph: fx.Graph, settings: Settings) -> GraphRecord:
    """Rewrites ``graph`` in place, and tells what became of each attention, quant and linear."""
    remove_barriers(graph)
    torch_private.remove_metadata_asserts(graph)
    if torch_private.is_training_graph(graph):
        record = GraphRecord(tuple(leave_attention(graph, settings, NEEDS_GRADIENTS)))
    else:
        backup = Backup(graph)
        try:
            record = _rewrite(graph, settings)
        except Exception as error:  # a fault of ours must not stop the user's model
            if settings.strict:
                raise
            backup.restore()
            sites = left_by_fault(error, functools.partial(leave_attention, graph, settings))
            record = GraphRecord(tuple(sites))
    if settings.strict:
        enforce_strict(record.outcomes)
    return record


def simplify(graph: fx.Graph) -> None:
    """The rewrites that attention's matchers count on."""
    apply_rewrite(graph, drop_needless_concats)
    apply_rewrite(graph, share_quants)


def _rewrite(graph: fx.Graph, settings: Settings) -> GraphRecord:
    simplify(graph)
    apply = functools.partial(apply_rewrite, graph)
    attention = apply(fuse_attention, settings)
    apply(join_cache_writes)
    sites = apply(fuse_prologue, attention, settings)
    if any(site.prologue for site in sites):
        apply(batch_counters)
    linears = apply(lower_linears, settings)  # first, as it frees codes of their padding
    linears = apply(fuse_large_residuals, linears)
    quants = apply(lower_quants, settings)
    linears = apply(fuse_linear_quants, linears)
    linears = apply(fuse_linear_residuals, linears)
    apply(store_shared_inputs)
    return GraphRecord(tuple(sites), quants=tuple(quants), linears=tuple(linears))
