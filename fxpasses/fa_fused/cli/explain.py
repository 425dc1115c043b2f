"""``fa-fused explain``: traces a model on the meta device, so it needs no weights and no GPU."""

from __future__ import annotations

import argparse
import json
import sys

import torch

from fa_fused.cli import models
from fa_fused.compile import backend as compiler
from fa_kernels.runtime.target import NAMED_TARGETS, target_of


@torch.no_grad()
def explain(options: argparse.Namespace) -> None:
    here = str(target_of(torch.device("cuda")))
    target = options.target or (here if here in NAMED_TARGETS else "sm90")
    model = models.load(options, "meta", has_weights=False)
    print(f"Tracing {type(model).__name__} for {target} ...", file=sys.stderr)
    remedy = "Try --attention eager, or call fa_fused.explain() on the loaded model."
    with models.failing_as("cannot trace it without weights", remedy):
        inputs = models.made_up_inputs(model, options, options.decode)
        report = compiler.explain(model, target=target)(**inputs)
    graphs = report.graphs if options.graph else []
    if options.json:
        found = {
            name: [*map(vars, getattr(report, name))]
            for name in ("sites", "quants", "unmatched", "linears")
        }
        print(json.dumps({"target": target, **found, "graphs": graphs}, default=str, indent=1))
    else:
        print(*graphs, report.tables(), sep="\n\n")
