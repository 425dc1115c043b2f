"""How far an FP8 cache moves vLLM's log-probabilities, with its own attention and with ours.

    python benchmarks/serving_accuracy.py [--jobs 4]

The models have two layers, and random weights so large that attention decides their output. Every
engine is made to write the same tokens. An error is the root mean square of the differences from
stock vLLM with a bf16 cache, over the whole vocabulary. It fails if ours is over 1.25 times vLLM's.
"""

from __future__ import annotations

import argparse
import functools
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, MistralConfig

import engines
import harness

VOCABULARY, CHUNK, LIMIT = 256, 2048, 1.25
SIZES = {"hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
SIZES |= {"max_position_embeddings": 8192, "initializer_range": 0.04}
# The config, and the engine's options.
MODELS = {
    "plain": (LlamaConfig(**SIZES), {}),
    "window": (MistralConfig(**SIZES, sliding_window=300), {}),
    "FP8 linears": (LlamaConfig(**SIZES), {"quantization": "fp8"}),
}
OURS = {"kv_cache_dtype": "fp8", "attention_backend": engines.BACKENDS["fa_fused"]}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
SIDES = {
    "bf16": {},
    "vllm": {"kv_cache_dtype": "fp8"},
    "fa_fused": OURS,
    "fa_fused, with drafts": OURS | {"speculative_config": NGRAM},
    "fa_fused, quant fused": OURS | {"compilation_config": {"use_inductor_graph_partition": True}},
}
ENGINES = [(model, side) for model in MODELS for side in [*SIDES][:3]]
ENGINES += [("plain", "fa_fused, with drafts"), ("FP8 linears", "fa_fused, quant fused")]


def prompts_by_case() -> dict[str, list[list[int]]]:
    """In this order, as the last case finds the prompts before it in the prefix cache."""
    torch.manual_seed(0)

    def random(lengths: range) -> list[list[int]]:
        return [torch.randint(VOCABULARY, (length,)).tolist() for length in lengths]

    long = random(range(CHUNK + 1, 3 * CHUNK, 173))
    endings = random(range(5, 5 + 9 * len(long), 9))
    again = [first + last for first, last in zip(long, endings, strict=True)]
    return {"short": random(range(3, 600, 19)), "chunked": long, "cached prefix": again}


def log_probabilities(which: tuple[str, str], root: str) -> dict[str, list[list[float]]]:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import SamplingParams

    model, side = which
    options = {"max_num_batched_tokens": CHUNK, "max_num_seqs": 16, "max_logprobs": VOCABULARY}
    options |= {"kv_cache_memory_bytes": 1 << 29, **MODELS[model][1], **SIDES[side]}
    forced = SamplingParams(
        temperature=0, max_tokens=8, logprobs=VOCABULARY, allowed_token_ids=[7], detokenize=False
    )
    results = {}
    with engines.engine(f"{root}/{model}", enable_prefix_caching=True, **options) as engine:
        for case, prompts in prompts_by_case().items():
            inputs = [{"prompt_token_ids": tokens} for tokens in prompts]
            found = engine.generate(inputs, forced, use_tqdm=False)
            assert all(x.num_cached_tokens for x in found) == (case == "cached prefix"), case
            steps = [step for each in found for step in each.outputs[0].logprobs]
            results[case] = [[step[n].logprob for n in range(VOCABULARY)] for step in steps]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=4, help="engines at a time")
    parser.add_argument("--json", type=Path, default=Path("results/serving_accuracy.json"))
    options = parser.parse_args()
    harness.require_gpu()
    with tempfile.TemporaryDirectory() as folder:
        for name, (config, _) in MODELS.items():
            torch.manual_seed(0)
            AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(f"{folder}/{name}")
        each = functools.partial(log_probabilities, root=folder)
        found = dict(zip(ENGINES, harness.in_processes(each, ENGINES, options.jobs), strict=True))

    def error(model: str, side: str, case: str) -> float:
        given, exact = (torch.tensor(found[model, name][case]) for name in (side, "bf16"))
        return (given - exact).square().mean().sqrt().item()

    results: list[dict[str, Any]] = [
        {"model": model, "side": side, "case": case}
        | {"ours": error(model, side, case), "vllm": error(model, "vllm", case)}
        for model, side in ENGINES
        for case in found[model, side]
        if side.startswith("fa_fused")
    ]
    harness.save(options.json, results)
    rows = [
        [*[*x.values()][:3], f"{x['vllm']:.4f}", f"{x['ours']:.4f}", f"{x['ours'] / x['vllm']:.2f}"]
        for x in results
    ]
    harness.print_table(["model", "side", "prompts", "vLLM's error", "ours", "ratio"], rows)
    if not all(x["ours"] <= LIMIT * x["vllm"] for x in results):
        sys.exit(f"an error is over {LIMIT} times vLLM's")


if __name__ == "__main__":
    main()
