"""What the pipeline needs from a site of any kind."""

from __future__ import annotations

import abc
from typing import Any

import torch
from torch import fx

from fa_fused.graph.builder import Builder
from fa_fused.graph.layout import Layout
from fa_fused.graph.nodes import dtype
from fa_kernels.attention.spec import AttentionSpec
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.target import Target


class Candidate(abc.ABC):
    """Its methods are called in this order. Any may raise `NoMatch`, and none changes a result."""

    out: fx.Node
    module: str
    mask: str  # for the report, once `describe` has run
    backend: str = "auto"  # what the call itself asks for

    @abc.abstractmethod
    def output_layout(self) -> tuple[Layout, int]:
        """Where ``out``'s elements sit in a dense ``[*tokens, width]``, and that width."""

    @abc.abstractmethod
    def describe(
        self, builder: Builder, target: Target | None, quant: QuantScheme | None
    ) -> AttentionSpec:
        """Canonicalises the site. The call has a model-dtype query."""

    @abc.abstractmethod
    def build(
        self, builder: Builder, spec: AttentionSpec, out_scale: fx.Node | None, **route: Any
    ) -> tuple[fx.Node, fx.Node]:
        """Our node's output and scales. The output is shaped like ``out``, or if FP8 by token."""

    def leave_alone(self) -> torch.dtype:
        """Instead of the above. Returns the dtype that the query then has."""
        return dtype(self.out)
