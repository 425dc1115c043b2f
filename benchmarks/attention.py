"""The attention kernels alone, beside torch's default SDPA (cuDNN on Hopper) in bf16.

    python benchmarks/attention.py [--tables prefill masks decode]

Llama-3-8B heads (32 query, 8 KV, size 128), on random normal data.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import harness
from fa_kernels.call import AttentionCall, AttentionInputs, empty_outputs, mask_kind_of
from fa_kernels.plan import prefill_tiling
from fa_kernels.target import target_of
from fa_kernels.triton.attention import attention, prefill_operands
from fa_kernels.triton.mask_summary import summarize_mask
from fa_kernels.triton.prefill import prefill

HEADS, KV_HEADS, DIM = 32, 8, 128
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
# One rounding to e4m3 costs 0.027, and FP8 attention has four: Q, K, P and V.
ERROR_LIMITS = {BF16: 0.008, E4M3: 0.065, torch.int8: 0.065}

# Given the inputs, a candidate returns the step to time, which returns the attention output.
Candidate = Callable[[AttentionInputs], harness.Step]


def random_inputs(batch: int, q_len: int, kv_len: int) -> AttentionInputs:
    shapes = (batch, HEADS, q_len, DIM), *[(batch, KV_HEADS, kv_len, DIM)] * 2
    return AttentionInputs(*(torch.randn(shape, device="cuda", dtype=BF16) for shape in shapes))


def by_torch(causal: bool, mask: torch.Tensor | None, inputs: AttentionInputs) -> harness.Step:
    if mask is not None and mask.dtype == torch.bool:  # converted once, as our summary is made once
        mask = torch.where(mask, 0, -65536).to(BF16)
    sdpa = F.scaled_dot_product_attention
    return functools.partial(sdpa, *inputs[:3], mask, is_causal=causal, enable_gqa=True)


def by_triton(
    query_dtype: torch.dtype,
    causal: bool,
    mask: torch.Tensor | None,
    inputs: AttentionInputs,
    kernel_alone: bool = False,
) -> harness.Step:
    batch, _, q_len, _ = inputs.q.shape
    call = AttentionCall(
        target_of(inputs.q.device), BF16, batch, HEADS, KV_HEADS, q_len, inputs.k.shape[2],
        DIM, DIM, DIM**-0.5, query_dtype, BF16, causal,
        mask_kind=None if mask is None else mask_kind_of(mask.dtype, mask.shape[1:3] != (1, 1)),
    )  # fmt: skip
    if mask is not None:
        tiling = prefill_tiling(call)
        tiles, seen = summarize_mask(mask, tiling.rows, tiling.keys)
        inputs = inputs._replace(mask=mask, tiles=tiles, seen=seen)
    if not kernel_alone:
        return lambda: attention(call, inputs, False).out
    operands, outputs = prefill_operands(call, inputs), empty_outputs(inputs.q, DIM)

    def step() -> torch.Tensor:
        prefill(call, inputs, outputs, None, operands)
        return outputs.out

    return step


def compare(
    case: str, shape: tuple[int, int, int], causal: bool, mask: torch.Tensor | None = None
) -> dict[str, Any]:
    batch, q_len, kv_len = shape
    ours = {"bf16": (BF16, False)}
    if q_len > 1:
        ours |= {"FP8": (E4M3, False), "FP8 kernel alone": (E4M3, True)}
    if q_len > 1 and mask is None:
        ours["INT8"] = (torch.int8, False)
    size = batch * (q_len * HEADS + 2 * kv_len * KV_HEADS) * DIM * 2
    sets = harness.rotated_past_l2(lambda: random_inputs(*shape), size)
    steps = {"torch": [by_torch(causal, mask, inputs) for inputs in sets]}
    expected, errors = steps["torch"][0](), {}
    for name, (dtype, alone) in ours.items():
        steps[name] = [by_triton(dtype, causal, mask, inputs, alone) for inputs in sets]
        errors[name] = harness.checked_error(name, steps[name][0](), expected, ERROR_LIMITS[dtype])
    return {"case": case, "us": harness.median_us(steps), "error": errors}


def prefill_table() -> Iterator[dict[str, Any]]:
    for length in (128, 512, 2048, 4096, 8192, 32768):
        result = compare(f"causal 1x{length}", (1, length, length), causal=True)
        flops = 2 * HEADS * length**2 * DIM
        yield result | {"tflops": {name: flops / us / 1e6 for name, us in result["us"].items()}}


def masks_table() -> Iterator[dict[str, Any]]:
    for length in (512, 4096):
        i = torch.arange(length, device="cuda")
        masks = {
            "padding": (i < length * 7 // 8)[None],
            "dense causal": i <= i[:, None],
            "dense random": torch.rand(length, length, device="cuda") < 0.5,
            "additive random": torch.randn(length, length, device="cuda", dtype=BF16),
        }
        for name, mask in masks.items():
            yield compare(f"{name} 2x{length}", (2, length, length), False, mask[None, None])


def decode_table() -> Iterator[dict[str, Any]]:
    for batch, length in ((1, 4096), (1, 65536), (16, 4096), (64, 4096), (256, 1024)):
        yield compare(f"decode {batch}x{length}", (batch, 1, length), causal=False)


TABLES = {"prefill": prefill_table, "masks": masks_table, "decode": decode_table}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--json", type=Path, default=Path("results/attention.json"))
    options = parser.parse_args()
    harness.require_gpu()
    results = []
    for table in options.tables:
        found = list(TABLES[table]())
        rows = [
            [r["case"], *(f"{us:.1f} ({r['us']['torch'] / us:.2f}x)" for us in r["us"].values())]
            for r in found
        ]
        harness.print_table(["us (gain over torch)", *found[0]["us"]], rows)
        results += found
    harness.save(options.json, results)


if __name__ == "__main__":
    main()
