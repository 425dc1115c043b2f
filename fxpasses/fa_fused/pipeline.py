"""The passes over one post-grad graph: canonicalise, propose, select, then fuse or fall back."""

from __future__ import annotations

import functools
import logging

import sympy
import torch
from torch import fx

from fa_fused import torch_private
from fa_fused.config import Settings
from fa_fused.graph import layout as layouts
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import NoMatch, dtype, shape, value
from fa_fused.mask_inputs import MaskWriter
from fa_fused.match.attention import (
    Attention,
    attention_nodes,
    check_attention,
    read_attention,
    remove_marker,
)
from fa_fused.match.key_value import fp8_cache, without_repeats
from fa_fused.match.mask import MaskProver
from fa_fused.match.quant import Quant, Unfusable, match_quant
from fa_fused.report import Site, enforce_strict
from fa_fused.rewrite import CanonicalSite, replacements
from fa_kernels.call import AttentionCall
from fa_kernels.selection import select
from fa_kernels.target import NAMED_TARGETS, Target, target_of

NEEDS_GRADIENTS = "the graph needs gradients; run inference under torch.no_grad()"

logger = logging.getLogger("fa_fused")


def layer_name(module: str, index: int) -> str:
    return module or f"attention_{index}"


def run(graph: fx.Graph, settings: Settings) -> list[Site]:
    """Rewrites ``graph`` in place, and tells what became of each attention."""
    nodes = attention_nodes(graph)
    if not nodes:
        return []
    fuser = _Fuser(graph, settings)
    sites = [fuser.visit(node, index) for index, node in enumerate(nodes)]
    fuser.builder.finish()
    if settings.strict:
        enforce_strict(sites, settings.attention_backend)
    return sites


class _Fuser:
    def __init__(self, graph: fx.Graph, settings: Settings) -> None:
        self.builder = Builder(graph)
        self._settings = settings
        self._is_training = torch_private.is_training_graph(graph)
        self._prover_for = functools.cache(MaskProver)

    def visit(self, node: fx.Node, index: int) -> Site:
        attention = read_attention(node)
        layer = layer_name(attention.module, index)
        skipped = self._settings.skips(layer)
        reason = "skip_layers names it"
        if not skipped:
            try:
                return self._fuse(node, attention, layer)
            except NoMatch as miss:
                reason = str(miss)
            except Exception as error:  # a fault of ours must not stop the user's model
                if self._settings.strict:
                    raise
                logger.debug("the passes failed on %s", layer, exc_info=True)
                reason = f"fa_fused failed here: {type(error).__name__}: {error}".splitlines()[0]
        model_dtype = dtype(attention.out)
        remove_marker(node)
        return Site(layer, False, None, model_dtype, reason=reason, fallback=not skipped)

    def _fuse(self, node: fx.Node, attention: Attention, layer: str) -> Site:
        if self._is_training:
            raise NoMatch(NEEDS_GRADIENTS)
        self.builder.anchor = node
        check_attention(node, attention)
        target, emulate = self._target(value(attention.q).device)
        _specialize_heads(attention)
        self.builder.read_sizes_from_inputs()

        quant, quantized, quant_note = self._output_quant(attention)
        site = self._canonical(attention, quant)
        proposal = _describe(site, attention.scale, target)
        route = select(proposal, self._settings, consents=quantized or site.cache is not None)
        if route.backend is None:
            raise NoMatch("; ".join(route.fallbacks))

        swaps = replacements(self.builder, site, route, emulate, self._settings.strict)
        for old, new in swaps.items():
            old.replace_all_uses_with(new)
        return Site(
            layer,
            fused=True,
            backend=route.backend,
            query_dtype=route.call.query_dtype,
            output_quant=route.call.output_quant,
            reason="; ".join((*route.fallbacks, *route.choices, *quant_note)) or None,
            mask=str(site.mask),
            fallback=bool(route.fallbacks),
            emulated_target=emulate,
        )

    def _target(self, device: torch.device) -> tuple[Target | None, str | None]:
        """What to plan for, and its name if the tensors are not on such a GPU."""
        here, wanted = target_of(device), self._settings.target
        if wanted is None or wanted == str(here):
            return here, None
        return NAMED_TARGETS[wanted], wanted

    def _output_quant(self, attention: Attention) -> tuple[Quant | None, bool, tuple[str, ...]]:
        """The quant to fuse; whether the output is only ever used as FP8; why there is none."""
        batch, heads, q_len, dim = shape(attention.out)
        by_token = layouts.row_major((batch, q_len, heads, dim))
        layout = tuple(by_token[index] for index in (0, 2, 1, 3))
        try:
            quant = match_quant(attention.out, layout, int(heads * dim))
        except NoMatch as miss:
            return None, isinstance(miss, Unfusable), (str(miss),)
        if quant is None:
            return None, False, ("no FP8 quant follows",)
        if not self._settings.fuse_output_quant:
            return None, True, ("fuse_output_quant is off",)
        return quant, True, ()

    def _canonical(self, attention: Attention, quant: Quant | None) -> CanonicalSite:
        builder = self.builder
        inputs = (attention.q, attention.k, attention.v)
        # Under autocast, SDPA casts its inputs itself.
        q, k, v = (builder.cast(tensor, dtype(attention.out)) for tensor in inputs)
        k, v = without_repeats(builder, k, v)
        k_cache, v_cache = fp8_cache(builder, k), fp8_cache(builder, v)
        prover = self._prover_for(_extents(attention.mask, (*shape(q)[:3], shape(k)[2])))
        mask = prover.read(attention.mask, attention.causal)
        mask_inputs = MaskWriter(builder, prover, value(q).device).inputs(mask)
        cache = (k_cache, v_cache) if k_cache and v_cache else None
        return CanonicalSite(attention.out, q, k, v, mask_inputs, cache, quant)


def _specialize_heads(attention: Attention) -> None:
    """Kernels are built for one head count and size, so ``int`` guards the graph on them."""
    for tensor in (attention.q, attention.k, attention.v):
        int(value(tensor).shape[1]), int(value(tensor).shape[3])


def _extents(mask: fx.Node | None, extents: tuple[sympy.Expr, ...]) -> tuple[sympy.Expr, ...]:
    """In the mask's own terms: its sizes equal attention's, but their symbols may differ."""
    own = ((1,) * 4 + (shape(mask) if mask else ()))[-4:]
    return tuple(extent if size == 1 else size for size, extent in zip(own, extents, strict=True))


def _describe(site: CanonicalSite, scale: float | None, target: Target | None) -> AttentionCall:
    batch, heads, q_len, head_dim = shape(site.q)
    _, kv_heads, kv_len, value_dim = shape(site.v)
    if shape(site.k)[1] != kv_heads or int(heads) % int(kv_heads):
        raise NoMatch(f"{heads} query heads do not divide among {kv_heads} KV heads")
    known = [int(size) if size.is_Integer else None for size in (batch, q_len, kv_len)]
    return AttentionCall(
        target=target,
        dtype=dtype(site.q),
        batch=known[0],
        heads=int(heads),
        kv_heads=int(kv_heads),
        q_len=known[1],
        kv_len=known[2],
        head_dim=int(head_dim),
        value_dim=int(value_dim),
        scale=int(head_dim) ** -0.5 if scale is None else float(scale),
        query_dtype=dtype(site.q),
        kv_dtype=dtype(site.cache[0].codes if site.cache else site.k),
        causal=site.mask.causal,
        bounded=site.mask.bounds is not None,
        mask_kind=site.mask.kind,
        output_quant=site.quant.scheme if site.quant else None,
    )
