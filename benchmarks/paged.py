"""Paged attention over an FP8 cache, beside FlashInfer's TRTLLM kernel (XQA) if that is installed.

    python benchmarks/paged.py [--tables decode window prefill]

Llama-3-8B heads (32 query, 8 KV, size 128), pages of 64 in random order, random normal data.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import statistics
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import attention
import fa_fused
import harness

HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 64
DECODE = ((1, 4096), (1, 65536), (16, 4096), (64, 4096), (64, 16384), (256, 1024))
WINDOW = 4096
PREFILL_ROUNDS = 101  # so that both medians come from after the power limit has set in
# Ours rounds the query to FP8. XQA also rounds the softmax weights.
ERROR_LIMITS = {"fa_fused": 0.04, "Triton": 0.04, "XQA": 0.065}

Inputs = tuple[torch.Tensor, ...]


def random_inputs(batch: int, length: int) -> Inputs:
    pages = batch * length // PAGE
    caches = torch.randn(2, pages, KV_HEADS, PAGE, DIM, device="cuda", dtype=torch.bfloat16)
    return (
        torch.randn(batch, HEADS, DIM, device="cuda", dtype=torch.bfloat16),
        *caches.to(torch.float8_e4m3fn),
        torch.randperm(pages, device="cuda", dtype=torch.int32).view(batch, -1),
        torch.full((batch,), length, device="cuda", dtype=torch.int32),
    )


def last_sequence_by_torch(inputs: Inputs, window: int | None) -> torch.Tensor:
    q, k_cache, v_cache, tables, _ = inputs
    pages = tables[-1, -(window or 0) // PAGE :].long()
    k, v = (cache[pages].float().transpose(0, 1).flatten(1, 2) for cache in (k_cache, v_cache))
    grouped = q[-1].float().view(KV_HEADS, -1, DIM)
    return F.scaled_dot_product_attention(grouped, k, v).reshape(HEADS, DIM)


def by_xqa(workspace: torch.Tensor, inputs: Inputs) -> torch.Tensor:
    from flashinfer.decode import trtllm_batch_decode_with_kv_cache

    q, k, v, tables, lengths = inputs
    return trtllm_batch_decode_with_kv_cache(
        q, (k, v), workspace, tables, lengths, tables.shape[1] * PAGE, bmm1_scale=DIM**-0.5
    )


def compare(batch: int, length: int, window: int | None = None) -> dict[str, Any]:
    read_bytes = batch * (window or length) * KV_HEADS * DIM * 2
    sets = harness.rotated_past_l2(lambda: random_inputs(batch, length), read_bytes)
    kernels = {
        name: lambda inputs, by=by: fa_fused.paged_attention(*inputs, window=window, backend=by)
        for name, by in (("fa_fused", "auto"), ("Triton", "triton"))
    }
    if window is None and importlib.util.find_spec("flashinfer"):
        workspace = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
        kernels["XQA"] = functools.partial(by_xqa, workspace)
    expected = last_sequence_by_torch(sets[0], window)
    errors = {
        name: harness.checked_error(name, kernel(sets[0])[-1], expected, ERROR_LIMITS[name])
        for name, kernel in kernels.items()
    }
    us = harness.median_us(
        {name: [functools.partial(run, each) for each in sets] for name, run in kernels.items()}
    )
    case = f"{batch}x{length}" + (f", window {window}" if window else "")
    return {"case": case, "us": us, "error": errors, "tb_per_s": read_bytes / us["fa_fused"] / 1e6}


def decode_table() -> list[dict[str, Any]]:
    results = [compare(*shape) for shape in DECODE]
    rows, gains = [], []
    for result in results:
        us = result["us"]
        rows.append([result["case"], f"{us['fa_fused']:.1f}", f"{result['tb_per_s']:.2f}"])
        rows[-1] += [f"{us['Triton']:.1f}", "", ""]
        if "XQA" in us:
            gains.append(us["XQA"] / us["fa_fused"])
            rows[-1][-2:] = f"{us['XQA']:.1f}", f"{gains[-1]:.2f}x"
    harness.print_table(["decode, us", "fa_fused", "TB/s", "Triton", "XQA", "gain"], rows)
    if gains:
        print(f"Geometric mean over XQA: {statistics.geometric_mean(gains):.3f}x")
    read_rate = harness.read_rate()
    print(f"The best read rate of this card: {read_rate:.2f} TB/s\n")
    return [*results, {"case": "read rate", "tb_per_s": read_rate}]


def window_table() -> list[dict[str, Any]]:
    results = [compare(1, length, WINDOW) for length in (2 * WINDOW, 1 << 20)]
    rows = [[result["case"], f"{result['us']['fa_fused']:.1f}"] for result in results]
    harness.print_table(["decode, us", "fa_fused"], rows)
    return results


def prefill_steps(length: int) -> dict[str, harness.Step]:
    """One prompt, from bf16 Q, K and V. Paged, that takes `append_kv` first."""
    dense = attention.random_inputs(1, length, length)
    q, k, v = (x[0].transpose(0, 1).contiguous() for x in dense[:3])
    _, *caches, tables, lengths = random_inputs(1, length)
    slots = (tables[0, :, None] * PAGE + torch.arange(PAGE, device="cuda")).flatten()
    edges = F.pad(lengths, (1, 0))

    def paged() -> torch.Tensor:
        fa_fused.append_kv(k, v, *caches, slots)
        out = fa_fused.paged_attention(q, *caches, tables, lengths, cu_seqlens_q=edges)
        return out.transpose(0, 1)[None]

    by_us = attention.by_us("CUDA FP8", True, None, dense)
    by_us = by_us or attention.by_us("Triton FP8", True, None, dense)
    steps = {"torch": attention.by_torch(True, None, dense), "dense": by_us, "paged": paged}
    for name in ("dense", "paged"):
        result = attention.dequantized(steps[name]())
        harness.checked_error(name, result, steps["torch"](), attention.FP8_ERROR_LIMIT)
    return steps


def prefill_table() -> list[dict[str, Any]]:
    results = []
    for length in (2048, 8192, 32768):
        make = functools.partial(prefill_steps, length)
        sets = harness.rotated_past_l2(make, length * (HEADS + 2 * KV_HEADS) * DIM * 2)
        steps = {name: [each[name] for each in sets] for name in ("dense", "paged")}
        us = harness.median_us(steps, PREFILL_ROUNDS)
        results.append({"case": f"prefill 1x{length}", "us": us})
    rows = [
        [r["case"], f"{dense:.0f}", f"{paged:.0f}", f"{paged / dense:.2f}"]
        for r in results
        for dense, paged in [r["us"].values()]
    ]
    harness.print_table(["FP8, us", "dense", "paged", "ratio"], rows)
    return results


TABLES = {"decode": decode_table, "window": window_table, "prefill": prefill_table}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--json", type=Path, default=Path("results/paged.json"))
    options = parser.parse_args()
    harness.require_gpu()
    harness.save(options.json, [result for table in options.tables for result in TABLES[table]()])


if __name__ == "__main__":
    main()
