"""A whole generate() by the wall clock, for a Llama of the 8B shape, beside its peers.

    python benchmarks/generate.py [--cases 1x512+256 16x4096+128] [--sides fa_fused vllm]

    eager         bf16, as transformers runs it
    inductor      bf16 under torch.compile, with a StaticCache and CUDA graphs in decode
    inductor-fp8  the same with torchao's PerRow FP8 linears
    fa_fused      `fa_fused.optimize` on the bf16 model, alone and with a cache passed in
    vllm          its FP8 linears and FP8 cache, if it is installed

Weights are random, and the output head stays in bf16. Compile caches start empty. Inductor compiles
each case anew for minutes, so it runs only the first. Logits are checked against the eager model's
on the same tokens, and have to be several times closer to them than a wrong mask or scale would be.
Of vLLM, which makes up its own weights, only the count of tokens is checked.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import itertools
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

import engines
import fa_fused
import harness
import llama_8b

SIDES = ["fa_fused", "vllm", "inductor", "inductor-fp8", "eager"]
SAMPLED = {"do_sample": True, "temperature": 0.8, "top_k": 50, "top_p": 0.9}
FAULT_MARGIN = 3
Sizes = tuple[int, int, int]  # batch, prompt, new tokens
Run = Callable[[int, int, int], Any]


def build_model(layers: int, is_fp8: bool) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(
            llama_8b.whole_config(layers), dtype=torch.bfloat16
        ).eval()
    # As in a trained model, each layer adds a little. Or rounding would grow until it hid a fault.
    model.model.embed_tokens.weight.normal_()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.mul_(0.25)
        layer.mlp.down_proj.weight.mul_(0.02)
    model.generation_config.pad_token_id = 0
    if is_fp8:
        llama_8b.quantize_linears(model.model.layers)
    return model


def seconds(run: Run, sizes: Sizes) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    run(*sizes)
    return time.perf_counter() - start


def timed(run: Run, sizes: Sizes) -> dict[str, float]:
    """Medians of five calls after one more. A side that is slow gets fewer."""
    batch, prompt, new = sizes
    run(batch, prompt, 4)
    whole = [seconds(run, sizes)]
    while len(whole) < 5 and sum(whole) < 6:
        whole.append(seconds(run, sizes))
    total = statistics.median(whole)
    first = statistics.median(seconds(run, (batch, prompt, 1)) for _ in range(3))
    return {"s": total, "first_token_ms": first * 1e3, "step_ms": (total - first) * 1e3 / (new - 1)}


def kernels_ms(run: Run, sizes: Sizes) -> float:
    """For how long a decode step has a kernel running. Kernels that overlap count once."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run(*sizes[:2], min(sizes[2], 64))
    events = profile.profiler.kineto_results.events()
    steps = {each.correlation_id() for each in events if each.name() == "cudaGraphLaunch"}
    kernels = [x for x in events if x.device_type().name == "CUDA" and x.correlation_id() in steps]
    busy, until = 0, 0
    for start, end in sorted((each.start_ns(), each.end_ns()) for each in kernels):
        busy, until = busy + max(end - max(start, until), 0), max(until, end)
    return busy / 1e6 / len(steps)


def generator(model: Any, new_cache: Callable[[int, int], Any], **options: Any) -> Run:
    """The call may end early, as users' calls may, but the end token is out of reach."""

    def run(batch: int, prompt: int, new: int, padding: int = 0, **more: Any) -> Any:
        tokens = torch.randint(model.config.vocab_size, (batch, prompt), device="cuda")
        mask = (torch.arange(prompt, device="cuda") >= padding).long().repeat(batch, 1)
        more |= {"past_key_values": new_cache(batch, prompt), "eos_token_id": 1 << 30}
        output = model.generate(tokens, attention_mask=mask, max_new_tokens=new, **options, **more)
        assert getattr(output, "sequences", output).cpu().shape == (batch, prompt + new)
        return output

    return run


def errors(model: Any, run: Run, sizes: Sizes, is_padded: bool) -> dict[str, float]:
    """Of the last sequence's logits, and of those with a fault. Padding is half of the prompt."""
    batch, prompt, new = *sizes[:2], min(sizes[2], 32)
    logged = {"output_logits": True, "return_dict_in_generate": True}
    found = run(batch, prompt, new, prompt // 2 * is_padded, **logged)
    tokens = found.sequences[-1:, :-1]

    def eager(is_padded: bool, scale: float) -> torch.Tensor:
        mask = torch.arange(tokens.shape[1], device="cuda") >= prompt // 2 * is_padded
        for layer in model.model.layers:
            layer.self_attn.scaling = scale * 128**-0.5
        return type(model).forward(model, tokens, mask[None], logits_to_keep=new).logits

    logits = {"error": torch.stack(found.logits, 1)[-1:]}
    logits |= {"wrong_mask": eager(not is_padded, 1.0), "wrong_scale": eager(is_padded, 2**0.5)}
    exact = eager(is_padded, 1.0)
    return {name: harness.checked_error(name, x, exact, torch.inf) for name, x in logits.items()}


def mixed_calls(run: Run, count: int) -> dict[str, Any]:
    """The memory that torch holds after each fifth of them, and how many graphs Dynamo added."""
    stats, pick, reserved = torch._dynamo.utils.counters["stats"], random.Random(0).randint, []
    graphs = stats["unique_graphs"]
    for call in range(1, count + 1):
        run(pick(1, 8), pick(1, 600), pick(1, 6))
        if call % max(count // 5, 1) == 0:
            reserved.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    return {"allocated_and_reserved": reserved, "new_graphs": stats["unique_graphs"] - graphs}


def transformers_runs(side: str, model: Any, cases: list[Sizes]) -> dict[str, Run]:
    if side == "eager":
        return {side: generator(model, lambda *_: None)}
    most_new = max(new for *_, new in cases)
    if side.startswith("inductor"):
        model.forward = torch.compile(model.forward)  # transformers adds the CUDA graphs
        cache = StaticCache(model.config, cases[0][1] + most_new)
        cache.early_initialization(cases[0][0], 8, 128, torch.bfloat16, model.device)
        return {side: generator(model, lambda *_: cache.reset() or cache)}
    fa_fused.optimize(model, strict=True)

    def fp8_cache(_: int, prompt: int) -> Any:
        return fa_fused.hf.FP8Cache(model.config, prompt + most_new)

    return {
        "fa_fused": generator(model, lambda *_: None),
        "fa_fused, sampling": generator(model, lambda *_: None, **SAMPLED),
        "fa_fused, FP8Cache": generator(model, fp8_cache),
        "fa_fused, bf16 cache": generator(model, lambda *_: DynamicCache()),
    }


@contextlib.contextmanager
def vllm_runs(options: argparse.Namespace, folder: str) -> Iterator[dict[str, Run]]:
    longest = max(prompt + new for _, prompt, new in options.cases)
    tokens = max(batch * (prompt + new + 16) for batch, prompt, new in options.cases)
    with engines.llama_engine(folder, options.layers, longest, 2 * tokens) as engine:
        yield {"vllm": lambda batch, *sizes: engines.complete(engine, [sizes] * batch)}


def measure(side: str, options: argparse.Namespace, root: str) -> list[dict[str, Any]]:
    folder = f"{root}/{side.removesuffix(' again')}"
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"):
        os.environ[name] = folder
    cases = options.cases[:1] if side.startswith("inductor") else options.cases
    model = None if side == "vllm" else build_model(options.layers, side == "inductor-fp8")
    with contextlib.ExitStack() as stack:
        start = time.perf_counter()
        if model is None:
            runs = stack.enter_context(vllm_runs(options, folder))
        else:
            runs = transformers_runs(side, model, cases)
        next(iter(runs.values()))(*cases[0][:2], 4)
        results = [logged({"side": side, "first_call_s": time.perf_counter() - start})]
        if side.startswith("fa_fused") and (how := fa_fused.report_of(model).generation).reason:
            raise RuntimeError(str(how))
        if side == "fa_fused again":
            return results
        if side == "fa_fused":  # while the others compile
            again = functools.partial(measure, options=options, root=root)
            results += harness.in_processes(again, ["fa_fused again"], 1)[0]  # with full caches
            for run, (batch, prompt, _) in itertools.product(runs.values(), cases):
                run(batch, prompt, 4)
            torch.cuda.empty_cache()
            results.append(logged({"side": side, **mixed_calls(runs[side], options.mixed)}))
        torch.cuda.empty_cache()
        harness.wait_for_all()
        time.sleep(options.sides.index(side) / 4)  # so that they take the GPU in this order
        with harness.the_gpu():
            for sizes, (name, run) in itertools.product(cases, runs.items()):
                result = {"side": name, "case": "{}x{}+{}".format(*sizes), **timed(run, sizes)}
                if side == "fa_fused":
                    result["kernels_ms"] = kernels_ms(run, sizes)
                if side not in ("eager", "vllm"):
                    result |= errors(model, run, sizes, side == "fa_fused")  # Inductor recompiles
                results.append(logged(result))
            torch.cuda.empty_cache()
    return results


def logged(result: dict[str, Any]) -> dict[str, Any]:
    print(result, flush=True)
    return result


def report(results: list[dict[str, Any]]) -> None:
    columns = {"s": ".3f", "first_token_ms": ".0f", "step_ms": ".2f", "kernels_ms": ".2f"}
    columns |= dict.fromkeys(("error", "wrong_mask", "wrong_scale"), ".3f")
    rows = [
        [
            x["case"],
            x["side"],
            *(format(x[c], form) if c in x else "" for c, form in columns.items()),
        ]
        for x in results
        if "case" in x
    ]
    harness.print_table(["case", "side", *columns], sorted(rows, key=lambda row: row[0]))
    rows = [[x["side"], f"{x['first_call_s']:.1f}"] for x in results if "first_call_s" in x]
    harness.print_table(["side", "first call, s"], rows)


def parsed_sizes(case: str) -> Sizes:
    batch, prompt, new = map(int, re.split("[x+]", case))
    if min(batch, prompt // 2, new - 3) < 1:
        raise ValueError(case)
    return batch, prompt, new


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cases, metavar = [(1, 512, 256), (16, 4096, 128)], "BATCHxPROMPT+NEW"
    parser.add_argument("--cases", nargs="+", type=parsed_sizes, default=cases, metavar=metavar)
    installed = [side for side in SIDES if side != "vllm" or importlib.util.find_spec(side)]
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=installed)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument(
        "--mixed", type=int, default=500, help="calls of mixed sizes, for the memory"
    )
    parser.add_argument("--jobs", type=int, default=1, help="sides that compile at a time")
    parser.add_argument("--json", type=Path, default=Path("results/generate.json"))
    options = parser.parse_args()
    harness.require_gpu()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(min(harness.DEFAULT_JOBS, 32))  # the default
    with tempfile.TemporaryDirectory() as folder:
        each = functools.partial(measure, options=options, root=folder)
        results = harness.in_processes(each, options.sides, options.jobs)
    flat = [result for some in results for result in some]
    harness.save(options.json, flat)
    report(flat)
    for result in filter(lambda result: "error" in result, flat):
        if FAULT_MARGIN * result["error"] > min(result["wrong_mask"], result["wrong_scale"]):
            sys.exit(f"{result['side']} is wrong in {result['case']}")


if __name__ == "__main__":
    main()
