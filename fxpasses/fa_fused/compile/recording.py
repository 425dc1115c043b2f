"""The backend's two Inductor passes. They leave a record that survives Inductor's caches."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import fx

from fa_fused.common import config, torch_private
from fa_fused.common.report import Unmatched
from fa_fused.compile import pipeline
from fa_fused.compile.fusion_pass import cache_key
from fa_fused.graph.render import render

MARKING_SLOT, PASS_SLOT = "joint_custom_pre_pass", "post_grad_custom_pre_pass"


class MarkingPass(torch_private.CustomGraphPass):
    """Marks written-out attention, and keeps what it could not mark for `RecordingPass`."""

    def __init__(self, settings: config.Settings, traced: fx.Graph) -> None:
        self._settings = settings
        # Layers' names are in no cached graph, but the report and `skip_layers` depend on them.
        self._layers = list(dict.fromkeys(map(torch_private.module_path, traced.nodes)))
        self.unmatched: list[Unmatched] = []

    def __call__(self, graph: fx.Graph) -> None:
        self.unmatched += pipeline.mark(graph, self._settings)

    def uuid(self) -> str:
        return cache_key("marking", self._settings, self._layers)


class RecordingPass(torch_private.CustomGraphPass):
    """Runs the pipeline, and then the user's own pass."""

    def __init__(self, settings: config.Settings, then: Any, unmatched: list[Unmatched]) -> None:
        self._settings, self._unmatched = settings, unmatched
        self._then = list(then) if isinstance(then, list | tuple) else [then] if then else []

    def __call__(self, graph: fx.Graph) -> None:
        record = pipeline.run(graph, self._settings)
        if record.outcomes or self._unmatched:
            text = render(graph) if record.outcomes else ""
            record = dataclasses.replace(record, graph=text, unmatched=tuple(self._unmatched))
            torch_private.leave_record(record.to_json())
            self._unmatched.clear()  # each subgraph comes here, and one record is enough
        for user_pass in self._then:
            user_pass(graph)

    def uuid(self) -> str | None:
        """None turns caching off, as a user's pass without a key does under stock Inductor."""
        keys = [
            user_pass.uuid() if isinstance(user_pass, torch_private.CustomGraphPass) else None
            for user_pass in self._then
        ]
        return cache_key("recording", self._settings, keys) if all(keys) else None
