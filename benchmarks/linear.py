"""The FP8 linears of one decoder layer, against the count of rows.

    python benchmarks/linear.py [--rows 1 32 128] [--models Llama-8B] [--plot linear.png]

The first table times the seven matmuls of the 8B shape alone, on inputs that are FP8 already. The
peers get Q, K and V as one weight, and gate and up as another, which is their best case. "chained"
is fa_fused when each matmul depends on the one before it, as in a model: only then may it load its
weights early.

The second times each model's layer without attention: norms, quants, matmuls and the gate. It gives
the gain of the default settings over `linear_backend="torch"`, in a graph for each count of rows
and in one dynamic graph.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fa_fused
import harness

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
ROWS = [1, 4, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192, 32768]
# The hidden size, the MLP's, and the widths of Q and of K.
MODELS = {
    "SmolLM2-135M": (576, 1536, 576, 192),
    "Qwen3-0.6B": (1024, 3072, 2048, 1024),
    "Qwen2.5-7B": (3584, 18944, 3584, 512),
    "Llama-8B": (4096, 14336, 4096, 1024),
    "Llama-70B/8": (8192, 3584, 1024, 128),
}
Scaled = tuple[Tensor, Tensor]  # codes and scales
Weights = list[list[Scaled]]  # of a layer, by input


def shapes(model: str) -> list[tuple[int, tuple[int, ...]]]:
    """The depth of each input, and the widths of the weights that it meets."""
    hidden, mlp, q, kv = MODELS[model]
    return [(hidden, (q, kv, kv)), (q, (hidden,)), (hidden, (mlp, mlp)), (mlp, (hidden,))]


def random_scaled(rows: int, depth: int, form: str, is_weight: bool) -> Scaled:
    shape = {"tensor": (1, 1), "row": (rows, 1), "block": (rows, depth // 128)}[form]
    scale = (torch.rand(shape, device="cuda") + 0.5) / 64 / (depth**0.5 if is_weight else 1)
    if form == "block":
        scale = scale[::128].contiguous() if is_weight else scale.T.contiguous().T
    return (torch.randn(rows, depth, device="cuda", dtype=BF16) * 64).to(E4M3), scale


def real(codes: Tensor, scale: Tensor) -> Tensor:
    by_row = scale.repeat_interleave(len(codes) // len(scale), 0)
    return (codes.double().unflatten(1, (scale.shape[1], -1)) * by_row[..., None]).flatten(1)


def product(x: Scaled, weight: Scaled, bias: Tensor | None = None) -> Tensor:
    """As torchao calls it. cuBLAS has no fast accumulation for block scales."""
    is_fast = x[1].shape[1] == 1
    operands = x[0], weight[0].T, x[1], weight[1].T, bias
    return torch._scaled_mm(*operands, out_dtype=BF16, use_fast_accum=is_fast)


def exact_product(x: Scaled, weight: Scaled, bias: Tensor | None = None) -> Tensor:
    """In float64, for the first rows."""
    return F.linear(real(x[0][:64], x[1][:64]), real(*weight), bias)


def matmuls(inputs: list[Scaled], weights: Weights, multiply: Any = product) -> list[Tensor]:
    return [multiply(x, each) for x, some in zip(inputs, weights, strict=True) for each in some]


def chain(inputs: list[Scaled], weights: Weights, multiply: Any = product) -> list[Tensor]:
    """As in a model, each depends on the one before it: its bias is a row of that one's result."""
    results: list[Tensor] = []
    row = None
    for index in (2, 3, 0, 1):  # from the widest on
        first = len(results)
        for weight in weights[index]:
            bias = None if row is None else row[: len(weight[0])]
            results.append(multiply(inputs[index], weight, bias))
        row = results[first][0]
    return results


def linears(x: Tensor, weights: list[Scaled]) -> list[Tensor]:
    scale = x.abs().amax(-1, keepdim=True).float() / 448
    codes = (x.float() / scale).clamp(-448, 448).to(E4M3)
    return [product((codes, scale), weight) for weight in weights]


def layer(x: Tensor, residual: Tensor, norm: Tensor, weights: Weights) -> list[Tensor]:
    residual = residual + x
    q, k, v = linears(F.rms_norm(residual, norm.shape, norm, 1e-5), weights[0])
    attended = q * (k * v).repeat(1, q.shape[1] // k.shape[1])  # stands for attention
    residual = residual + linears(attended, weights[1])[0]
    gate, up = linears(F.rms_norm(residual, norm.shape, norm, 1e-5), weights[2])
    return [*linears(F.silu(gate) * up, weights[3]), residual]


def compiled(function: Callable[..., Any], dynamic: bool | None = False, **settings: Any) -> Any:
    torch._dynamo.config.recompile_limit = 128
    backend = fa_fused.backend(strict=True, **settings)
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)


def weight_sets(model: str, form: str) -> list[Weights]:
    """At least three, so that no share of one stays in the L2 cache."""

    def make() -> Weights:
        return [[random_scaled(n, k, form, True) for n in widths] for k, widths in shapes(model)]

    return [make(), make(), *harness.rotated_past_l2(make, weight_bytes(model))]


def weight_bytes(model: str) -> int:
    return sum(depth * sum(widths) for depth, widths in shapes(model))


def merged(weights: list[Scaled], form: str) -> list[Scaled]:
    codes, scales = zip(*weights, strict=True)
    return [(torch.cat(codes), scales[0] if form == "tensor" else torch.cat(scales))]


def timed(function: Any, head: tuple[Any, ...], sets: list[Any], rows: int) -> list[harness.Step]:
    """With many rows, the inputs push the weights out of the cache."""
    return [functools.partial(function, *head, each) for each in sets[: max(1, 4096 // rows)]]


def worst_error(results: list[Tensor], expected: list[Tensor]) -> float:
    pairs = zip(results, expected, strict=True)
    return max(harness.checked_error("a matmul", ours[:64], exact, 0.02) for ours, exact in pairs)


def measure_matmuls(form: str, name: str, all_rows: list[int]) -> list[dict[str, Any]]:
    """The peers are timed beside "fa_fused"."""
    sets, program = weight_sets("Llama-8B", form), chain if name == "chained" else matmuls
    ours = compiled(program, linear_backend=name if name == "triton" else "auto")
    inputs = {
        rows: [random_scaled(rows, depth, form, False) for depth, _ in shapes("Llama-8B")]
        for rows in all_rows
        if rows <= (128 if name == "chained" else 8192)
    }
    for x in inputs.values():
        ours(x, sets[0])
    torch.cuda.synchronize()
    harness.wait_for_all()
    results = []
    with harness.the_gpu():
        peer_sets = [[merged(some, form) for some in weights] for weights in sets]
        wide = [[real(*some[0]).to(BF16) for some in weights] for weights in peer_sets[:2]]
        read_us = weight_bytes("Llama-8B") / harness.read_rate() / 1e6
        for rows, x in inputs.items():
            steps, expected = (
                {name: timed(ours, (x,), sets, rows)},
                program(x, sets[0], exact_product),
            )
            errors = {name: worst_error(ours(x, sets[0]), expected)}
            if not all(map(torch.equal, ours(x, sets[0]), ours(x, sets[0]))):
                raise RuntimeError("the results do not repeat")
            if name == "fa_fused" and (form != "block" or rows % 4 == 0):  # cuBLAS takes no others
                steps["_scaled_mm"] = timed(matmuls, (x,), peer_sets, rows)
                errors["_scaled_mm"] = worst_error(matmuls(x, sets[0]), expected)
            if (name, form) == ("fa_fused", "row"):
                plain = [codes.to(BF16) for codes, _ in x]
                steps["bf16"] = timed(lambda *xs: [*map(F.linear, *xs)], (plain,), wide, rows)
            us = harness.median_us(steps, 5, 4000) | {"read": read_us}
            results.append({"form": form, "rows": rows, "us": us, "error": errors})
        torch.cuda.empty_cache()
    return results


def measure_layer(model: str, graph: str, all_rows: list[int]) -> list[dict[str, Any]]:
    sets, hidden = weight_sets(model, "row"), MODELS[model][0]
    dynamic = None if graph == "dynamic" else False  # the rows become symbolic when they change
    functions = {name: compiled(layer, dynamic, linear_backend=name) for name in ("auto", "torch")}
    norm = torch.ones(hidden, device="cuda", dtype=BF16)
    inputs = {n: (*(torch.randn(n, hidden).to(norm) for _ in range(2)), norm) for n in all_rows}
    for function in functions.values():
        for head in inputs.values():
            function(*head, sets[0])
        torch.cuda.empty_cache()
    torch.cuda.synchronize()
    harness.wait_for_all()
    results = []
    with harness.the_gpu():
        for rows, head in inputs.items():
            steps = {name: timed(each, head, sets, rows) for name, each in functions.items()}
            for ours, theirs in zip(steps["auto"][0](), steps["torch"][0](), strict=True):
                harness.checked_error(model, ours, theirs, 0.1)  # some codes differ by a step
            peaks = {name: harness.peak_bytes(some[0]) for name, some in steps.items()}
            us = harness.median_us(steps, 9, 3000)
            results.append({"model": model, "graph": graph, "rows": rows, "us": us, "peak": peaks})
        torch.cuda.empty_cache()
    return results


def measure(case: tuple[str, str], rows: list[int]) -> list[dict[str, Any]]:
    return (measure_layer if case[0] in MODELS else measure_matmuls)(*case, rows)


def curves(results: list[dict[str, Any]]) -> dict[str, dict[int, float]]:
    found: dict[str, dict[int, float]] = {}
    for result in filter(lambda result: "form" in result, results):
        for name, us in result["us"].items():
            label = name if name in ("bf16", "read") else f"{name} by {result['form']}"
            found.setdefault(label, {}).setdefault(result["rows"], us)
    return found


def report(results: list[dict[str, Any]], all_rows: list[int]) -> None:
    def print_table(title: str, lines: dict[str, dict[int, float]], style: str) -> None:
        rows = [
            [label, *(style.format(line[n]) if n in line else "" for n in all_rows)]
            for label, line in lines.items()
        ]
        harness.print_table([title, *map(str, all_rows)], rows)

    print_table("us at these rows", curves(results), "{:.1f}")
    errors: dict[str, dict[int, float]] = {}
    gains: dict[str, dict[int, float]] = {}
    peaks: dict[str, dict[int, float]] = {}
    for result in results:
        for name, error in result.get("error", {}).items():
            errors.setdefault(f"{name} by {result['form']}", {})[result["rows"]] = error
        if "model" in result:
            label, us, peak = f"{result['model']}, {result['graph']}", result["us"], result["peak"]
            gains.setdefault(label, {})[result["rows"]] = us["torch"] / us["auto"]
            peaks.setdefault(label, {})[result["rows"]] = peak["auto"] / peak["torch"]
    print_table("error against float64", errors, "{:.5f}")
    print_table("speed of auto over torch", gains, "{:.2f}x")
    print_table("peak memory of auto over torch", peaks, "{:.2f}")


def plot(results: list[dict[str, Any]], path: Path) -> None:
    import matplotlib.pyplot as plt

    lines = curves(results)
    labels = "chained by row", "fa_fused by row", "_scaled_mm by row", "_scaled_mm by tensor"
    figure, axis = plt.subplots(figsize=(8, 4), layout="tight")
    for label in (*labels, "bf16"):
        # Matplotlib hides a label that begins with an underscore.
        axis.loglog(*zip(*lines[label].items(), strict=True), "o-", label=f" {label}", markersize=3)
    axis.axhline(
        min(lines["read"].values()), color="grey", linestyle=":", label=" reading the weights"
    )
    axis.set(xlabel="rows", ylabel="µs for the matmuls of one 8B layer")
    axis.set_xticks(list(lines["read"]), map(str, lines["read"]))
    axis.set_yticks(ticks := [50, 100, 200, 500, 1000, 2000, 5000], map(str, ticks))
    axis.minorticks_off()
    axis.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--models", nargs="*", default=list(MODELS), choices=MODELS)
    parser.add_argument("--jobs", type=int, default=harness.DEFAULT_JOBS, help="cases at a time")
    parser.add_argument("--json", type=Path, default=Path("results/linear.json"))
    parser.add_argument("--plot", type=Path, help="needs matplotlib")
    options = parser.parse_args()
    harness.require_gpu()
    cases = [(form, name) for form in ("row", "block") for name in ("chained", "fa_fused")]
    cases += [("tensor", "fa_fused"), ("row", "triton")]
    cases += [(model, graph) for model in options.models for graph in ("static", "dynamic")]
    each = functools.partial(measure, rows=options.rows)
    results = [one for some in harness.in_processes(each, cases, options.jobs) for one in some]
    harness.save(options.json, results)
    report(results, options.rows)
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
