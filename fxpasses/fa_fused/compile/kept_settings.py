"""Keeps with a model the settings that `optimize` was given, so that `compare` can read them."""

from __future__ import annotations

import glob
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from fa_fused.common import config, torch_private
from fa_fused.common.config import Settings

_ATTRIBUTE = "_fa_fused_settings"  # it holds plain values, so that a pickle needs none of our code


def keep(
    model: nn.Module,
    settings: Mapping[str, Any],
    regions: Collection[nn.Module],
    roots: Collection[nn.Module],
) -> None:
    """On each of the compiled ``regions``, and on each module that holds one.

    A pattern in ``skip_layers`` may start at ``model``, or at one of the ``roots``.
    """
    given = config.checked(settings)
    patterns = Settings(skip_layers=_from_the_top(model, given.get("skip_layers", ()), roots))
    compiled = set(regions)
    for path, module in model.named_modules():
        if not compiled.isdisjoint(module.modules()):
            own = {"skip_layers": patterns.skipped_within(path)} if "skip_layers" in given else {}
            vars(module)[_ATTRIBUTE] = given | own


def _from_the_top(
    model: nn.Module, patterns: Iterable[str], roots: Collection[nn.Module]
) -> tuple[str, ...]:
    """The same layers, named from ``model`` down."""
    starts = {path: x for path, x in model.named_modules() if not path or x in roots}
    found = []
    for pattern in patterns:
        places = [path for path, x in starts.items() if _matched(x, pattern)]
        found += _without_repeats(model, [_under(path, pattern) for path in places]) or [pattern]
    return tuple(found)


def kept(models: Iterable[nn.Module], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that these models and their parts were optimized with, under ``overrides``."""
    found: list[dict[str, Any]] = []
    patterns: list[str] = []
    for model in map(torch_private.uncompiled_module, models):
        holders = {
            p: vars(x)[_ATTRIBUTE] for p, x in model.named_modules() if _ATTRIBUTE in vars(x)
        }
        found += holders.values()
        skipped = [_under(p, x) for p, each in holders.items() for x in each.get("skip_layers", ())]
        own = holders.get("", {}).get("skip_layers", ())  # which may name no module
        patterns += [*own, *_without_repeats(model, skipped)]
    settings = {name: x for each in found for name, x in each.items()}
    if "skip_layers" in settings:
        settings["skip_layers"] = tuple(dict.fromkeys(patterns))
    for name in sorted(settings.keys() - overrides.keys() - {"skip_layers"}):
        values = sorted({repr(getattr(config.resolve(each), name)) for each in found})
        if len(values) > 1:
            raise ValueError(
                f"parts of this model were optimized with {name}={' and '.join(values)};"
                f" pass {name}, or compare one part at a time"
            )
    return settings | dict(overrides)


def _without_repeats(model: nn.Module, patterns: Iterable[str]) -> list[str]:
    """Those that skip a module which no earlier one skips."""
    useful, skipped = [], set[str]()
    for pattern in patterns:
        if more := _matched(model, pattern) - skipped:
            useful.append(pattern)
            skipped |= more
    return useful


def _matched(model: nn.Module, pattern: str) -> set[str]:
    skips = Settings(skip_layers=(pattern,)).skips
    return {path for path, _ in model.named_modules() if skips(path)}


def _under(path: str, pattern: str) -> str:
    return f"{glob.escape(torch_private.without_wrappers(path))}.{pattern}" if path else pattern
