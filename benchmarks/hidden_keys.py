"""How far keys that a query cannot see disturb its 8-bit result. Needs no GPU.

    python benchmarks/hidden_keys.py [--backend auto] [--length 4096]

Each case changes only tokens that the measured queries cannot see. It reports those queries'
relative error against float64, without and with the change. Data are random normal, and a bias of
n sigma is one random vector of that size for each head. Without a GPU, attention runs through
`reference`, with the rounding steps of the kernel that an sm90 GPU would get.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import LlamaConfig

import fa_fused
import harness

HEADS, DIM = 2, 128
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Change = Callable[[Tensor, Tensor], object]  # of K and V, in place


class Case(NamedTuple):
    name: str
    mask: Tensor | None  # None is causal
    measured: slice
    change: Change


def bias(keys: slice, sigma: float) -> Change:
    return lambda k, v: k[:, :, keys].add_(torch.randn_like(k[:, :, :1]) * sigma)


def times(key: int, factor: float, operand: str = "K") -> Change:
    return lambda k, v: (k if operand == "K" else v)[:, :, key].mul_(factor)


def attention_cases(length: int) -> Iterator[Case]:
    keys = torch.arange(length, device=DEVICE)
    causal, half = keys <= keys[:, None], length // 2 - 48  # not on the edge of a tile
    early, late, last_tile = slice(half), slice(half, None), slice(-128, -1)
    documents = causal & ((keys < half) == (keys[:, None] < half))
    for sigma in (2, 4, 10, 30, 1000):
        name = f"Two documents, the second with a bias of {sigma} sigma"
        yield Case(name, documents, early, bias(late, sigma))
    yield Case("Two documents, the first with 30 sigma", documents, late, bias(early, 30))
    yield Case("Causal, the later half with 30 sigma", None, early, bias(late, 30))
    additive = torch.where(causal & (keys >= half), 0, torch.finfo(torch.bfloat16).min).bfloat16()
    yield Case("Additive mask, left padding with 30 sigma", additive, late, bias(early, 30))
    window = causal & (keys > keys[:, None] - 512)
    name = "Window of 512, the earlier half with 30 sigma"
    yield Case(name, window, slice(half + 512, None), bias(early, 30))
    for factor in (100, 1e4, 1e5, 1e6, math.nan):
        yield Case(f"Causal, the last key times {factor:g}", None, last_tile, times(-1, factor))
    for factor in (1e4, 1e5, 1e6, math.nan):
        name = f"Causal, the last value times {factor:g}"
        yield Case(name, None, last_tile, times(-1, factor, "V"))
    name = "Causal, all but the first 16 keys with 30 sigma"
    yield Case(name, None, slice(16), bias(slice(16, None), 30))
    name = "Two documents that share key 0, the first with 30 sigma"
    yield Case(name, documents | (keys == 0), late, bias(slice(1, half), 30))
    name = "Window of 512, all but the middle half with 30 sigma"
    outside = (keys < length // 4) | (keys >= 3 * length // 4)
    middle = slice(length // 4 + 512, 3 * length // 4)
    yield Case(
        name, window, middle, lambda k, v: k.add_(outside[:, None] * 30 * k[:, :, :1].clone())
    )


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)


def error(result: Tensor, expected: Tensor) -> str:
    return f"{(result.double() - expected).norm() / expected.norm():.3f}"


def attention_table(length: int, backend: str) -> None:
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, HEADS, length, DIM).to(DEVICE, torch.bfloat16)
    settings = {"fp8_attention": "always", "attention_backend": backend, "strict": True}
    settings |= {} if DEVICE == "cuda" else {"target": "sm90"}
    compiled = [
        torch.compile(attend, backend=fa_fused.backend(qk_format=name, **settings), dynamic=False)
        for name in ("fp8", "int8")
    ]
    rows = []
    for name, mask, measured, change in attention_cases(length):
        if backend == "cuda" and mask is not None and mask.is_floating_point():
            continue
        wide_mask = mask.double() if mask is not None and mask.is_floating_point() else mask
        exact = attend(q.double(), k.double(), v.double(), wide_mask)[:, :, measured]
        changed = k.clone(), v.clone()
        change(*changed)
        outs = [run(q, *operands, mask) for run in compiled for operands in ((k, v), changed)]
        rows.append([name, *(error(out[:, :, measured], exact) for out in outs)])
    harness.print_table(["Hidden tokens", "FP8, clean", "FP8", "INT8, clean", "INT8"], rows)


def cached_error(updates: list[Tensor], shared_bias: Tensor) -> str:
    """Of the last 16 keys, relative to their size without the bias."""
    config = LlamaConfig(hidden_size=HEADS * DIM, num_attention_heads=HEADS, num_hidden_layers=1)
    cache, length = fa_fused.hf.FP8Cache(config, 128), 0
    for update in updates:
        k = (update + shared_bias).half()
        held, length = cache.update(k, k, 0)[0], length + k.shape[2]
    return error(held[:, :, length - 16 : length] - shared_bias, k[:, :, -16:] - shared_bias)


def cache_table() -> None:
    torch.manual_seed(0)
    pad, real, offset, shared = (torch.randn(1, HEADS, n, DIM).to(DEVICE) for n in (48, 16, 1, 1))
    cases = {
        "48 padding keys with 30 sigma, in the same update": (
            [torch.cat([pad, real], 2)],
            [torch.cat([pad + 30 * offset, real], 2)],
        ),
        "The same, in an earlier update": ([pad, real], [pad + 30 * offset, real]),
        "A lone first key times 10": ([pad[:, :, :1], real], [pad[:, :, :1] * 10, real]),
    }
    rows = [
        [name, *(cached_error(updates, size * shared) for size in (0, 30) for updates in pair)]
        for name, pair in cases.items()
    ]
    header = [
        "Before 16 real keys",
        "Clean",
        "Changed",
        "With a bias, clean",
        "With a bias, changed",
    ]
    harness.print_table(header, rows)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["auto", "cuda", "triton"], default="auto")
    parser.add_argument("--length", type=int, default=4096)
    options = parser.parse_args()
    if options.length < 2048:
        parser.error("the cases need a length of at least 2048")
    attention_table(options.length, options.backend)
    cache_table()


if __name__ == "__main__":
    main()
