"""The torch.compile backend, and `explain`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fa_fused.common import config, torch_private
from fa_fused.common.report import (
    LEFT_ATTRIBUTE,
    NEEDS_GRADIENTS,
    GraphRecord,
    Report,
    Site,
    enforce_strict,
    left_by_fault,
    log_fallbacks,
    log_unmatched,
)
from fa_fused.compile import marking, patterns, regions
from fa_fused.compile.recording import MARKING_SLOT, PASS_SLOT, MarkingPass, RecordingPass
from fa_fused.graph.backup import Backup
from fa_fused.passes.attention import LEAVES_GRAPH, layer_name

_OPTION_PREFIX = "fa_fused."


class Backend:
    """Inductor, with our passes in front. Equal settings make equal backends."""

    __name__ = "fa_fused"

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = config.checked(settings)
        self._used_cuda_graphs = False

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: list[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        return regions.tracked(*self.compile_region(module, inputs, mode, options or {}))

    def compile_region(
        self, module: fx.GraphModule, inputs: list[Any], mode: str | None, options: dict[str, Any]
    ) -> tuple[Callable[..., Any], list[GraphRecord]]:
        """`compile`, where ``skip_layers`` may also name layers from the calling model down."""
        settings = self.settings(options)
        options = options | {"fa_fused.skip_layers": regions.skipped_layers(settings)}
        compiled, records = self.compile(module, inputs, mode, options)
        patterns.check_graph(settings, module, records)
        return compiled, records

    def compile(
        self, module: fx.GraphModule, inputs: list[Any], mode: str | None, options: dict[str, Any]
    ) -> tuple[Callable[..., Any], list[GraphRecord]]:
        settings = self.settings(options)
        patches = torch_private.inductor_patches(
            mode, {key: options[key] for key in options if not key.startswith(_OPTION_PREFIX)}
        )
        self._used_cuda_graphs |= torch_private.inductor_setting("triton.cudagraphs", patches)

        if marking.needs_gradients(module.graph):
            sites = _left_alone(marking.attention_results(module.graph), NEEDS_GRADIENTS)
            records = [GraphRecord(tuple(sites))]
            if settings.strict:
                enforce_strict(sites)
            compiled = _compile_as_it_is(module, inputs, patches)
        else:
            compiled, records = _compile_rewritten(module, inputs, patches, settings)
        log_fallbacks([site for record in records for site in record.outcomes])
        log_unmatched([each for record in records for each in record.unmatched])
        return compiled, records

    def settings(self, options: dict[str, Any] | None = None) -> config.Settings:
        ours = {
            key.removeprefix(_OPTION_PREFIX): value
            for key, value in (options or {}).items()
            if key.startswith(_OPTION_PREFIX)
        }
        return config.resolve(self._settings | ours)

    def skipping(self, globs: tuple[str, ...]) -> Backend:
        """The same, with these as ``skip_layers``."""
        return Backend(self._settings | {"skip_layers": globs})

    def reset(self) -> None:
        """Called by ``torch.compiler.reset()``."""
        regions.forget()
        if self._used_cuda_graphs:
            torch_private.reset_cuda_graphs()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Backend) and self._settings == other._settings

    def __hash__(self) -> int:
        return hash(frozenset(self._settings.items()))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._settings.items())
        return f"fa_fused.backend({arguments})"


def _compile_as_it_is(
    module: fx.GraphModule, inputs: list[Any], patches: dict[str, Any]
) -> Callable[..., Any]:
    if not torch_private.is_on_meta(inputs):
        return torch_private.compile_with_inductor(module, inputs, patches)
    patches = patches | {"joint_graph_constant_folding": False}  # it drops whatever is on meta
    return torch_private.compile_without_codegen(module, inputs, patches)


def _compile_rewritten(
    module: fx.GraphModule, inputs: list[Any], patches: dict[str, Any], settings: config.Settings
) -> tuple[Callable[..., Any], list[GraphRecord]]:
    """If marking fails, or Inductor on what we made, the graph is compiled again without us."""
    backup, is_marked = Backup(module.graph), False
    marker = MarkingPass(settings, module.graph)
    users_pass = torch_private.inductor_setting(PASS_SLOT, patches)
    ours: dict[str, Any] = {PASS_SLOT: RecordingPass(settings, users_pass, marker.unmatched)}
    try:
        # An earlier pass of the user's may change a call after its marker has described it.
        if not torch_private.has_early_user_pass(patches):
            marking.mark_attention(module)
            ours[MARKING_SLOT] = marker
        is_marked = True
        compiled = _compile_as_it_is(module, inputs, patches | ours)
    except Exception as error:
        torch_private.take_records()
        if settings.strict or (is_marked and not torch_private.is_inductor_failure(error)):
            raise
        backup.restore()
        module.recompile()
        leave = functools.partial(_left_alone, marking.attention_results(module.graph))
        compiled = _compile_as_it_is(module, inputs, patches)
        return compiled, [GraphRecord(tuple(left_by_fault(error, leave)))]
    return compiled, list(map(GraphRecord.from_json, torch_private.take_records()))


def _left_alone(results: list[fx.Node], reason: str) -> list[Site]:
    return [
        Site(
            layer_name(torch_private.module_path(node), index),
            fused=False,
            backend=None,
            query_dtype=node.meta["example_value"].dtype,
            reason=reason,
            fallback=True,
        )
        for index, node in enumerate(results)
    ]


def backend(**settings: Any) -> Backend:
    """A backend for ``torch.compile`` or transformers' ``CompileConfig``, with these settings."""
    return Backend(settings)


default_backend = backend()


def explain(
    fn: Callable[..., Any], *, dynamic: bool = False, **settings: Any
) -> Callable[..., Report]:
    """Returns a function that compiles ``fn``, runs it once, and reports on each attention."""
    compiler = Backend(settings)

    def run(*args: Any, **kwargs: Any) -> Report:
        records: list[GraphRecord] = []
        earlier_breaks = len(torch_private.graph_breaks())
        with torch_private.throwaway_compile() as note_code:

            def recording(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
                note_code()
                compiled, found = compiler.compile_region(module, inputs, None, {})
                records.extend(found)
                return compiled

            output = torch.compile(fn, backend=recording, dynamic=dynamic)(*args, **kwargs)
        report = Report.of(records, output)
        if breaks := torch_private.graph_breaks()[earlier_breaks:]:
            commonest = max(breaks, key=breaks.count)
            report.sites[:] = [_naming_break(site, commonest) for site in report.sites]
        return report

    return run


def report_of(model: torch.nn.Module) -> Report:
    """What has been compiled for ``model`` and its parts, and how its last ``generate()`` ran."""
    modules = dict(model.named_modules()) if isinstance(model, torch.nn.Module) else {}
    optimized = {name: x for name, x in modules.items() if LEFT_ATTRIBUTE in vars(x)}
    left = {
        ".".join(filter(None, (prefix, name))): reason
        for prefix, module in optimized.items()
        for name, reason in vars(module)[LEFT_ATTRIBUTE].items()
    }
    records = regions.records_of(model) if modules else None
    for module in modules.values():
        for method in map(vars(module).get, ("generate", "forward")):
            if hasattr(method, "fa_fused_report"):
                report = method.fa_fused_report(records or [])  # type: ignore[union-attr]
                return dataclasses.replace(report, left=left)  # type: ignore[no-any-return]
    if records is not None or optimized:
        return dataclasses.replace(Report.of(records or []), left=left)
    raise ValueError(
        f"compile_generation has not been called on this {type(model).__name__}, and no call of it"
        " has run a graph of this backend; call it first, or for a function use fa_fused.explain"
    )


def _naming_break(site: Site, graph_break: str) -> Site:
    if LEAVES_GRAPH not in (site.reason or ""):
        return site
    return dataclasses.replace(site, reason=f"{site.reason}, which breaks at {graph_break}")
