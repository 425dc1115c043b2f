"""The other ways to call attention: flex_attention, varlen_attn and our eager function.

    python benchmarks/entries.py [--tables compiled eager]

Heads of size 128, on random normal data in bf16. An error is relative to torch's own result.
"""

from __future__ import annotations

import argparse
import functools
import inspect
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import fa_fused
import harness

TOKENS, HEADS, KV_HEADS, DIM = 8192, 32, 8, 128
DOCUMENTS = (3000, 250, 1700, 900, 2342)
ERROR_LIMIT = 0.065
Program = Callable[[Tensor, Tensor, Tensor], Tensor]


def random_qkv(tokens: int = TOKENS, heads: int = HEADS, kv_heads: int = KV_HEADS) -> list[Tensor]:
    """``[1, heads, tokens, dim]``, laid out by token, as a projection leaves them."""
    shapes = [(1, tokens, count, DIM) for count in (heads, kv_heads, kv_heads)]
    return [torch.randn(x, device="cuda", dtype=torch.bfloat16).transpose(1, 2) for x in shapes]


def flex(window: int | None = None, cap: float | None = None, packed: bool = False) -> Program:
    document = torch.repeat_interleave(torch.tensor(DOCUMENTS, device="cuda"))

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if packed:
            return (key <= query) & (document[query] == document[key])
        return (key <= query) & (query - key < window) if window else key <= query

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    blocks = create_block_mask(visible, None, None, TOKENS, TOKENS, "cuda")
    return lambda q, k, v: flex_attention(q, k, v, cap and capped, blocks, enable_gqa=True)


def varlen(lengths: tuple[int, ...], causal: bool) -> Program:
    edges = torch.tensor([0, *itertools.accumulate(lengths)], device="cuda", dtype=torch.int32)
    options: dict[str, Any] = {"window_size": (-1, 0 if causal else -1)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = True
    longest = max(lengths)

    def program(*qkv: Tensor) -> Tensor:
        by_token = [x[0].transpose(0, 1) for x in qkv]
        return varlen_attn(*by_token, edges, edges, longest, longest, **options)

    return program


COMPILED: dict[str, Callable[[], Program]] = {
    "flex, causal": flex,
    "flex, window of 4096": functools.partial(flex, 4096),
    "flex, window of 1024": functools.partial(flex, 1024),
    "flex, causal with a soft cap": functools.partial(flex, cap=30.0),
    "flex, five causal documents": functools.partial(flex, packed=True),
    "varlen, one causal sequence": functools.partial(varlen, (TOKENS,), True),
    "varlen, five causal sequences": functools.partial(varlen, DOCUMENTS, True),
    "varlen, five full sequences": functools.partial(varlen, DOCUMENTS, False),
    "varlen, 16 causal sequences": functools.partial(varlen, (TOKENS // 16,) * 16, True),
}
# name: (tokens, heads, KV heads, causal)
EAGER = {
    "causal 4096, 32/8 heads": (4096, 32, 8, True),
    "full 4608, 24 heads": (4608, 24, 24, False),
    "causal 8192, 32/8 heads": (8192, 32, 8, True),
    "causal 32768, 32/8 heads": (32768, 32, 8, True),
    "full 32760, 12 heads": (32760, 12, 12, False),
}


def measure_compiled(case: str) -> dict[str, Any]:
    """Each replay also prepares the mask, which a model does once for all its layers."""
    program, sets = COMPILED[case](), [random_qkv() for _ in range(2)]
    backends = {"stock": "inductor", "fa_fused": fa_fused.backend(fp8_attention="always")}
    compiled = {side: torch.compile(program, backend=each) for side, each in backends.items()}
    steps = {side: [functools.partial(run, *x) for x in sets] for side, run in compiled.items()}
    error = harness.checked_error(case, steps["fa_fused"][0](), steps["stock"][0](), ERROR_LIMIT)
    harness.wait_for_all()
    with harness.the_gpu():
        return {"case": case, "us": harness.median_us(steps), "error": {"fa_fused": error}}


def wall_us(steps: dict[str, harness.Step], rounds: int = 8) -> dict[str, float]:
    """With the host's time. The order turns round, as a side inherits the heat of the last."""

    def run(step: harness.Step, times: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(times):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / times

    repeats = {name: round(80_000 / run(step, 3)) for name, step in steps.items()}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for turn in range(rounds):
        for name in list(steps)[:: -1 if turn % 2 else 1]:
            run(steps[name], repeats[name])  # until the card's clock suits this side
            samples[name].append(run(steps[name], repeats[name]))
    return {name: statistics.median(values) for name, values in samples.items()}


def measure_eager(case: str) -> dict[str, Any]:
    *sizes, causal = EAGER[case]
    qkv, ours = random_qkv(*sizes), fa_fused.scaled_dot_product_attention
    backend = fa_fused.backend(fp8_attention="always", strict=True)
    functions = {
        "torch": F.scaled_dot_product_attention,
        "compiled": torch.compile(
            lambda *x, **options: F.scaled_dot_product_attention(*x, **options), backend=backend
        ),
        "eager": ours,
        "eager INT8": functools.partial(ours, qk_format="int8"),
    }
    steps = {
        side: functools.partial(function, *qkv, is_causal=causal, enable_gqa=True)
        for side, function in functions.items()
    }
    errors = {
        side: harness.checked_error(side, step(), steps["torch"](), ERROR_LIMIT)
        for side, step in steps.items()
    }
    harness.wait_for_all()
    with harness.the_gpu():
        return {"case": case, "us": wall_us(steps), "error": errors}


def measure(case: str) -> dict[str, Any]:
    torch.manual_seed(0)
    return measure_compiled(case) if case in COMPILED else measure_eager(case)


def main() -> None:
    tables = {"compiled": COMPILED, "eager": EAGER}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tables", nargs="+", choices=tables, default=[*tables])
    parser.add_argument("--jobs", type=int, default=harness.DEFAULT_JOBS)
    parser.add_argument("--json", type=Path, default=Path("results/entries.json"))
    options = parser.parse_args()
    harness.require_gpu()
    cases = [case for table in options.tables for case in tables[table]]
    results = harness.in_processes(measure, cases, options.jobs)
    harness.save(options.json, results)
    for table in options.tables:
        found = [each for each in results if each["case"] in tables[table]]
        sides = list(found[0]["us"])
        rows = [
            [
                x["case"],
                f"{x['us'][sides[0]]:.0f}",
                *(
                    f"{x['us'][side]:.0f} ({x['us'][sides[0]] / x['us'][side]:.2f}x,"
                    f" {x['error'][side]:.3f})"
                    for side in sides[1:]
                ),
            ]
            for x in found
        ]
        harness.print_table(["us (gain, error)", *sides], rows)


if __name__ == "__main__":
    main()
