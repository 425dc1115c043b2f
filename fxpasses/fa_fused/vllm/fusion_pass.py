"""Our pass over the graphs that vLLM compiles. It runs after vLLM's own fusions."""

from __future__ import annotations

import collections
from typing import Any

from torch import fx
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.logger import init_logger
from vllm.platforms import current_platform

from fa_fused.common import torch_private
from fa_fused.common.config import Settings
from fa_fused.common.report import left_by_fault
from fa_fused.compile.fusion_pass import cache_key
from fa_fused.graph.backup import Backup
from fa_fused.graph.builder import apply_rewrite
from fa_fused.vllm.attention_quants import fuse_attention_quants
from fa_fused.vllm.linears import lower_linears
from fa_fused.vllm.quants import lower_quants_and_norms

_logger = init_logger("vllm.fa_fused")  # vLLM shows only its own loggers


class VllmPass(InductorPass):
    """vLLM has room for one outside pass, so this one first runs the user's."""

    def __init__(self, settings: Settings, users_pass: InductorPass | None = None) -> None:
        self._settings, self._users_pass = settings, users_pass

    def __call__(self, graph: fx.Graph) -> None:
        if self._users_pass is not None:
            self._users_pass(graph)
        torch_private.remove_metadata_asserts(graph)
        backup = Backup(graph)
        try:
            outcomes = self._rewrite(graph)
        except Exception as error:  # a fault of ours must not stop the engine
            if self._settings.strict:
                raise
            backup.restore()
            left_by_fault(error, lambda _: [])
            return
        for outcome, count in collections.Counter(outcomes).items():
            _logger.info("fa_fused, in one graph: %d x %s", count, outcome)

    def _rewrite(self, graph: fx.Graph) -> list[str]:
        outcomes = []
        for rewrite in (lower_quants_and_norms, fuse_attention_quants, lower_linears):
            outcomes += apply_rewrite(graph, rewrite, self._settings)
        return outcomes

    def uuid(self) -> str:
        return cache_key(self._settings, self._users_pass and self._users_pass.uuid())


def install_pass(compilation: Any, settings: Settings) -> None:
    """Through vLLM's setting for a custom pass. It reads that once the model is built."""
    options, name = compilation.inductor_compile_config, current_platform.pass_key
    if not isinstance(options.get(name), VllmPass):
        options[name] = VllmPass(settings, options.get(name))
