"""A call of ``flex_attention``."""

from __future__ import annotations

import dataclasses

import torch

from fa_fused.common.config import Settings
from fa_fused.graph import layout as layouts
from fa_fused.graph.builder import Builder
from fa_fused.graph.frame import product
from fa_fused.graph.nodes import NoMatch, known_size, shape, value
from fa_fused.match.flex import read_flex
from fa_fused.match.indexing import AXES, QUERY
from fa_fused.match.mask import Mask
from fa_fused.passes.sites.block_lists import BlockWriter
from fa_fused.passes.sites.dense import Extents
from fa_fused.passes.sites.mask_inputs import MaskInputs, MaskWriter
from fa_fused.passes.sites.mask_mod import inline_mask_mod
from fa_fused.passes.sites.optional import OptionalCandidate
from fa_kernels.attention.selection import Route
from fa_kernels.attention.spec import MASK_BLOCK, AttentionSpec

_LARGEST_MASK_MIB = 256


class FlexCandidate(OptionalCandidate):
    def output_layout(self) -> tuple[layouts.Layout, int]:
        self._attention, self._block_mask = read_flex(self._node, self._attention)
        return super().output_layout()

    def route(self, spec: AttentionSpec, policy: Settings, is_fp8_already: bool) -> Route:
        route = super().route(spec, policy, is_fp8_already)
        if spec.mask.kind == "bool" and policy.fp8_attention != "always":
            raise NoMatch("this mask would have to be built in full, and the stock kernel's is not")
        return route

    def _mask_inputs(self, builder: Builder, extents: Extents) -> MaskInputs:
        block_mask, prover = self._block_mask, self._prover_for(extents)
        writer = MaskWriter(builder, prover, value(self.out).device)
        positions = [writer.positions(axis, torch.int32) for axis in AXES]  # as stock flex has them
        allowed = inline_mask_mod(builder, block_mask, positions)
        proven = prover.read(allowed, causal=False)
        self._visible_keys = _widest_window(proven)
        if block_mask.is_one_block and not proven.flags:
            return writer.inputs(proven)

        # The lists may hide what mask_mod allows, and their full blocks may show what it hides.
        lists = BlockWriter(builder, block_mask, extents)
        ends = (*proven.ends, *[QUERY + 1] * proven.causal)
        edges, flags = writer.parts(dataclasses.replace(proven, ends=ends))
        if flags is not None:
            why = "the mask_mod is not proven to give each query one range of keys"
        elif block_mask.rows % MASK_BLOCK or block_mask.keys % MASK_BLOCK:
            why = f"the block size is not a multiple of {MASK_BLOCK}"
        else:
            return lists.blocks(edges)
        dense = lists.dense(allowed)
        size = known_size(product(shape(dense)))
        if size is None or size > _LARGEST_MASK_MIB << 20:
            verb = "might" if size is None else "would"
            raise NoMatch(f"{why}, and the whole mask {verb} take over {_LARGEST_MASK_MIB} MiB")
        return MaskInputs(False, None, None, dense)


def _widest_window(mask: Mask) -> int | None:
    ends = (*mask.ends, *[QUERY + 1] * mask.causal)
    widths = (known_size(end - first) for first in mask.firsts for end in ends)
    return min((width for width in widths if width is not None), default=None)
