"""The attention kernels alone, beside torch's default SDPA (cuDNN on Hopper) in bf16.

    python benchmarks/attention.py [--tables prefill masks decode]

Llama-3-8B heads (32 query, 8 KV, size 128), on random normal data. With the flashinfer and
cudnn extras, causal prefill also runs FlashAttention-3 and cuDNN in FP8.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import fp8_peers
import harness
from fa_kernels.attention.cuda.prefill import attend_to_tiles
from fa_kernels.attention.cuda.schedule import prefill_schedule
from fa_kernels.attention.cuda.tiles import Tiles, quantized_tiles
from fa_kernels.attention.mask import GROUP_KEYS, SUMMARIZE_MASK
from fa_kernels.attention.op import describe_dense
from fa_kernels.attention.schedule import prefill_tiling
from fa_kernels.attention.selection import BACKENDS, Policy, select
from fa_kernels.attention.spec import AttentionSpec, DenseInputs, Epilogue
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.execute import execute
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.target import current_target

HEADS, KV_HEADS, DIM = 32, 8, 128
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
# One rounding to e4m3 costs 0.027, and FP8 attention has four: Q, K, P and V. Some routes also
# round the output.
ERROR_LIMITS = {"torch": 0.008, "Triton bf16": 0.008, "node": 0.08, "cuDNN FP8": 0.16}
ERROR_LIMITS["cuDNN FP8 from bf16"] = ERROR_LIMITS["cuDNN FP8"]
FP8_ERROR_LIMIT = 0.065
# name: (backend, query dtype, output quant). "kernel" leaves out quantizing K and V.
OURS = {
    "Triton bf16": ("triton", BF16, None),
    "Triton FP8": ("triton", E4M3, None),
    "CUDA FP8": ("cuda", E4M3, None),
    "CUDA INT8": ("cuda", torch.int8, None),
    "kernel": ("cuda", E4M3, None),
    "auto": ("auto", BF16, None),
    "node": ("cuda", E4M3, QuantScheme("token")),
}


def random_inputs(
    batch: int,
    q_len: int,
    kv_len: int,
    heads: int = HEADS,
    kv_heads: int = KV_HEADS,
    dim: int = DIM,
) -> DenseInputs:
    shapes = (batch, heads, q_len, dim), *[(batch, kv_heads, kv_len, dim)] * 2
    return DenseInputs(*(torch.randn(shape, device="cuda", dtype=BF16) for shape in shapes))


def by_torch(causal: bool, mask: torch.Tensor | None, inputs: DenseInputs) -> harness.Step:
    if mask is not None and mask.dtype == torch.bool:  # converted once, as our summary is made once
        mask = torch.where(mask, 0, -65536).to(BF16)
    sdpa = F.scaled_dot_product_attention
    return functools.partial(sdpa, *inputs[:3], mask, is_causal=causal, enable_gqa=True)


def plan_call(plan: Plan, *buffers: Any, backend: str, spec: AttentionSpec) -> Any:
    return BACKENDS[backend].plan(plan, spec, DenseInputs(*buffers), None)[:2]


def plan_tiles(plan: Plan, *buffers: Any, spec: AttentionSpec) -> Any:
    return quantized_tiles(plan, spec, DenseInputs(*buffers))[:5]


def plan_kernel(plan: Plan, *buffers: Any, spec: AttentionSpec) -> Any:
    tiles, inputs = Tiles(*buffers[:5]), DenseInputs(*buffers[5:])
    return attend_to_tiles(plan, spec, inputs, prefill_schedule(spec), tiles)[:2]


def by_us(
    name: str, causal: bool, mask: torch.Tensor | None, inputs: DenseInputs
) -> harness.Step | None:
    backend, query_dtype, quant = OURS[name]
    inputs = inputs._replace(mask=mask)
    # `auto` may pick torch's kernel, and so gets torch's layout.
    epilogue = Epilogue(quant, heads_first=name == "auto")
    spec = describe_dense(
        inputs, current_target(), inputs.q.shape[3] ** -0.5, causal, None, epilogue
    )
    spec = dataclasses.replace(spec, query_dtype=query_dtype)
    if backend == "auto":
        backend, spec, *_ = select(spec, Policy(), is_fp8_already=True)
    if BACKENDS[backend].unsupported(spec):
        return None
    if mask is not None:
        tiles, key_mask = SUMMARIZE_MASK(mask, *prefill_tiling(spec)[:2])
        inputs = inputs._replace(tiles=tiles, key_mask=key_mask)
        if spec.quantizes_keys:
            groups = GROUP_KEYS(None, mask, spec.queries.length, spec.kv.length, causal)
            inputs = inputs._replace(key_groups=groups)
    if name != "kernel":
        return functools.partial(execute, plan_call, *inputs, backend=backend, spec=spec)
    operands = execute(plan_tiles, *inputs, spec=spec)
    return functools.partial(execute, plan_kernel, *operands, *inputs, spec=spec)


def dequantized(result: Any) -> torch.Tensor:
    """A step gives the output, or the output and its scales."""
    if isinstance(result, torch.Tensor):
        return result
    out, scales = result
    if scales.numel() == 0:
        return out
    return out.float() * (scales[:, None] if scales.dim() else scales)


def checked_steps(
    names: list[str],
    shape: tuple[int, ...],
    causal: bool,
    mask: torch.Tensor | None = None,
    most_sets: int = 1 << 20,
) -> tuple[dict[str, list[harness.Step]], dict[str, float]]:
    """Torch's and each named candidate's steps, and their errors. ``shape``: of `random_inputs`."""
    make = functools.partial(random_inputs, *shape)
    sets = harness.rotated_past_l2(make, sum(x.nbytes for x in make()[:3]), most_sets)
    steps = {"torch": [by_torch(causal, mask, inputs) for inputs in sets]}
    for name in names:
        if name in OURS:
            steps[name] = [by_us(name, causal, mask, inputs) for inputs in sets]
        else:
            steps[name] = [fp8_peers.installed()[name](*inputs[:3]) for inputs in sets]
    steps = {name: each for name, each in steps.items() if each[0] is not None}
    expected = steps["torch"][0]()
    errors = {
        name: harness.checked_error(
            name, dequantized(each[0]()), expected, ERROR_LIMITS.get(name, FP8_ERROR_LIMIT)
        )
        for name, each in steps.items()
    }
    return steps, errors


def compare(case: str, *arguments: Any, **options: Any) -> dict[str, Any]:
    steps, errors = checked_steps(*arguments, **options)
    return {"case": case, "us": harness.median_us(steps), "error": errors}


def prefill_table() -> Iterator[dict[str, Any]]:
    for length in (128, 512, 1024, 2048, 2560, 4096, 8192, 32768):
        names = [*OURS, *fp8_peers.installed()]
        result = compare(f"causal 1x{length}", names, (1, length, length), causal=True)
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
            shape = 2, length, length
            yield compare(f"{name} 2x{length}", list(OURS)[:3], shape, False, mask[None, None])


def decode_table() -> Iterator[dict[str, Any]]:
    for batch, length in ((1, 4096), (1, 65536), (16, 4096), (64, 4096), (256, 1024)):
        yield compare(f"decode {batch}x{length}", ["Triton bf16"], (batch, 1, length), False)


TABLES = {"prefill": prefill_table, "masks": masks_table, "decode": decode_table}


def timing(us: dict[str, float], name: str) -> str:
    return f"{us[name]:.1f} ({us['torch'] / us[name]:.2f}x)" if name in us else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--json", type=Path, default=Path("results/attention.json"))
    options = parser.parse_args()
    harness.require_gpu()
    results = []
    for table in options.tables:
        found = list(TABLES[table]())
        names = list(found[0]["us"])
        rows = [[r["case"], *(timing(r["us"], name) for name in names)] for r in found]
        harness.print_table(["us (gain over torch)", *names], rows)
        results += found
    harness.save(options.json, results)


if __name__ == "__main__":
    main()
