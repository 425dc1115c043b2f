"""The host's time for one call, eager and compiled, without CUDA graphs.

    python benchmarks/host.py

The inputs are so small that the GPU keeps up, and nothing waits for it. Compiled cases run beside
stock Inductor, and are checked against it. The least of many rounds counts, because other work on
the host only ever adds time.
"""

from __future__ import annotations

import argparse
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fa_fused
import harness

HEADS, KV_HEADS, DIM, PAGE = 8, 2, 128, 64
CALLS, ROUNDS = 50, 100
ERROR_LIMIT = 0.08  # FP8 attention, and an FP8 output on both sides


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def per_token(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def attention(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    out = F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
    return per_token(out.transpose(1, 2).flatten(2))


def compiled_case(
    program: Callable[..., Any], inputs: list[Tensor], **settings: Any
) -> dict[str, harness.Step]:
    backends = {"fa_fused": fa_fused.backend(strict=True, **settings), "Inductor": "inductor"}
    steps = {}
    for name, backend in backends.items():
        # A code object of its own, or each call would first try the guards of the other cases.
        own = type(program)(program.__code__.replace(), program.__globals__)
        compiled = torch.compile(own, backend=backend, dynamic=False)
        steps[name] = lambda compiled=compiled: compiled(*inputs)
    ours, stock = (codes.float() * scale for codes, scale in (step() for step in steps.values()))
    harness.checked_error("fa_fused", ours, stock, ERROR_LIMIT)
    return steps


def cases() -> dict[str, dict[str, harness.Step]]:
    k_cache, v_cache = random(2, 8, KV_HEADS, PAGE, DIM).to(torch.float8_e4m3fn)
    tables = torch.arange(8, device="cuda", dtype=torch.int32)[None]
    lengths, edges = tables.new_tensor([8 * PAGE]), tables.new_tensor([0, 1])
    cache = k_cache, v_cache, tables, lengths
    scales = dict.fromkeys(("k_scale", "v_scale"), torch.ones((), device="cuda"))
    q, new, x = random(1, HEADS, DIM), random(1, KV_HEADS, DIM), random(1, 4096)
    # Each of these calls has a layout that no earlier one had, as under continuous batching.
    pool, counts = random(64, HEADS, DIM), itertools.count()
    wide_tables = tables.new_zeros(1, 8 + CALLS * ROUNDS)

    def with_new_sizes() -> Tensor:
        width, tokens = divmod(next(counts), 32)
        sized = pool[: 32 + tokens], k_cache, v_cache, wide_tables[:, : 8 + width], lengths
        return fa_fused.paged_attention(*sized, cu_seqlens_q=edges, **scales)

    eager = {
        "paged_attention": lambda: fa_fused.paged_attention(q, *cache, **scales),
        "paged_attention, new sizes": with_new_sizes,
        "append_kv": lambda: fa_fused.append_kv(new, new, k_cache, v_cache, lengths, **scales),
        "quantize_fp8": lambda: fa_fused.quantize_fp8(x, granularity="token"),
    }
    decode, prefill = (
        [random(1, HEADS, q_len, DIM), *random(2, 1, KV_HEADS, 256, DIM)] for q_len in (1, 256)
    )
    return {name: {"fa_fused": step} for name, step in eager.items()} | {
        "compiled quant": compiled_case(per_token, [x]),
        "compiled decode + quant": compiled_case(attention, decode),
        "compiled prefill + quant, Triton": compiled_case(attention, prefill),
        "compiled prefill + quant, cuDNN": compiled_case(
            attention, prefill, attention_backend="cudnn", fp8_attention="never"
        ),
        "compiled prefill + quant, FP8": compiled_case(attention, prefill, fp8_attention="always"),
    }


def least_us(steps: dict[Any, harness.Step]) -> dict[Any, float]:
    least = dict.fromkeys(steps, float("inf"))
    for _, (name, step) in itertools.product(range(ROUNDS), steps.items()):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            step()
        least[name] = min(least[name], (time.perf_counter() - start) / CALLS * 1e6)
    return least


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, default=Path("results/host.json"))
    options = parser.parse_args()
    harness.require_gpu()
    found = cases()
    us = least_us({(case, by): found[case][by] for case in found for by in found[case]})
    results = [{"case": case, "us": {by: us[case, by] for by in found[case]}} for case in found]
    rows = [[r["case"], *(f"{time:.1f}" for time in r["us"].values()), ""][:3] for r in results]
    harness.print_table(["host, us a call", "fa_fused", "stock Inductor"], rows)
    harness.save(options.json, results)


if __name__ == "__main__":
    main()
