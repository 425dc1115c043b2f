"""What all benchmarks share: timing by CUDA-graph replay, result checks, and the JSON record."""

from __future__ import annotations

import importlib.metadata
import json
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl

Inputs = TypeVar("Inputs")
Step = Callable[[], Any]
DEFAULT_JOBS = os.cpu_count() or 1


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU.")


def rotated_past_l2(
    make: Callable[[], Inputs], size_bytes: int, most: int = 1 << 20
) -> list[Inputs]:
    """Enough input sets that each has left the L2 cache before its turn comes again."""
    l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
    return [make() for _ in range(min(-(-3 * l2_bytes // size_bytes), most))]


def _replay_us(graph: torch.cuda.CUDAGraph, times: int) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the GPU busy while the timed replays are queued
    start.record()
    for _ in range(times):
        graph.replay()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) * 1e3 / times


def median_us(
    candidates: dict[str, Sequence[Step]], rounds: int = 7, sample_us: int = 8000
) -> dict[str, float]:
    """The median time of one step for each candidate.

    A candidate's steps, one for each input set, are captured in one CUDA graph. The candidates
    take turns, so that a drifting clock or temperature falls on all alike.
    """
    graphs, repeats = {}, {}
    for name, steps in candidates.items():
        steps[0]()
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name]):
            for step in steps:
                step()
        repeats[name] = max(1, round(sample_us / _replay_us(graphs[name], 1)))
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(rounds):
        for name, graph in graphs.items():
            samples[name].append(_replay_us(graph, repeats[name]) / len(candidates[name]))
    return {name: statistics.median(values) for name, values in samples.items()}


@triton.jit
def _read_kernel(words, sums, BLOCK: tl.constexpr):  # noqa: ANN001, ANN202
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(words + offsets)))


def read_rate() -> float:
    """In TB/s: the best of some kernels that only read 2 GiB."""
    words = torch.randint(1 << 30, (1 << 29,), device="cuda", dtype=torch.int32)
    sums = words.new_empty(1 << 20)
    steps = {
        str(block): [lambda b=block: _read_kernel[(len(words) // b,)](words, sums, b, num_warps=8)]
        for block in (4096, 16384)
    }
    return words.nbytes / min(median_us(steps).values()) / 1e6


def in_processes(measure: Callable[[Inputs], Any], cases: Sequence[Inputs], jobs: int) -> list[Any]:
    """Each case compiles in a process of its own, calls `wait_for_all`, and takes `the_gpu`."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    results, context = [], multiprocessing.get_context("spawn")
    for first in range(0, len(cases), jobs):
        some = cases[first : first + jobs]
        shared = context.Lock(), context.Barrier(len(some))
        with ProcessPoolExecutor(len(some), context, _share, shared) as pool:
            runs = [pool.submit(_measure_or_release, measure, case) for case in some]
            errors = [run.exception() for run in runs]
        for error in sorted(filter(None, errors), key=lambda error: not error.args):
            raise error  # the cause, ahead of the broken barriers that it left
        results += [run.result() for run in runs]
    return results


def _share(lock: Any, barrier: Any) -> None:
    global _gpu_lock, _all_compiled
    _gpu_lock, _all_compiled = lock, barrier


def _measure_or_release(measure: Callable[[Inputs], Any], case: Inputs) -> Any:
    try:
        with torch.no_grad():
            return measure(case)
    except BaseException as error:
        if error.args:  # at once, as the others may go on compiling for minutes
            print(f"{case} failed: {error!r}", file=sys.stderr, flush=True)
        _all_compiled.abort()  # or the other cases would wait for this one for ever
        raise


def wait_for_all() -> None:
    _all_compiled.wait()


def the_gpu() -> Any:
    """A lock."""
    return _gpu_lock


def peak_bytes(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def checked_error(name: str, result: torch.Tensor, expected: torch.Tensor, limit: float) -> float:
    """The relative error of ``result``. Stops the benchmark if that is over ``limit``, or NaN."""
    error = ((result.float() - expected.float()).norm() / expected.float().norm()).item()
    if not error <= limit:
        raise RuntimeError(f"{name} is wrong: relative error {error:.3g}, limit {limit}")
    return error


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def save(path: Path, results: list[dict[str, Any]]) -> None:
    packages = ("fa-fused", "torch", "triton", "transformers", "torchao")
    record = {
        "card": torch.cuda.get_device_name(),
        "versions": {name: _version(name) for name in packages}
        | {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()},
        "results": results,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=1) + "\n")
    print(f"{record['card']}: saved to {path}")


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")
    print(flush=True)
