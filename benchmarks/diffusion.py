"""Blocks of Flux and of Wan 14B at full width, with torchao's PerRow FP8, beside stock Inductor.

    python benchmarks/diffusion.py [--models flux wan]

Flux has one double and two single blocks, at 1024 px. Wan has two blocks, at 480p x 81 frames. Both
have 512 text tokens and random weights. An error is that of what the blocks add, against eager.
Two sides compile all blocks as one graph. The third is `fa_fused.optimize` on the bf16 blocks.
"""

from __future__ import annotations

import argparse
import collections
import copy
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers.models.transformers import transformer_flux, transformer_wan
from torch import Tensor, nn

import fa_fused
import harness
import llama_8b

Blocks = tuple[nn.ModuleList, Tensor, Callable[[Any, Tensor], Tensor]]  # with an input and a step
KINDS = {
    "matmuls": "nvjet|gemm|cutlass|linear_kernel",
    "attention": "prefill_kernel|sdpa|flash|fmha",
}


def rotary_tables(*shape: int) -> tuple[Tensor, Tensor]:
    angles = (torch.rand(*shape, 64) * 6).repeat_interleave(2, -1)
    return angles.cos(), angles.sin()


def flux() -> Blocks:
    kinds = (
        transformer_flux.FluxTransformerBlock,
        *[transformer_flux.FluxSingleTransformerBlock] * 2,
    )
    blocks = nn.ModuleList(kind(3072, 24, 128) for kind in kinds).bfloat16()
    text, time = torch.randn(1, 512, 3072).bfloat16(), torch.randn(1, 3072).bfloat16()
    tables = rotary_tables(4608)

    def step(blocks: nn.ModuleList, image: Tensor) -> Tensor:
        context = text
        for block in blocks:
            context, image = block(image, context, time, tables)
        return image

    return blocks, torch.randn(1, 4096, 3072).bfloat16(), step


def wan() -> Blocks:
    sizes = {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "cross_attn_norm": True}
    blocks = nn.ModuleList(
        transformer_wan.WanTransformerBlock(**sizes) for _ in range(2)
    ).bfloat16()
    text, time = torch.randn(1, 512, 5120).bfloat16(), torch.randn(1, 6, 5120).bfloat16()
    tables = rotary_tables(1, 32760, 1)

    def step(blocks: nn.ModuleList, video: Tensor) -> Tensor:
        for block in blocks:
            video = block(video, text, time, tables)
        return video

    return blocks, torch.randn(1, 32760, 5120).bfloat16(), step


MODELS = {"flux": flux, "wan": wan}


def kernel_times(step: harness.Step) -> dict[str, float]:
    """In us, by name. A kernel that starts early, under PDL, counts from the end of the last."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(3):
            graph.replay()
        torch.cuda.synchronize()
    events = [x for x in profile.profiler.kineto_results.events() if x.device_type().name == "CUDA"]
    times, until = collections.defaultdict(float), 0
    for event in sorted(events, key=lambda x: x.end_ns()):
        times[event.name()] += (event.end_ns() - max(event.start_ns(), until)) / 3e3
        until = event.end_ns()
    return dict(times)


def measure(name: str) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        blocks, x, step = MODELS[name]()
    blocks._repeated_blocks = [type(block).__name__ for block in blocks]  # as the whole model has
    optimized = fa_fused.optimize(copy.deepcopy(blocks.eval()), strict=True)
    llama_8b.quantize_linears(blocks)
    backends = {"stock": "inductor", "fa_fused": fa_fused.backend(strict=True)}
    steps = {
        side: [functools.partial(torch.compile(step, backend=each), blocks, x)]
        for side, each in backends.items()
    }
    steps["optimize"] = [functools.partial(step, optimized, x)]
    added = step(blocks, x).float() - x
    errors = {
        side: harness.checked_error(side, run().float() - x, added, 0.1)
        for side, (run,) in steps.items()
    }
    harness.wait_for_all()
    with harness.the_gpu():
        results = []
        for side, total in harness.median_us(steps).items():
            kernels, by_kind = kernel_times(steps[side][0]), dict.fromkeys([*KINDS, "rest"], 0.0)
            for kernel, us in kernels.items():
                by_kind[next((k for k in KINDS if re.search(KINDS[k], kernel)), "rest")] += us
            figures = {"us": total, **by_kind, "error": errors[side], "kernels": kernels}
            results.append({"model": name, "side": side, **figures})
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--json", type=Path, default=Path("results/diffusion.json"))
    options = parser.parse_args()
    harness.require_gpu()
    by_model = harness.in_processes(measure, options.models, len(MODELS))
    harness.save(options.json, [each for sides in by_model for each in sides])
    columns = "us", *KINDS, "rest"
    rows = [
        [
            x["model"],
            x["side"],
            *(f"{x[c]:.0f}" for c in columns),
            f"{sides[0]['us'] / x['us']:.2f}x",
            f"{x['error']:.3f}",
        ]
        for sides in by_model
        for x in sides
    ]
    harness.print_table(["blocks", "side", *columns, "speed-up", "error"], rows)


if __name__ == "__main__":
    main()
