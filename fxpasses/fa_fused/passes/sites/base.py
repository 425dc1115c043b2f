"""What the pipeline needs from a site of any kind."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any

import torch
from torch import fx

from fa_fused.common.config import Settings
from fa_fused.graph.builder import Builder
from fa_fused.graph.layout import Layout
from fa_fused.graph.nodes import dtype
from fa_kernels.attention.selection import Route, select
from fa_kernels.attention.spec import AttentionSpec
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.target import Target


class Candidate(abc.ABC):
    """Its methods are called in this order. Any may raise `NoMatch`, and none changes a result."""

    out: fx.Node
    module: str
    mask: str  # for the report, once `describe` has run
    backend: str = "auto"  # what the call itself asks for
    is_optional = False  # whether leaving it alone is a choice, and so no fallback
    has_partial_output = False  # whether its log-sum-exp may merge it with other attention

    def policy(self, settings: Settings) -> Settings:
        """The settings, with what the call itself asks for."""
        if self.backend == "auto":
            return settings
        return dataclasses.replace(settings, attention_backend=self.backend)

    @abc.abstractmethod
    def output_layout(self) -> tuple[Layout, int]:
        """Where ``out``'s elements sit in a dense ``[*tokens, width]``, and that width."""

    @abc.abstractmethod
    def describe(
        self, builder: Builder, target: Target | None, quant: QuantScheme | None
    ) -> AttentionSpec:
        """Canonicalises the site. The call has a model-dtype query."""

    def route(self, spec: AttentionSpec, policy: Settings, is_fp8_already: bool) -> Route:
        return select(spec, policy, is_fp8_already)

    @abc.abstractmethod
    def build(
        self, builder: Builder, spec: AttentionSpec, out_scale: fx.Node | None, **route: Any
    ) -> tuple[fx.Node, fx.Node]:
        """Our node's output and scales. The output is shaped like ``out``, or if FP8 by token."""

    def other_results(self, builder: Builder, node: fx.Node) -> dict[fx.Node, fx.Node]:
        """What takes the place of the op's results other than ``out``, given our node."""
        return {}

    def leave_alone(self) -> torch.dtype:
        """Instead of the above. Returns the dtype that the query then has."""
        return dtype(self.out)
