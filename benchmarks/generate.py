"""A whole generate() by the wall clock, for a Llama of the 8B shape with per-token FP8 linears.

    python benchmarks/generate.py [--layers 32] [--batch 16] [--prompt 4096] [--new 128]

Both sides compile prefill, and decode under CUDA graphs. Stock Inductor has a StaticCache, and
fa_fused an FP8Cache. Weights are random. Compile caches start empty. One sequence is checked
against the eager model on the same tokens: its logits, and its values in the second layer's cache.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

import fa_fused
import harness
from fa_fused.scaled_linear import ScaledLinear
from fa_kernels.kv_cache.op import UNPACK

# Rounding differences grow through 32 random FP8 layers. Unrelated logits give 1.4.
# Single steps scatter on both sides of the limit, so it applies to all of them together.
LOGIT_ERROR_LIMIT = 0.6
# The second layer's V lies behind one attention alone, so it shows much smaller faults.
CACHE_ERROR_LIMIT = 0.2


def build_model(layers: int) -> Any:
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    config = LlamaConfig(
        num_attention_heads=32, num_key_value_heads=8, num_hidden_layers=layers, **sizes
    )
    config.max_position_embeddings, config.eos_token_id = 1 << 17, None
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, module in list(model.model.layers.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.model.layers.set_submodule(name, ScaledLinear.quantizing(module, "token"))
    return model


def cached_values(layer: Any) -> torch.Tensor:
    """Of the last sequence."""
    values = layer.values[-1:]
    if values.dtype != torch.uint8:
        return values
    return UNPACK(values, layer.scales.values[-1:], None, torch.bfloat16)


def checked_errors(name: str, model: Any, found: Any, new_tokens: int) -> dict[str, float]:
    tokens, logits = found.sequences[-1:, :-1], torch.stack(found.logits, 1)[-1:]
    eager = type(model).forward(model, tokens, use_cache=True, logits_to_keep=new_tokens)
    ours, theirs = (cached_values(each.past_key_values.layers[1]) for each in (found, eager))
    prompt = found.sequences.shape[1] - new_tokens
    parts = {"prompt": slice(prompt), "new": slice(prompt, tokens.shape[1])}
    errors = {
        part: harness.checked_error(
            f"{name}'s cache ({part})", ours[:, :, keys], theirs[:, :, keys], CACHE_ERROR_LIMIT
        )
        for part, keys in parts.items()
    }
    return errors | {"logits": harness.checked_error(name, logits, eager.logits, LOGIT_ERROR_LIMIT)}


def measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    model, is_ours = build_model(options.layers), name == "fa_fused"
    backend = fa_fused.backend(strict=True) if is_ours else "inductor"
    fa_fused.hf.compile_generation(model, backend=backend)
    cache_type = fa_fused.hf.FP8Cache if is_ours else StaticCache
    cache = cache_type(model.config, options.prompt + options.new)
    cache.early_initialization(options.batch, 8, 128, torch.bfloat16, model.device)
    prompt = torch.randint(model.config.vocab_size, (options.batch, options.prompt), device="cuda")

    def seconds(new_tokens: int) -> float:
        cache.reset()
        torch.cuda.synchronize()
        start = time.perf_counter()
        tokens = model.generate(prompt, past_key_values=cache, max_new_tokens=new_tokens)
        assert tokens.cpu().shape == (options.batch, options.prompt + new_tokens)
        return time.perf_counter() - start

    def errors() -> dict[str, float]:
        cache.reset()
        logged = {"output_logits": True, "return_dict_in_generate": True}
        found = model.generate(prompt, past_key_values=cache, max_new_tokens=options.new, **logged)
        return checked_errors(name, model, found, options.new)

    first_call = seconds(4)
    harness.wait_for_all()
    with harness.the_gpu():
        whole, prefill = (statistics.median(map(seconds, [n] * 3)) for n in (options.new, 1))
        result = {"case": name, "s": whole, "prefill_s": prefill, "first_s": first_call}
        result["error"] = errors()
    return result | {"graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("layers", 32), ("batch", 16), ("prompt", 4096), ("new", 128)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--jobs", type=int, default=1, help="2 compiles both sides at once")
    parser.add_argument("--json", type=Path, default=Path("results/generate.json"))
    options = parser.parse_args()
    if min(options.layers, options.new) < 2:
        parser.error("the checks need at least two layers and two new tokens")
    harness.require_gpu()
    with tempfile.TemporaryDirectory() as folder:
        for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"):
            os.environ[variable] = folder
        each = functools.partial(measure, options=options)
        results = harness.in_processes(each, ["stock", "fa_fused"], options.jobs)
    rows = [
        [
            r["case"],
            f"{r['s']:.2f}",
            f"{r['prefill_s']:.2f}",
            f"{r['first_s']:.0f}",
            str(r["graphs"]),
            *(f"{error:.3f}" for error in r["error"].values()),
        ]
        for r in results
    ]
    header = ["seconds", "generate", "prefill alone", "first call", "graphs"]
    harness.print_table([*header, "error in cache, prompt", "new tokens", "in logits"], rows)
    harness.save(options.json, results)


if __name__ == "__main__":
    main()
