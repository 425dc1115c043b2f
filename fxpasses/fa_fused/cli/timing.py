"""Times one pass of a model, or a whole ``generate()``."""

from __future__ import annotations

import argparse
import contextlib
import copy
import inspect
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_fused.cli import inputs
from fa_fused.cli.errors import UsageError
from fa_fused.comparison.calls import uncompiled
from fa_fused.comparison.metrics import Baseline


class Result(NamedTuple):
    milliseconds: float
    peak_bytes: int
    error: float | None  # relative, against eager


def first_output(model: Any, given: dict[str, Any]) -> Tensor:
    return model(**copy.deepcopy(given))[0]  # type: ignore[no-any-return]


def time_step(model: Any, given: dict[str, Any], expected: Tensor, is_captured: bool) -> Result:
    """Under a CUDA graph, if ``is_captured``. Each step starts from the same cache length."""
    layers = getattr(given.get("cache", given.get("past_key_values")), "layers", [])
    states = [(vars(layer), dict(vars(layer))) for layer in layers]
    lengths = [layer.cumulative_length for layer in layers]
    before = [length.clone() for length in lengths]

    def step() -> Tensor:
        for current, original in states:
            current.update(original)
        if lengths:
            torch._foreach_copy_(lengths, before)
        return model(**given)[0]  # type: ignore[no-any-return]

    error = Baseline(expected, {}).error(step())
    peak_bytes = _peak_bytes(step)
    if not is_captured:
        return Result(_wall_clock(step, 5), peak_bytes, error)
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        step()
    for _ in range(11):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop))
    return Result(statistics.median(times), peak_bytes, error)


def time_generate(model: Any, options: argparse.Namespace, is_stock: bool) -> Result:
    """By the wall clock. The stock side is transformers' static cache, which it compiles for."""
    given, count = inputs.prompt(model, options), options.new_tokens
    if limit := inputs.position_limit(model):
        if count > limit - 8:  # a decoder's own prompt takes a few
            raise UsageError(f"the model has only {limit} positions; lower --new-tokens")
        given = {k: x[:, : limit - count] if k == "input_ids" else x for k, x in given.items()}
    if "input_ids" in given:
        given["attention_mask"] = torch.ones_like(given["input_ids"])
    given |= {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "num_beams": 1}
    given |= {"cache_implementation": "static"} if is_stock else {}

    def generate(**more: Any) -> Any:
        return model.generate(**given, **more)

    with uncompiled(list(model.modules())) if is_stock else contextlib.nullcontext():
        for _ in range(2):  # the second captures what the first has compiled
            generate()
        timed = _wall_clock(generate, 3), _peak_bytes(generate)
        if model.config.is_encoder_decoder or "input_ids" not in given:
            return Result(*timed, None)
        output = generate(output_logits=True, return_dict_in_generate=True)
    with uncompiled(list(model.modules())):  # eager reads the same tokens in one pass
        keeps = "logits_to_keep" in inspect.signature(model.forward).parameters
        kept = {"logits_to_keep": count} if keeps else {}
        expected = model(output.sequences[:, :-1], use_cache=False, **kept).logits[:, -count:]
    return Result(*timed, Baseline(expected, {}).error(torch.stack(output.logits, 1)))


def _wall_clock(run: Callable[[], Any], repeats: int) -> float:
    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    times = []
    for _ in range(repeats):
        start = now()
        run()
        times.append(now() - start)
    return 1000 * statistics.median(times)


def _peak_bytes(run: Callable[[], Any]) -> int:
    """On the GPU, beyond what stays allocated."""
    if not torch.cuda.is_initialized():
        return 0
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
