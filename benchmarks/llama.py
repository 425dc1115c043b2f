"""Time per layer of a transformers Llama of the 8B shape, with torchao PerRow FP8 linears.

    python benchmarks/llama.py [--cases prefill:1x8192 decode:32x4096] [--layers 2]

The variants lead from stock Inductor to fa_fused one step at a time, which splits the gain:

    stock      the unmodified model under stock Inductor
    causal     its attention hand-written with is_causal (in decode, with no mask): the mask
    gqa        and with enable_gqa: the repeat. This is the fairer baseline.
    unfused    the unmodified model with only attention rewritten: FP8, or our kernels
    attention  and with the quant after it fused: the output quant
    quants     and with the other quants, their producers, and RoPE: all but the linears
    fa_fused   the unmodified model under fa_fused: the linears
    FP8Cache   and, in decode, with that cache in place of a StaticCache

Each case compiles in a process of its own, side by side, and then they are timed in turn.
The weights of one layer are several times the L2 cache, so nothing else needs rotating.
"""

from __future__ import annotations

import argparse
import copy
import functools
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, LlamaModel, StaticCache
from transformers.models.llama.modeling_llama import repeat_kv

import fa_fused
import harness
import llama_8b

CASES = [
    *(f"prefill:1x{length}" for length in (128, 512, 2048, 8192, 32768)),
    *("decode:1x128", "decode:1x4096", "decode:1x32768", "decode:32x4096"),
]
ONLY_ATTENTION = {"quant_backend": "inductor", "fuse_prologue": False, "linear_backend": "torch"}
# name: (attention implementation, settings, or None for stock Inductor)
VARIANTS: dict[str, tuple[str, dict[str, Any] | None]] = {
    "stock": ("sdpa", None),
    "causal": ("by_hand", None),
    "gqa": ("by_hand_gqa", None),
    "unfused": ("sdpa", ONLY_ATTENTION | {"fuse_output_quant": False}),
    "attention": ("sdpa", ONLY_ATTENTION),
    "quants": ("sdpa", {"linear_backend": "torch"}),
    "fa_fused": ("sdpa", {}),
    "FP8Cache": ("sdpa", {}),
}
# Rounding differences grow through random FP8 layers, between any two variants. A wrong mask or
# wrong heads give an error near 1.
ERROR_LIMIT = 0.25
# By kernel name. Bringing K and V to 8 bits counts as neither.
GEMM = re.compile(r"^(?!triton_).*(gemm|nvjet|linear_kernel|cutlass(?!.*fmha))", re.I)
ATTENTION = re.compile(r"^(?!triton_).*(sdpa|flash|fmha|prefill_kernel|decode_kernel|merge_kernel)")


def attention_by_hand(gqa: bool, module: Any, *tensors: Any, **_: Any) -> tuple[torch.Tensor, None]:
    q, k, v = tensors[:3]
    if not gqa:
        k, v = (repeat_kv(x, module.num_key_value_groups) for x in (k, v))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=gqa)
    return out.transpose(1, 2).contiguous(), None


def build_model(layers: int) -> LlamaModel:
    AttentionInterface.register("by_hand", functools.partial(attention_by_hand, False))
    AttentionInterface.register("by_hand_gqa", functools.partial(attention_by_hand, True))
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = LlamaModel(llama_8b.config(layers, vocab_size=1024)).bfloat16().eval()
    llama_8b.quantize_linears(model)
    return model


def with_attention(model: LlamaModel, implementation: str) -> LlamaModel:
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    twin.set_attn_implementation(implementation)
    return twin


def make_inputs(
    model: LlamaModel, case: str, cache_type: type[StaticCache]
) -> tuple[dict[str, Any], Callable[[], None]]:
    """The model's arguments, and what resets them. Decode fills the last slot of a full cache."""
    torch.manual_seed(0)
    phase, size = case.split(":")
    batch, length = map(int, size.split("x"))
    if phase == "prefill":
        tokens = torch.randint(1024, (batch, length), device="cuda")
        return {"input_ids": tokens, "use_cache": False}, lambda: None
    cache = cache_type(model.config, max_cache_len=length)
    for layer in range(model.config.num_hidden_layers):
        k, v = torch.randn(2, batch, 8, length - 1, 128, device="cuda", dtype=torch.bfloat16)
        cache.update(k, v, layer)
    stores = [*cache.layers, *(layer.scales for layer in cache.layers if hasattr(layer, "scales"))]
    lengths = [store.cumulative_length for store in stores]
    before = [count.clone() for count in lengths]
    tokens = torch.randint(1024, (batch, 1), device="cuda")
    arguments = {"input_ids": tokens, "past_key_values": cache, "use_cache": True}
    return arguments, lambda: torch._foreach_copy_(lengths, before)


def kernel_us(step: harness.Step) -> list[tuple[str, float]]:
    """Each launch of one step, in order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type.name == "CUDA"]
    return [(e.name, e.device_time) for e in sorted(events, key=lambda e: e.time_range.start)]


def last_layer(launches: list[tuple[str, float]], layers: int) -> dict[str, Any]:
    """From the down projection before it to its own."""
    gemms = [index for index, (name, _) in enumerate(launches) if GEMM.search(name)]
    layer = (
        launches[gemms[-1 - len(gemms) // layers] + 1 : gemms[-1] + 1] if layers > 1 else launches
    )
    other = [us for name, us in layer if not GEMM.search(name) and not ATTENTION.search(name)]
    return {"launches": [(name[:60], us) for name, us in layer], "other_us": sum(other)}


def launched_us(steps: dict[str, harness.Step], calls: int) -> dict[str, float]:
    """By the wall clock and without CUDA graphs, so that the cost of launching counts."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(41):  # short turns, because the host's speed drifts
        for name, step in steps.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                step()
            torch.cuda.synchronize()
            samples[name].append((time.perf_counter() - start) * 1e6 / calls)
    return {name: statistics.median(values) for name, values in samples.items()}


def measure(case: str, layers: int, variants: list[str], rounds: int) -> dict[str, Any]:
    started = time.perf_counter()
    torch._dynamo.config.recompile_limit = 2 * len(variants)
    model = build_model(layers)
    inputs = functools.cache(functools.partial(make_inputs, model, case))

    def run(compiled: Callable[..., Any], cache_type: type[StaticCache]) -> torch.Tensor:
        arguments, reset = inputs(cache_type)
        reset()
        return compiled(**arguments).last_hidden_state

    steps = {}
    for name in variants:
        if name == "FP8Cache" and case.startswith("prefill"):
            continue
        implementation, settings = VARIANTS[name]
        backend = "inductor" if settings is None else fa_fused.backend(strict=True, **settings)
        twin = with_attention(model, implementation)
        compiled = torch.compile(twin, backend=backend, fullgraph=True, dynamic=False)
        steps[name] = functools.partial(
            run, compiled, fa_fused.hf.FP8Cache if name == "FP8Cache" else StaticCache
        )
        steps[name]()
        print(f"{time.perf_counter() - started:4.0f} s: compiled {case} {name}", flush=True)
    torch.cuda.synchronize()
    harness.wait_for_all()

    with harness.the_gpu():
        expected = steps["stock"]()
        errors = {n: harness.checked_error(n, steps[n](), expected, ERROR_LIMIT) for n in steps}
        peaks = {name: harness.peak_bytes(step) for name, step in steps.items()}
        replayed = harness.median_us({name: [step] for name, step in steps.items()}, rounds)
        is_short = replayed["fa_fused"] / layers < 1500  # a longer layer hides its launches
        launched = launched_us(steps, 5) if is_short else {}
        profiled = [name for name in ("stock", "fa_fused", "FP8Cache") if name in steps]
        profiles = {name: kernel_us(steps[name]) for name in profiled}
        torch.cuda.empty_cache()
    print(case, {name: round(us / layers, 1) for name, us in replayed.items()}, flush=True)
    return {
        "case": case,
        "layers": layers,
        "us_per_layer": {name: us / layers for name, us in replayed.items()},
        "us_per_layer_without_cuda_graphs": {name: us / layers for name, us in launched.items()},
        "peak_bytes": peaks,
        "last_layer": {name: last_layer(launches, layers) for name, launches in profiles.items()},
        "error": errors,
    }


def report(results: list[dict[str, Any]], variants: list[str]) -> None:
    rows = []
    for result in results:
        us, launched = result["us_per_layer"], result["us_per_layer_without_cuda_graphs"]
        peaks = result["peak_bytes"]
        rows.append(
            [
                result["case"],
                *(f"{us[name]:.0f}" if name in us else "" for name in variants),
                f"{us['stock'] / us['fa_fused']:.2f}x",
                f"{launched['stock'] / launched['fa_fused']:.2f}x" if launched else "",
                f"{peaks['stock'] / 2**20:.1f} / {peaks['fa_fused'] / 2**20:.1f}",
                f"{max(result['error'].values()):.3f}",
            ]
        )
    header = ["us per layer", *variants, "gain", "without CUDA graphs", "peak MiB", "worst error"]
    harness.print_table(header, rows)
    rows = []
    for result in results:
        stock, ours = (result["last_layer"][name] for name in ("stock", "fa_fused"))
        counts = f"{len(stock['launches'])} / {len(ours['launches'])}"
        rows.append([result["case"], counts, f"{stock['other_us']:.0f} / {ours['other_us']:.0f}"])
    harness.print_table(["stock / fa_fused", "launches", "us outside GEMMs and attention"], rows)


def plot(results: list[dict[str, Any]], path: Path) -> None:
    import matplotlib.pyplot as plt

    labels = {
        "gqa": "attention written by hand",
        "fa_fused": "fa_fused",
        "FP8Cache": "with FP8Cache",
    }
    figure, axis = plt.subplots(figsize=(10, 3.4), layout="tight")
    for offset, (name, label) in enumerate(labels.items(), -1):
        times = [(x, r["us_per_layer"]) for x, r in enumerate(results) if name in r["us_per_layer"]]
        gains = [us["stock"] / us[name] for _, us in times]
        bars = axis.bar([x + 0.29 * offset for x, _ in times], gains, 0.28, label=label)
        axis.bar_label(bars, fmt="%.1f", fontsize=8)
    axis.axhline(1, color="grey", linestyle=":", zorder=0)
    axis.set_xticks(range(len(results)), [r["case"].replace(":", "\n") for r in results])
    axis.set(ylabel="speed over stock Inductor", ymargin=0.1)
    axis.legend(loc="upper left")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="PHASE:BATCHxLENGTH")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="samples behind each median")
    parser.add_argument("--no-split", action="store_true", help="only stock and fa_fused's two")
    parser.add_argument("--jobs", type=int, default=harness.DEFAULT_JOBS, help="cases at a time")
    parser.add_argument("--json", type=Path, default=Path("results/llama.json"))
    parser.add_argument("--plot", type=Path, help="needs matplotlib")
    options = parser.parse_args()
    harness.require_gpu()
    variants = ["stock", "fa_fused", "FP8Cache"] if options.no_split else list(VARIANTS)
    each = functools.partial(
        measure, layers=options.layers, variants=variants, rounds=options.rounds
    )
    results = harness.in_processes(each, options.cases, options.jobs)
    report(results, variants)
    harness.save(options.json, results)
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
