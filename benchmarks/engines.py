"""Starts vLLM without a network, for the benchmarks that run it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch

import llama_8b

BACKENDS = {"vllm": None, "fa_fused": "CUSTOM"}  # by side


@contextlib.contextmanager
def engine(folder: str, **options: Any) -> Iterator[Any]:
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    from vllm import LLM

    started = LLM(
        folder,
        skip_tokenizer_init=True,
        dtype="bfloat16",
        gpu_memory_utilization=0.05,  # it only has to be free, as other engines share the GPU
        kernel_config={"enable_flashinfer_autotune": False},
        **options,
    )
    try:
        yield started
    finally:
        started.llm_engine.engine_core.shutdown()


def llama_engine(folder: str, layers: int, longest: int, tokens: int, **options: Any) -> Any:
    """The 8B shape, with vLLM's made-up weights, FP8 linears, and an FP8 cache for ``tokens``."""
    llama_8b.whole_config(layers).save_pretrained(folder)
    return engine(
        folder,
        load_format="dummy",
        quantization="fp8",
        kv_cache_dtype="fp8",
        max_model_len=longest,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=tokens * layers * 2048,
        **options,
    )


def complete(started: Any, requests: Sequence[Sequence[int]]) -> None:
    """Each request is the length of a random prompt, and the count of new tokens."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": torch.randint(128256, (n,)).tolist()} for n, _ in requests]
    greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    sampling = [SamplingParams(max_tokens=new, **greedy) for _, new in requests]
    found = started.generate(prompts, sampling, use_tqdm=False)
    assert [len(each.outputs[0].token_ids) for each in found] == [new for _, new in requests]
