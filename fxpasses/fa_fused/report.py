"""What happened to each attention site, and how that is stored, printed and logged."""

from __future__ import annotations

import collections
import dataclasses
import json
import logging
from collections.abc import Sequence
from typing import Any

import torch

from fa_kernels.scheme import QuantScheme

logger = logging.getLogger("fa_fused")
_logged: set[str] = set()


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


@dataclasses.dataclass(frozen=True)
class GraphRecord:
    """The outcome for one graph. It travels with Inductor's cache entry, as text."""

    sites: tuple[Site, ...]
    graph: str

    def to_json(self) -> str:
        return json.dumps([[vars(site) for site in self.sites], self.graph], default=str)

    @staticmethod
    def from_json(text: str) -> GraphRecord:
        sites, graph = json.loads(text)
        for site in sites:
            site["query_dtype"] = getattr(torch, site["query_dtype"].removeprefix("torch."))
            site["output_quant"] = site["output_quant"] and QuantScheme.parse(site["output_quant"])
        return GraphRecord(tuple(Site(**site) for site in sites), graph)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Report:
    output: Any
    sites: list[Site]
    graphs: list[str]  # each graph that holds a site, as the passes left it

    def __repr__(self) -> str:
        if not self.sites:
            return "fa_fused found no attention in the compiled code."
        rows = [("layer", "fused", "backend", "query", "output quant", "mask", "reason")]
        rows += [_row(site) for site in self.sites]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        fused = sum(site.fused for site in self.sites)
        lines.append(f"{fused} of {len(self.sites)} attention sites fused.")
        for target in sorted({site.emulated_target or "" for site in self.sites} - {""}):
            lines.append(f"Planned for {target}, which is not here: run through reference.")
        return "\n".join(lines)


def _row(site: Site) -> tuple[str, str, str, str, str, str, str]:
    return (
        site.layer,
        "yes" if site.fused else "no",
        site.backend or "-",
        str(site.query_dtype).removeprefix("torch."),
        site.output_quant.granularity if site.output_quant else "-",
        site.mask or "-",
        site.reason or "",
    )


def _summaries(sites: Sequence[Site]) -> list[str]:
    """One line for each distinct outcome."""
    layers = collections.defaultdict(list)
    for site in sites:
        layers[site.fused, site.reason].append(site.layer)
    return [
        f"{names[0]}{f' and {len(names) - 1} more' if len(names) > 1 else ''}"
        f" {'fell back' if fused else 'not fused'}: {reason}"
        for (fused, reason), names in layers.items()
    ]


def log_fallbacks(sites: Sequence[Site]) -> None:
    for line in _summaries([site for site in sites if site.fallback]):
        if line not in _logged:
            _logged.add(line)
            logger.warning("fa_fused: %s", line)


def enforce_strict(sites: Sequence[Site]) -> None:
    """A layer that ``skip_layers`` names is no fallback, and passes."""
    failed = [
        site
        for site in sites
        if site.fallback
        and (not site.fused or site.requested_backend not in ("auto", site.backend))
    ]
    if failed:
        raise FusionError("fa_fused is strict, and " + "; ".join(_summaries(failed)))
