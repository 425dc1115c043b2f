"""Ragged batches in vLLM's cache, with pages of 16, beside vLLM's FlashAttention-3.

    python benchmarks/ragged.py

Heads are 32 / 8 of 128, and the tables have room for 128k tokens. As in the plug-in, decodes and
prompts are a call each. Over an FP8 cache, FlashAttention gets its query quantized already.
"""

from __future__ import annotations

import argparse
import random
from pathlib import Path
from typing import Any

import torch

import fa_fused
import harness

HEADS, KV_HEADS, DIM, PAGE, WIDTH = 32, 8, 128, 16, 8192
E4M3 = torch.float8_e4m3fn
Requests = list[tuple[int, int]]  # new tokens, and all tokens


def cases() -> dict[str, Requests]:
    pick = random.Random(0).uniform

    def lengths(count: int, low: int, high: int) -> list[int]:
        return [round(2 ** pick(low, high)) for _ in range(count)]

    decodes = [(1, n) for n in lengths(256, 6, 12)]
    return {
        "1 decode at 640": [(1, 640)],
        "16 decodes at 1k": [(1, 1088)] * 16,
        "256 decodes at 1k": [(1, 1088)] * 256,
        "64 decodes, 64 to 4k": decodes[:64],
        "256 decodes, 64 to 4k": decodes,
        "255 decodes to 4k, and one at 32k": [*decodes[1:], (1, 32768)],
        "64 x 4 draft tokens, 64 to 4k": [(4, n) for _, n in decodes[:64]],
        "64 decodes and a prompt of 200": [*decodes[:64], (200, 200)],
        "256 decodes and 12 prompts to 2k": decodes + [(n, n) for n in lengths(12, 5, 11)],
        "64 decodes and a chunk of 8k at 32k": [*decodes[:64], (8192, 32768)],
    }


class Batch:
    def __init__(self, requests: Requests, dtype: torch.dtype) -> None:
        self.requests = requests
        counts, lengths = torch.tensor(requests, dtype=torch.int32).T
        self.lengths, self.edges = (
            lengths.contiguous(),
            torch.cat([counts[:1] * 0, counts]).cumsum(0).int(),
        )
        is_used = torch.arange(WIDTH) * PAGE < lengths[:, None]
        self.tables = torch.zeros(len(requests), WIDTH, dtype=torch.int32)
        self.tables[is_used] = torch.randperm(pages := int(is_used.sum()), dtype=torch.int32)
        cache = torch.randn(pages, PAGE, KV_HEADS, 2 * DIM).to(dtype).transpose(1, 2)
        self.k, self.v = cache.chunk(2, 3)
        self.q = torch.randn(int(counts.sum()), HEADS, DIM).bfloat16()
        self.q_as_cache, self.scale = self.q.to(dtype), torch.ones(1)
        self.decodes = sum(new == 1 for new, _ in requests)
        self.prompt_edges = self.edges[self.decodes :] - self.decodes

    def ours(self) -> list[torch.Tensor]:
        options: Any = {"k_scale": self.scale, "v_scale": self.scale}
        parts = (slice(self.decodes), None), (slice(self.decodes, None), self.prompt_edges)
        return [
            fa_fused.paged_attention(
                self.q[rows], self.k, self.v, self.tables[rows], self.lengths[rows],
                cu_seqlens_q=edges, **options,
            )
            for rows, edges in parts
            if self.requests[rows]
        ]  # fmt: skip

    def flash(self) -> list[torch.Tensor]:
        from vllm.vllm_flash_attn import flash_attn_varlen_func

        scale = self.scale.expand(len(self.requests), KV_HEADS) if self.k.dtype == E4M3 else None
        longest_query, longest = map(max, zip(*self.requests, strict=True))
        out = flash_attn_varlen_func(
            self.q_as_cache, self.k.transpose(1, 2), self.v.transpose(1, 2),
            max_seqlen_q=longest_query, cu_seqlens_q=self.edges, max_seqlen_k=longest,
            seqused_k=self.lengths, block_table=self.tables, causal=True, fa_version=3,
            q_descale=scale, k_descale=scale, v_descale=scale,
        )  # fmt: skip
        return [out]


def measure(name: str, requests: Requests, dtype: torch.dtype) -> dict[str, Any]:
    size = sum(length for _, length in requests) * KV_HEADS * 2 * DIM * dtype.itemsize
    batches = harness.rotated_past_l2(lambda: Batch(requests, dtype), size, most=24)
    ours, flash = (torch.cat(run(batches[0])) for run in (Batch.ours, Batch.flash))
    error = harness.checked_error(name, ours, flash, 0.08 if dtype == E4M3 else 0.01)
    steps = {"fa_fused": [x.ours for x in batches], "flash": [x.flash for x in batches]}
    return {"case": name, "cache": str(dtype), "difference": error, **harness.median_us(steps)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, default=Path("results/ragged.json"))
    options = parser.parse_args()
    harness.require_gpu()
    with torch.device("cuda"):
        results = [measure(*case, x) for x in (E4M3, torch.bfloat16) for case in cases().items()]
    harness.save(options.json, results)
    rows = [
        [
            x["cache"],
            x["case"],
            f"{x['flash']:.1f}",
            f"{x['fa_fused']:.1f}",
            f"{x['flash'] / x['fa_fused']:.2f}x",
        ]
        for x in results
    ]
    harness.print_table(
        ["cache", "batch", "FlashAttention-3, us", "fa_fused, us", "speed-up"], rows
    )


if __name__ == "__main__":
    main()
