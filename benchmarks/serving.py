"""vLLM with our backend beside vLLM as it comes, by the wall clock, for the 8B shape in FP8.

    python benchmarks/serving.py [--cases 1x32768+1 16x1024+128 mixed]

A case is batch x prompt + new tokens. `mixed` is 500 requests at once, whose prompts of 16 to 4096
tokens and answers of 8 to 512 are spread evenly on a log scale. The two engines take turns.
vLLM makes up the weights, so only the count of tokens is checked; see serving_accuracy.py.
"""

from __future__ import annotations

import argparse
import functools
import os
import random
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import engines
import harness

CASES = ["1x32768+1", "1x131071+1", "1x512+256", *(f"{n}x1024+128" for n in (4, 16, 64, 256))]
CACHE_TOKENS, SECONDS_A_CASE = 400_000, 4


def requests_of(case: str) -> list[tuple[int, int]]:
    if case != "mixed":
        batch, prompt, new = map(int, re.split("[x+]", case))
        return [(prompt, new)] * batch
    pick = random.Random(0).uniform
    return [(round(2 ** pick(4, 12)), round(2 ** pick(3, 9))) for _ in range(500)]


def median_seconds(engine: Any, requests: list[tuple[int, int]]) -> float:
    """Of up to five runs. A long case gets fewer."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < SECONDS_A_CASE:
        start = time.perf_counter()
        engines.complete(engine, requests)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(side: str, options: argparse.Namespace, root: str) -> list[dict[str, Any]]:
    folder = os.environ["XDG_CACHE_HOME"] = os.environ["TRITON_CACHE_DIR"] = f"{root}/{side}"
    backend, start = engines.BACKENDS[side], time.perf_counter()
    limits = options.layers, 1 << 17, CACHE_TOKENS
    with engines.llama_engine(folder, *limits, attention_backend=backend) as engine:
        results = [{"side": side, "case": "start-up", "s": time.perf_counter() - start}]
        engines.complete(engine, requests_of("mixed")[:30])
        for case in options.cases:
            harness.wait_for_all()
            with harness.the_gpu():
                seconds = median_seconds(engine, requests_of(case))
            results.append({"side": side, "case": case, "s": seconds})
            print(results[-1], flush=True)
        harness.wait_for_all()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", default=[*CASES, "mixed"])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--json", type=Path, default=Path("results/serving.json"))
    options = parser.parse_args()
    for case in options.cases:
        if not re.fullmatch(r"mixed|[1-9]\d*x[1-9]\d*\+[1-9]\d*", case):
            parser.error(f"a case is mixed or BATCHxPROMPT+NEW, not {case}")
    harness.require_gpu()
    with tempfile.TemporaryDirectory() as folder:
        each = functools.partial(measure, options=options, root=folder)
        stock, ours = harness.in_processes(each, [*engines.BACKENDS], 2)
    harness.save(options.json, stock + ours)
    rows = [
        [a["case"], f"{a['s']:.3f}", f"{b['s']:.3f}", f"{a['s'] / b['s']:.2f}x"]
        for a, b in zip(stock, ours, strict=True)
    ]
    harness.print_table(["case", "vLLM, s", "with fa_fused, s", "speed-up"], rows)


if __name__ == "__main__":
    main()
