"""Paged attention over an FP8 cache, beside FlashInfer's TRTLLM kernel (XQA) if that is installed.

    python benchmarks/paged.py

Llama-3-8B heads (32 query, 8 KV, size 128), pages of 64 in random order, random normal data.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import fa_fused
import harness

HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 64
DECODE = ((1, 4096), (1, 65536), (16, 4096), (64, 4096), (64, 16384), (256, 1024))
WINDOW = 4096
# Ours rounds the query to FP8. XQA also rounds the softmax weights.
ERROR_LIMITS = {"fa_fused": 0.04, "XQA": 0.065}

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
    kernels = {"fa_fused": lambda inputs: fa_fused.paged_attention(*inputs, window=window)}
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, default=Path("results/paged.json"))
    options = parser.parse_args()
    harness.require_gpu()
    results = [compare(*shape) for shape in DECODE]
    results += [compare(1, length, WINDOW) for length in (2 * WINDOW, 1 << 20)]
    rows = []
    for result in results:
        ours, peer = result["us"]["fa_fused"], result["us"].get("XQA")
        beside = [f"{peer:.1f}", f"{peer / ours:.2f}x"] if peer else ["", ""]
        rows.append([result["case"], f"{ours:.1f}", f"{result['tb_per_s']:.2f}", *beside])
    harness.print_table(["decode", "fa_fused, us", "TB/s", "XQA, us", "gain"], rows)
    harness.save(options.json, results)


if __name__ == "__main__":
    main()
