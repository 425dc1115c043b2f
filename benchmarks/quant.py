"""FP8 quantization in CUDA, in Triton and by Inductor, against size and the memory limit.

    python benchmarks/quant.py [--widths 4096] [--rows 1 32768] [--plot results/quant.png]

Inputs are bf16. "fa_fused" is the same function as Inductor's, compiled with our backend. The
others call a kernel directly; "CUDA x4" moves 4 elements a thread instead of 16.
"""

from __future__ import annotations

import argparse
import functools
import itertools
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

import fa_fused
import harness
from fa_kernels.quant.cuda import quantize as cuda_quant
from fa_kernels.quant.dispatch import plan_quant
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.quant.spec import Producer, QuantInputs, empty_quant_outputs
from fa_kernels.runtime.execute import execute
from fa_kernels.runtime.plan import Plan

# name: (granularity, producer, bytes moved for each element)
KINDS = {
    "static": ("static", None, 3),
    "tensor": ("tensor", None, 5),
    "token": ("token", None, 3),
    "group": ("group", None, 3),
    "add + norm + token": ("token", Producer("rms_norm", 1e-6), 7),
    "silu * x + token": ("token", Producer("silu"), 5),
}
ERROR_LIMIT = 0.03  # between two roundings to e4m3 of values that differ in their last bits
MOST_SETS = 32  # a small input stays in the L2 cache, as it would in a model


def group_size(width: int) -> int:
    return 128 if width % 128 == 0 else 64


def program(kind: str, x: Tensor, scale: Tensor, other: Tensor, weight: Tensor) -> list[Tensor]:
    granularity, producer, _ = KINDS[kind]
    rest = []
    if producer and producer.is_norm:
        rest = [x + other]
        x = F.rms_norm(rest[0], weight.shape, weight, producer.eps)
    elif producer:
        x = F.silu(x) * other
    values = x.float()
    if granularity == "group":
        values = values.unflatten(1, (-1, group_size(x.shape[1])))
    if granularity != "static":
        amax = values.abs().amax() if granularity == "tensor" else values.abs().amax(-1, True)
        scale = amax.clamp(min=1e-12) / 448
    return [(values / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale, *rest]


def plan_kernel(plan: Plan, *buffers: Any, backend: str, elements: int, kind: str) -> Any:
    granularity, producer, _ = KINDS[kind]
    x, scale, other, weight = buffers
    size = group_size(x.shape[1]) if granularity == "group" else 0
    scheme = QuantScheme(granularity, group_size=size)
    weight = weight if producer and producer.is_norm else None
    inputs = QuantInputs(x, scale if scheme.is_static else None, producer and other, weight)
    outputs = empty_quant_outputs(plan.empty, inputs, scheme, producer)
    with mock.patch.object(cuda_quant, "ELEMENTS", elements):
        plan_quant(plan, outputs, inputs, scheme, producer, backend)
    return outputs.codes, scale if scheme.is_static else outputs.scales


def by_kernel(backend: str, elements: int, kind: str, *tensors: Tensor) -> tuple[Any, ...]:
    return execute(
        plan_kernel, *tensors, strict=True, backend=backend, elements=elements, kind=kind
    )


def dequantized(results: Any) -> Tensor:
    """The last rows."""
    codes, scales = (x[-64:] if x.dim() else x for x in results[:2])
    return (codes.float().view(scales.numel(), -1) * scales.view(-1, 1)).flatten()


def all_values(run: Any, kind: str, sets: list[tuple[Tensor, ...]]) -> Tensor:
    """Of every set, as the error of one short row varies too much to be judged."""
    return torch.cat([dequantized(run(kind, *inputs)) for inputs in sets])


def random_inputs(rows: int, width: int) -> tuple[Tensor, ...]:
    x, other = (torch.randn(rows, width, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    return x, torch.full((), 0.02, device="cuda"), other, torch.rand_like(x[0])


def measure(case: tuple[str, int], all_rows: list[int]) -> list[dict[str, Any]]:
    torch._dynamo.config.recompile_limit = 2 * len(all_rows)
    torch.manual_seed(0)
    kind, width = case
    tune = CachingAutotuner.benchmark_all_configs

    def tune_alone(*args: Any, **kwargs: Any) -> Any:
        with harness.the_gpu():
            return tune(*args, **kwargs)

    candidates = {
        "Inductor": torch.compile(program, dynamic=False),
        "fa_fused": torch.compile(program, backend=fa_fused.backend(strict=True), dynamic=False),
        "Triton": functools.partial(by_kernel, "triton", 16),
        "CUDA": functools.partial(by_kernel, "cuda", 16),
        "CUDA x4": functools.partial(by_kernel, "cuda", 4),
    }
    with mock.patch.object(CachingAutotuner, "benchmark_all_configs", tune_alone):
        for rows, run in itertools.product(all_rows, candidates.values()):
            run(kind, *random_inputs(rows, width))
            torch.cuda.synchronize()
    torch.cuda.empty_cache()
    harness.wait_for_all()

    results = []
    with harness.the_gpu():
        for rows in all_rows:
            make = functools.partial(random_inputs, rows, width)
            sets = harness.rotated_past_l2(make, rows * width * 2, MOST_SETS)
            expected = all_values(program, kind, sets)
            for name, run in candidates.items():
                harness.checked_error(name, all_values(run, kind, sets), expected, ERROR_LIMIT)
            steps = {
                name: [functools.partial(run, kind, *inputs) for inputs in sets]
                for name, run in candidates.items()
            }
            us = harness.median_us(steps, rounds=5, sample_us=1500)
            moved = rows * width * KINDS[kind][2]
            results.append({"kind": kind, "width": width, "rows": rows, "bytes": moved, "us": us})
        del sets, steps
        torch.cuda.empty_cache()
    return results


def plot(results: list[dict[str, Any]], limit: float, path: Path) -> None:
    import matplotlib.pyplot as plt

    kinds, widths = (list(dict.fromkeys(r[key] for r in results)) for key in ("kind", "width"))
    width = widths[len(widths) // 2]
    figure, axes = plt.subplots(2, 3, figsize=(11, 6), sharex=True, sharey=True, layout="tight")
    for kind, axis in zip(kinds, axes.flat, strict=False):
        found = [r for r in results if (r["kind"], r["width"]) == (kind, width)]
        for name in ("CUDA", "CUDA x4", "Triton", "Inductor"):
            rates = [r["bytes"] / r["us"][name] / 1e6 for r in found]
            axis.plot([r["rows"] for r in found], rates, marker=".", label=name)
        axis.axhline(limit, color="grey", linestyle=":", label="read rate")
        axis.set(title=kind, xscale="log", xlabel=f"rows of {width}", ylabel="TB/s")
        axis.label_outer()
    axes.flat[0].legend(loc="center left")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--widths", nargs="+", type=int, default=[576, 4096, 14336])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 512, 4096, 32768])
    parser.add_argument("--jobs", type=int, default=harness.DEFAULT_JOBS, help="cases at a time")
    parser.add_argument("--json", type=Path, default=Path("results/quant.json"))
    parser.add_argument("--plot", type=Path, help="needs matplotlib")
    options = parser.parse_args()
    harness.require_gpu()
    cases = list(itertools.product(options.kinds, options.widths))
    each = functools.partial(measure, all_rows=options.rows)
    results = list(itertools.chain(*harness.in_processes(each, cases, options.jobs)))
    limit = harness.read_rate()
    rows = [
        [
            f"{r['kind']} {r['rows']}x{r['width']}",
            *(f"{us:.1f}" for us in r["us"].values()),
            f"{r['us']['Inductor'] / r['us']['fa_fused']:.2f}x",
            f"{r['bytes'] / r['us']['fa_fused'] / 1e6 / limit:.0%}",
        ]
        for r in results
    ]
    harness.print_table(["us", *results[0]["us"], "gain", f"of {limit:.2f} TB/s"], rows)
    harness.save(options.json, [*results, {"case": "read rate", "tb_per_s": limit}])
    if options.plot:
        plot(results, limit, options.plot)


if __name__ == "__main__":
    main()
