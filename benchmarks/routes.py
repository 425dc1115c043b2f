"""How well `auto` picks among the dense prefill routes, over head shapes and sizes.

    python benchmarks/routes.py [--heads 32x8x128 12x12x64]

The backends' overheads are fitted to the times in the JSON file. The data is random
and normal, and a small case stays in the L2 cache, as it would in a model.
"""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path
from typing import Any

import torch

import attention
import harness

HEADS = ("32x8x128", "32x32x128", "12x2x128", "8x8x128", "32x8x64", "12x12x64", "9x3x64", "8x4x256")
LENGTHS = (128, 256, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192)
SQUARES = [(batch, n, n) for batch in (1, 4, 16) for n in LENGTHS if batch * n <= 16384]
# (batch, queries, keys), and whether the mask is causal
CASES = [
    *((sizes, causal) for causal in (True, False) for sizes in SQUARES),
    *((sizes, False) for sizes in ((1, 512, 8192), (1, 2048, 16384), (8, 4096, 512))),
]
ROUTES = ["auto", "Triton bf16", "Triton FP8", "CUDA FP8", "CUDA INT8"]


def measure(heads: str) -> list[dict[str, Any]]:
    def steps(sizes: tuple[int, ...], causal: bool) -> dict[str, list[harness.Step]]:
        shape = *sizes, *map(int, heads.split("x"))
        return attention.checked_steps(ROUTES, shape, causal, most_sets=3)[0]

    for case in CASES:
        steps(*case)
    torch.cuda.synchronize()
    harness.wait_for_all()
    with harness.the_gpu():
        times = [harness.median_us(steps(*case), rounds=3, sample_us=300) for case in CASES]
    return [
        {"heads": heads, "sizes": sizes, "causal": causal, "us": us}
        for (sizes, causal), us in zip(CASES, times, strict=True)
    ]


def summary(results: list[dict[str, Any]]) -> list[str]:
    gains = [r["us"]["torch"] / r["us"]["auto"] for r in results]
    shares = [min(r["us"].values()) / r["us"]["auto"] for r in results]
    figures = min(gains), max(gains), statistics.geometric_mean(shares), min(shares)
    return [results[0]["heads"], *(f"{figure:.2f}" for figure in figures)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--heads", nargs="+", default=HEADS, metavar="QUERYxKVxSIZE")
    parser.add_argument("--jobs", type=int, default=harness.DEFAULT_JOBS, help="shapes at a time")
    parser.add_argument("--json", type=Path, default=Path("results/routes.json"))
    options = parser.parse_args()
    harness.require_gpu()
    results = harness.in_processes(measure, options.heads, options.jobs)
    header = ["auto's speed", "over torch, least", "most", "over the best route, mean", "least"]
    harness.print_table(header, [summary(each) for each in results])
    harness.save(options.json, [result for each in results for result in each])


if __name__ == "__main__":
    main()
