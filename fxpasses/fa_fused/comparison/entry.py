"""`compare`, and what it returns."""

from __future__ import annotations

import collections
import glob
import math
import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from tqdm.auto import tqdm

from fa_fused.common import config
from fa_fused.common.checks import checked_number
from fa_fused.common.report import Report
from fa_fused.common.tables import table
from fa_fused.comparison.calls import Call
from fa_fused.comparison.metrics import Baseline
from fa_fused.comparison.runs import Runs
from fa_fused.compile import kept_settings, patterns
from fa_kernels.runtime.log import logger

_ROWS_SHOWN = 8
_QUIET_SECONDS = 5  # before progress is shown


def compare(model: Callable[..., Any], **settings: Any) -> Callable[..., Comparison]:
    """Returns a function that runs ``model`` as these settings would compile it, and eagerly.

    They override those that `optimize` was given for the model. The model, the arguments and the
    random state are left as they were.
    """
    if not callable(model):
        raise TypeError(f"compare takes a module or a function, not a {type(model).__name__}")
    if hasattr(model, "components") and not isinstance(model, nn.Module):
        raise TypeError("compare takes a pipeline's transformer or UNet, with one step's inputs")
    config.checked(settings)

    def run(*args: Any, **kwargs: Any) -> Comparison:
        call = Call(model, args, kwargs)
        if "transformers" in sys.modules:  # or both sides would agree on the same garbage
            from fa_fused.hf.checkpoints import check_scales_were_loaded

            for each in call.models:
                check_scales_were_loaded(each)
        return Comparison(call, config.resolve(kept_settings.kept(call.models, settings)))

    return run


class Comparison:
    """The result of `compare`. The figures of a language model are None for any other."""

    error: float  # relative, against eager
    layers: dict[str, float]  # how far each one's attention alone moves the output, worst first
    report: Report
    kl: float | None = None
    top_token_agreement: float | None = None
    perplexity: float | None = None
    eager_perplexity: float | None = None

    def __init__(self, call: Call, settings: config.Settings) -> None:
        self._call, self._runs = call, Runs(call, settings)
        expected = call.eager()
        self._eager = Baseline(expected, call.arguments)
        with self._runs.session():
            output, records = self._runs.rewritten()
            self.report, self.error = Report.of(records, output), self._eager.error(output)
            patterns.warn_of_unused(settings, call.model, sorted(self._runs.names))
            if warning := self._why_no_8_bits():
                logger.warning("fa_fused: %s", warning)
            self.layers = self._measure_layers()
            fused = {site.layer for site in self.report.sites if site.fused}
            self._worst = tuple(glob.escape(name) for name in self.layers if name in fused)
            self._errors = {0: self.error}
            self._floor = self._error_skipping(len(self._worst))
        generates = getattr(call.model, "can_generate", lambda: True)()
        if generates and (found := self._eager.predictions(output)):
            self.kl, self.top_token_agreement, self.perplexity = found
            self.eager_perplexity = (self._eager.predictions(expected) or found).perplexity

    def skip_layers(self, max_error: float) -> list[str]:
        """A ``skip_layers`` setting, with the fewest layers that keep ``error`` within the budget.

        It takes the worst first, and runs each candidate. Patterns that were in force stay.
        """
        if max_error not in (0, math.inf) or isinstance(max_error, bool):
            max_error = checked_number("max_error", max_error, "zero or more")
        self._call.check_unchanged()
        worst = self._worst

        def fits(count: int) -> bool:
            return self._error_skipping(count) <= max_error

        with self._runs.session():
            too_few, enough = -1, 0
            while not fits(enough):  # doubling, as a few layers often make most of the error
                if enough == len(worst):
                    raise ValueError(
                        f"no skip_layers keeps the error within {max_error:g}: with all attention"
                        f" skipped it is {self._floor:.3g}, as compiled code rounds"
                        f" otherwise than eager. The least was {min(self._errors.values()):.3g}"
                    )
                too_few, enough = enough, min(2 * enough or 1, len(worst))
            while enough - too_few > 1:
                middle = (too_few + enough) // 2
                too_few, enough = (too_few, middle) if fits(middle) else (middle, enough)
        return [*self._runs.settings.skip_layers, *worst[:enough]]

    def plot(self) -> Any:
        """A matplotlib figure of ``layers``, in the order in which they run."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError("the plot needs matplotlib: pip install matplotlib") from error
        routes = self._routes()
        figure = Figure(figsize=(8, 1.5 + 0.2 * len(routes)), layout="tight")
        axes, errors = figure.subplots(), [self.layers[name] for name in routes]
        longest = max([x for x in errors if math.isfinite(x)], default=0) or 1
        widths = [x if math.isfinite(x) else 1.1 * longest for x in errors]
        colours = ["C0" if name in self._in_8_bits() else "0.7" for name in routes]
        bars = axes.barh(list(routes), widths, color=colours)
        axes.bar_label(bars, [f" {x:.3g}" for x in errors], fontsize=8)
        axes.tick_params("y", labelsize=8)
        axes.margins(x=0.12, y=0.01)
        axes.invert_yaxis()
        axes.set_title(f"Error of the output: {self.error:.3g}")
        axes.set_xlabel("relative error that the layer adds (grey: not in 8 bits)")
        return figure

    def __repr__(self) -> str:
        return self.tables(_ROWS_SHOWN)

    def tables(self, rows: int | None = None) -> str:
        """The output's figures, and the worst ``rows`` layers or all of them."""
        floor = f" ({self._floor:.4f} with all attention skipped)" if self._worst else ""
        figures = [("relative error", f"{self.error:.4f}{floor}")]
        if self.kl is not None:
            figures += [("KL", f"{self.kl:.5f}")]
            figures += [("same top token", f"{self.top_token_agreement:.1%}")]
        if self.perplexity is not None:
            figures += [
                ("perplexity", f"{self.perplexity:.3f} (eager: {self.eager_perplexity:.3f})")
            ]
        return "\n".join(["Compiled, against eager:", *table(figures), "", self._layer_table(rows)])

    def _layer_table(self, rows: int | None) -> str:
        routes = self._routes()
        found = [(name, f"{error:.4f}", routes[name]) for name, error in self.layers.items()]
        lines = table([("layer", "adds", "query"), *found[:rows]]) if found else []
        if rows is not None and len(found) > rows:
            lines.append(f"and {len(found) - rows} more, in .layers")
        share = f"{len(self._in_8_bits())} of {len(found)} attention layers take 8 bits."
        return "\n".join([*lines, self._why_no_8_bits() or share])

    def _error_skipping(self, count: int) -> float:
        """With that many of the worst layers skipped."""
        if count not in self._errors:
            self._errors[count] = self._eager.error(self._runs.rewritten(self._worst[:count])[0])
        return self._errors[count]

    def _measure_layers(self) -> dict[str, float]:
        errors = dict.fromkeys(self._routes(), 0.0)
        fused = list(dict.fromkeys(site.layer for site in self.report.sites if site.fused))
        if fused:
            unchanged = Baseline(self._runs.with_only(None), self._call.arguments)
            for name in tqdm(fused, "fa_fused compares layers", delay=_QUIET_SECONDS, leave=False):
                errors[name] = unchanged.error(self._runs.with_only(name))
        return dict(sorted(errors.items(), key=lambda item: -item[1]))

    def _routes(self) -> dict[str, str]:
        routes = collections.defaultdict(list)
        for site in self.report.sites:
            dtype = str(site.query_dtype).removeprefix("torch.")
            routes[site.layer].append(dtype if site.fused else f"{dtype}, left alone")
        return {name: " and ".join(dict.fromkeys(each)) for name, each in routes.items()}

    def _in_8_bits(self) -> set[str]:
        return {site.layer for site in self.report.sites if site.query_dtype.itemsize == 1}

    def _why_no_8_bits(self) -> str | None:
        if self._in_8_bits():
            return None
        entries: list[Any] = self.report.sites or self.report.unmatched
        reasons = collections.Counter(each.reason for each in entries).most_common(1)
        why = reasons[0][0] if reasons else "no attention was found"
        if "NVIDIA" in str(why):
            why += " (target='sm90' plans for one)"
        return f"No attention layer takes 8 bits, so this says nothing of what they cost: {why}."
