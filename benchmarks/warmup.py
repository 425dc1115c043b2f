"""How long `warmup` takes for one layer shape: with empty caches, then with what that run stored.

    python benchmarks/warmup.py

Llama-3-8B heads over an FP8 cache, for decode and ragged prefill, up to batch 256 and 128k keys.
"""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import fa_fused
import harness


def timed_warmup(case: str) -> dict[str, Any]:
    cache = fa_fused.PagedKVCache(1, 4, 8, 128, device="cuda", k_scale=1, v_scale=1)
    q = torch.zeros(1, 32, 128, device="cuda", dtype=torch.bfloat16)
    slots, tables = cache.allocate({0: 1}), cache.tables([0])

    def step() -> None:
        cache.append(0, q[:, :8], q[:, :8], slots)
        for edges in (None, torch.tensor([0, 1], device="cuda", dtype=torch.int32)):
            scales = {"k_scale": cache.k_scale[0], "v_scale": cache.v_scale[0]}
            fa_fused.paged_attention(
                q, cache.k[0], cache.v[0], *tables, cu_seqlens_q=edges, **scales
            )

    start = time.perf_counter()
    warm = fa_fused.warmup(step, max_batch=256, max_length=1 << 17, max_tokens=8192, progress=False)
    torch.cuda.synchronize()
    return {"case": case, "seconds": time.perf_counter() - start, "compiles": warm.compiles}


def main() -> None:
    harness.require_gpu()
    results = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = folder
        for case in ("cold", "from the disk cache"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results.append(process.submit(timed_warmup, case).result())
    rows = [[r["case"], f"{r['seconds']:.1f}", str(r["compiles"])] for r in results]
    harness.print_table(["warm-up", "seconds", "kernels"], rows)
    harness.save(Path("results/warmup.json"), results)


if __name__ == "__main__":
    main()
