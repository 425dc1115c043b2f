"""A call of `paged_attention`."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fa_fused.common import torch_private
from fa_fused.graph import layout as layouts
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import arguments, expression, known_size, shape, value
from fa_fused.passes.sites.base import Candidate
from fa_kernels.attention.paged_op import ROUTED_PAGED_ATTENTION, describe_paged, eager_route
from fa_kernels.attention.spec import AttentionSpec, PagedInputs
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.target import Target, target_of


class PagedCandidate(Candidate):
    def __init__(self, node: fx.Node) -> None:
        given = arguments(node)
        self._tensors = [given[name] for name in PagedInputs._fields if name in given]
        self._options = {name: given[name] for name in ("scale", "window", "softcap")}
        self.out, self.backend = node, given["backend"]
        self.module = given["layer"] or torch_private.module_path(node)
        self.mask = "paged + window" if given["window"] else "paged"

    def output_layout(self) -> tuple[layouts.Layout, int]:
        for size in value(self.out).shape[1:]:
            torch_private.specialize(size)
        _, heads, dim = shape(self.out)
        return layouts.row_major(shape(self.out)), int(heads * dim)

    def describe(
        self, builder: Builder, target: Target | None, quant: QuantScheme | None
    ) -> AttentionSpec:
        return self._spec(target, quant)

    def _spec(self, target: Target | None, quant: QuantScheme | None) -> AttentionSpec:
        inputs = PagedInputs(*(node and value(node) for node in self._tensors))
        return describe_paged(
            inputs, target, quant=quant, known=lambda n: known_size(expression(n)), **self._options
        )

    def build(
        self, builder: Builder, spec: AttentionSpec, out_scale: fx.Node | None, **route: Any
    ) -> tuple[fx.Node, fx.Node]:
        node = builder.call_anew(
            ROUTED_PAGED_ATTENTION, *self._tensors, out_scale, **self._options, **route
        )
        return builder.item(node, 0), builder.item(node, 1)

    def leave_alone(self) -> torch.dtype:
        spec = self._spec(target_of(value(self.out).device), None)
        return eager_route(spec, self.backend).spec.query_dtype
