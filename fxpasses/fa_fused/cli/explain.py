"""``fa-fused explain``: traces a model on the meta device, so it needs no weights and no GPU."""

from __future__ import annotations

import argparse
import json
import re
import sys

import torch

from fa_fused.cli import inputs, models
from fa_fused.cli.errors import cause_of, failing_as
from fa_fused.cli.sources import source_of
from fa_fused.common import config
from fa_fused.compile import backend as compiler
from fa_kernels.runtime.target import NAMED_TARGETS, target_of

_REMEDY = "Call fa_fused.explain() on the loaded model, with your own inputs."


@torch.no_grad()
def explain(options: argparse.Namespace) -> None:
    here = str(target_of(torch.device("cuda")))
    target = options.target or config.resolve({}).target
    target = target or (here if here in NAMED_TARGETS else "sm90")
    source = source_of(options)
    whole, recipe = source.build("meta"), models.recipe_of(source, options)
    models.quantize(whole, source, recipe, target)
    model = inputs.body_of(whole)
    with failing_as(f"cannot make up inputs for a {type(model).__name__}", _REMEDY):
        if options.decode:
            given = inputs.decode_inputs(model, options, recipe.has_fp8_cache)
        else:
            given = inputs.prefill_inputs(model, options)
    print(f"Tracing {type(model).__name__} for {target} ...", file=sys.stderr)
    try:
        report = compiler.explain(model, target=target, **models.settings_for(model))(**given)
    except Exception as error:
        reads_values = re.search(r"\bmeta\b", cause_of(error), re.IGNORECASE)
        what = "cannot trace it without weights" if reads_values else "cannot trace it"
        with failing_as(what, _REMEDY if reads_values else ""):
            raise
    graphs = report.graphs if options.graph else []
    if options.json:
        found = {
            name: [*map(vars, getattr(report, name))]
            for name in ("sites", "quants", "unmatched", "linears")
        }
        print(json.dumps({"target": target, **found, "graphs": graphs}, default=str, indent=1))
    else:
        print(*graphs, report.tables(), sep="\n\n")
