"""``fa-fused bench``: a prompt and a decode step, against stock Inductor."""

from __future__ import annotations

import argparse
import copy
import statistics
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from fa_fused.cli import models
from fa_fused.common.tables import table
from fa_fused.compile import backend as compiler
from fa_kernels.runtime.target import target_of

_BACKENDS = {"stock Inductor": "inductor", "fa_fused": compiler.default_backend}


class _Result(NamedTuple):
    milliseconds: float
    peak_bytes: int
    error: float  # relative, against eager


def _measure(model: Any, inputs: dict[str, Any], backend: Any) -> _Result:
    """Under a CUDA graph. Each step starts from the same cache length."""
    expected = model(**copy.deepcopy(inputs))[0].float()
    compiled, inputs = torch.compile(model, backend=backend, dynamic=False), copy.deepcopy(inputs)
    layers = getattr(inputs.get("past_key_values"), "layers", [])
    states = [(vars(layer), dict(vars(layer))) for layer in layers]
    lengths = [layer.cumulative_length for layer in layers]
    before = [length.clone() for length in lengths]

    def step() -> torch.Tensor:
        for current, original in states:
            current.update(original)
        if lengths:
            torch._foreach_copy_(lengths, before)
        return compiled(**inputs)[0]

    error = ((step().float() - expected).norm() / expected.norm()).item()
    torch.cuda.reset_peak_memory_stats()
    step()
    peak_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        step()
    for _ in range(11):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop))
    return _Result(statistics.median(times), peak_bytes, error)


@torch.no_grad()
def bench(options: argparse.Namespace) -> None:
    if options.plot:
        with models.failing_as("--plot needs matplotlib", "Install it, or leave --plot out."):
            import matplotlib.pyplot as plt
        if options.plot.exists() or not options.plot.parent.is_dir():
            raise models.UsageError(f"cannot create {options.plot}; name a new file in a folder")
    target = target_of(torch.device("cuda"))
    if target is None:
        raise models.UsageError("bench needs an NVIDIA GPU; `fa-fused explain` works without one")
    if options.fp8 != "none" and not target.has_fp8:
        raise models.UsageError(f"{target} has no FP8 instructions; pass --fp8 none")
    model = models.load(options, "cuda", has_weights=not options.random)
    phases = ["prefill", "decode"] if models.is_decoder(model) else ["prefill"]
    results = {}
    with models.failing_as("the run failed", "Try fewer --tokens, --batch or --layers."):
        for phase, name in tqdm(
            [(p, n) for p in phases for n in _BACKENDS], "Compiling and timing"
        ):
            torch.manual_seed(0)
            inputs = models.made_up_inputs(model, options, phase == "decode")
            results[phase, name] = _measure(model, inputs, _BACKENDS[name])

    rows = [(torch.cuda.get_device_name(), "", "ms", "speed-up", "peak MiB", "error to eager")]
    for (phase, name), (time, peak, error) in results.items():
        gain = results[phase, "stock Inductor"].milliseconds / time
        rows.append(
            (phase, name, f"{time:.3f}", f"{gain:.2f}x", f"{peak / 2**20:.0f}", f"{error:.3f}")
        )
    print(*table(rows), sep="\n")
    if options.plot:
        figure, axes = plt.subplots(1, len(phases), squeeze=False, layout="tight")
        for phase, axis in zip(phases, axes[0], strict=True):
            axis.bar(list(_BACKENDS), [results[phase, name].milliseconds for name in _BACKENDS])
            axis.set(title=phase, ylabel="ms")
        figure.savefig(options.plot)
