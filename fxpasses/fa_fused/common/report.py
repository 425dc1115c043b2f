"""What happened to each attention, quant and linear, and how that is stored, printed and logged."""

from __future__ import annotations

import collections
import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fa_fused.common.tables import folded, table
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.log import logger, warn_once

NEEDS_GRADIENTS = "the graph needs gradients; run inference under torch.no_grad()"
LEFT_ATTRIBUTE = "_fa_fused_left"  # of an optimized model: why each of these modules was left
_QUANT_HEADER = ("quant in", "scheme", "shared by", "backend", "producer", "reason")
_LINEAR_HEADER = ("FP8 linear", "backend", "fused with", "reason")
_SITE_HEADER = ("layer", "fused", "backend", "query", "output quant", "mask", "prologue", "reason")


class FusionError(RuntimeError):
    """Raised under ``strict`` when a site is not fused, or not by the backend asked for."""


@dataclasses.dataclass(frozen=True)
class Site:
    """One attention in a compiled graph."""

    layer: str
    fused: bool  # one of our nodes replaced it
    backend: str | None
    query_dtype: torch.dtype
    output_quant: QuantScheme | None = None  # only if the node does it
    reason: str | None = None  # why it got less than an 8-bit query and a fused output quant
    mask: str | None = None  # what the mask was found to be
    fallback: bool = False  # it got less than the settings meant it to
    requested_backend: str = "auto"
    emulated_target: str | None = None  # planned for this GPU, and run through `reference`
    prologue: str | None = None  # what one launch of ours does between the projections and it
    prologue_reason: str | None = None  # why that work was left to Inductor


@dataclasses.dataclass(frozen=True)
class QuantSite:
    """One FP8 quant that is not part of an attention node."""

    layer: str
    backend: str  # "inductor" if it was left alone
    scheme: QuantScheme | None = None  # None if it is not one of ours
    producer: str | None = None  # what the same kernel computes first
    shared: int = 1  # how many equal quants it stands for
    reason: str | None = None  # why it was left alone, or did not get the backend asked for
    fallback: bool = False


@dataclasses.dataclass(frozen=True)
class LinearSite:
    """One FP8 matmul."""

    layer: str
    backend: str  # "torch" if it was left alone
    # What else its launch does: the layers that share its input, and the ops before and after.
    fused_with: tuple[str, ...] = ()
    reason: str | None = None  # why torch runs it, always or for many rows
    fallback: bool = False


Outcome = Site | QuantSite | LinearSite


@dataclasses.dataclass(frozen=True)
class Unmatched:
    """Attention that was seen and not understood. Stock Inductor compiles it."""

    layer: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Generation:
    """How a ``generate()`` ran."""

    loop: str  # "fa_fused" or "transformers"
    steps: str  # "cuda_graph", "compiled" or "eager"
    reason: str | None = None  # why it got less than our loop over CUDA graphs

    def __str__(self) -> str:
        steps = self.steps.replace("cuda_graph", "CUDA-graph")
        why = f", as {self.reason}" if self.reason else ""
        return f"The last generate() took the {self.loop} loop, over {steps} steps{why}."


_GROUPS = "sites", "quants", "unmatched", "linears"


@dataclasses.dataclass(frozen=True)
class GraphRecord:
    """The outcome for one graph. It travels with Inductor's cache entry, as text."""

    sites: tuple[Site, ...]
    graph: str = ""
    quants: tuple[QuantSite, ...] = ()
    unmatched: tuple[Unmatched, ...] = ()
    linears: tuple[LinearSite, ...] = ()

    @property
    def outcomes(self) -> tuple[Outcome, ...]:
        return *self.sites, *self.quants, *self.linears

    def within(self, modules: Sequence[str]) -> GraphRecord:
        """For a graph that each of ``modules`` runs, and whose names start below them."""
        linears = {linear.layer for linear in self.linears}

        def named(each: Any, module: str) -> Any:
            prefix = module and f"{module}."
            changes: dict[str, Any] = {"layer": prefix + each.layer}
            if isinstance(each, LinearSite):
                others = (prefix + x if x in linears else x for x in each.fused_with)
                changes["fused_with"] = tuple(others)
            return dataclasses.replace(each, **changes)

        groups: dict[str, Any] = {
            name: tuple(named(each, module) for module in modules for each in getattr(self, name))
            for name in _GROUPS
        }
        return dataclasses.replace(self, **groups)

    def to_json(self) -> str:
        groups = (getattr(self, name) for name in _GROUPS)
        return json.dumps([self.graph, *([*map(vars, group)] for group in groups)], default=str)

    @staticmethod
    def from_json(text: str) -> GraphRecord:
        graph, sites, quants, unmatched, linears = json.loads(text)
        for site in sites:
            site["query_dtype"] = getattr(torch, site["query_dtype"].removeprefix("torch."))
            site["output_quant"] = site["output_quant"] and QuantScheme.parse(site["output_quant"])
        for quant in quants:
            quant["scheme"] = quant["scheme"] and QuantScheme.parse(quant["scheme"])
        for linear in linears:
            linear["fused_with"] = tuple(linear["fused_with"])
        return GraphRecord(
            tuple(Site(**site) for site in sites),
            graph,
            tuple(QuantSite(**q) for q in quants),
            tuple(Unmatched(**each) for each in unmatched),
            tuple(LinearSite(**each) for each in linears),
        )


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Report:
    output: Any
    sites: list[Site]
    graphs: list[str]  # each graph that holds a site, a quant or a linear, as the passes left it
    quants: list[QuantSite] = dataclasses.field(default_factory=list)
    unmatched: list[Unmatched] = dataclasses.field(default_factory=list)
    linears: list[LinearSite] = dataclasses.field(default_factory=list)
    generation: Generation | None = None  # of the last ``generate()``, in `report_of`
    # In `report_of`: the modules that `optimize` left as they were, each with the reason.
    left: dict[str, str] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(
        records: Sequence[GraphRecord], output: Any = None, generation: Generation | None = None
    ) -> Report:
        sites, quants, unmatched, linears = (
            [each for record in records for each in getattr(record, name)] for name in _GROUPS
        )
        graphs = [record.graph for record in records if record.graph]
        return Report(output, sites, graphs, quants, unmatched, linears, generation)

    def __repr__(self) -> str:
        targets = sorted({site.emulated_target or "" for site in self.sites} - {""})
        notes = [
            f"Planned for {name}, which is not here: run through reference." for name in targets
        ]
        return "\n".join([*notes, self.tables(), *map(str, filter(None, [self.generation]))])

    def tables(self) -> str:
        """Linears, quants, what was not understood, attention sites, and what was gained."""
        prologues = [(x.layer, x.prologue_reason) for x in self.sites if x.prologue_reason]
        lines = []
        for header, rows in (
            (("left as it was", "reason"), [*self.left.items()]),
            (_LINEAR_HEADER, [*map(_linear_row, self.linears)]),
            (_QUANT_HEADER, [*map(_quant_row, self.quants)]),
            (("attention not understood", "reason"), [*map(dataclasses.astuple, self.unmatched)]),
            (("prologue not fused", "reason"), prologues),
            (_SITE_HEADER, [*map(_row, self.sites)]),
        ):
            lines += [*table([header, *folded(rows)]), ""] if rows else []
        quants = _share_on_our_kernels(self.quants, "other quants", "inductor")
        linears = _share_on_our_kernels(self.linears, "FP8 linears", "torch")
        return "\n".join([*lines, self._attention_gain() + quants + linears])

    def _attention_gain(self) -> str:
        if not self.sites:
            what = "no attention that it can fuse" if self.unmatched else "no attention"
            return f"fa_fused found {what} in the compiled code."
        fused = [site for site in self.sites if site.fused]
        prologues = [site.prologue for site in fused if site.prologue]
        counts = {
            "an 8-bit query": sum(site.query_dtype.itemsize == 1 for site in fused),
            "the output quant": sum(site.output_quant is not None for site in fused),
            "RoPE": sum("rope" in steps for steps in prologues),
            "a QK-norm and no RoPE": sum("rope" not in steps for steps in prologues),
        }
        gains = ", ".join(f"{count} with {what}" for what, count in counts.items() if count)
        no_8_bits = "" if counts["an 8-bit query"] else " None has an 8-bit query."
        if gains:
            return f"{len(fused)} of {len(self.sites)} attention sites fused: {gains}.{no_8_bits}"
        runners = collections.Counter(site.backend or "stock Inductor" for site in self.sites)
        where = ", ".join(f"{name} runs {count}" for name, count in runners.items())
        return f"No attention site gained 8 bits or a fused op; {where}."


def _share_on_our_kernels(sites: Sequence[Outcome], kind: str, left_to: str) -> str:
    ours = sum(site.backend != left_to for site in sites)
    return f" {ours} of {len(sites)} {kind} use our kernels." if sites else ""


def _linear_row(linear: LinearSite) -> tuple[str, ...]:
    """Siblings are named without their parent, so that the rows of all layers fold."""
    parent = linear.layer[: linear.layer.rfind(".") + 1]
    fused_with = ", ".join(name.removeprefix(parent) for name in linear.fused_with)
    return linear.layer, linear.backend, fused_with or "-", linear.reason or ""


def _quant_row(quant: QuantSite) -> tuple[str, ...]:
    scheme = quant.scheme.granularity if quant.scheme else "-"
    details = scheme, str(quant.shared), quant.backend, quant.producer or "-"
    return quant.layer, *details, quant.reason or ""


def _row(site: Site) -> tuple[str, ...]:
    return (
        site.layer,
        "yes" if site.fused else "no",
        site.backend or "-",
        str(site.query_dtype).removeprefix("torch."),
        site.output_quant.granularity if site.output_quant else "-",
        site.mask or "-",
        site.prologue or "-",
        site.reason or "",
    )


def _summaries(sites: Sequence[Outcome]) -> list[str]:
    """One line for each distinct outcome."""
    layers = collections.defaultdict(list)
    for site in sites:
        layers[not isinstance(site, Site) or site.fused, site.reason].append(site.layer)
    return [
        f"{_first_and_others(names[0], len(names))}"
        f" {'fell back' if fused else 'not fused'}: {reason}"
        for (fused, reason), names in layers.items()
    ]


def log_fallbacks(sites: Sequence[Outcome]) -> None:
    for line in _summaries([site for site in sites if site.fallback]):
        warn_once(line)


def log_unmatched(unmatched: Sequence[Unmatched]) -> None:
    for reason, count in collections.Counter(each.reason for each in unmatched).items():
        first = next(each.layer for each in unmatched if each.reason == reason)
        warn_once(f"{_first_and_others(first, count)} not understood: {reason}")


def _first_and_others(first: str, count: int) -> str:
    return f"{first} and {count - 1} more" if count > 1 else first


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def left_by_fault(error: Exception, leave: Callable[[str], list[Site]]) -> list[Site]:
    """The sites that ``leave`` makes for a fault of ours. If none will log it, this does."""
    reason = f"a rewrite failed, so stock Inductor compiles this graph: {first_line(error)}"
    logger.debug("the rewrite failed here", exc_info=error)
    sites = leave(reason)
    if not any(site.fallback for site in sites):
        warn_once(reason)
    return sites


def enforce_strict(outcomes: Sequence[Outcome]) -> None:
    """A layer that ``skip_layers`` names is no fallback, and passes."""
    failed = [
        site
        for site in outcomes
        if site.fallback
        and not (
            isinstance(site, Site)
            and site.fused
            and site.requested_backend in ("auto", site.backend)
        )
    ]
    if failed:
        raise FusionError("fa_fused is strict, and " + "; ".join(_summaries(failed)))
