"""Models for the tests of `compile_generation`, and prompts for them."""

import copy

import torch

import fa_fused
from support.compiling import DEVICE
from support.decoders import tiny_decoder, transformers

WINDOWS = {
    "Llama": {},
    "Qwen3": {},
    "Mistral": {"sliding_window": 12},
    "Gemma3Text": {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
}
GRAPH = "cuda_graph" if DEVICE == "cuda" else "compiled"


def plain_model(family="Llama", **changes):
    """In fp32, and with weights so large that each token depends on all before it."""
    options = {"initializer_range": 0.2} | WINDOWS.get(family, {}) | changes
    return tiny_decoder(family, **options).float()


def compiled_copy(plain, backend):
    return fa_fused.hf.compile_generation(copy.deepcopy(plain), backend=backend)


def prompt(batch=2, length=9):
    """Each row after the first has more left padding."""
    tokens = torch.randint(3, 64, (batch, length), device=DEVICE)
    mask = torch.arange(length) >= (torch.arange(batch) * length // (batch + 1))[:, None]
    return {"input_ids": tokens, "attention_mask": mask.to(tokens)}


def how(model):
    generation = fa_fused.report_of(model).generation
    return generation.loop, generation.steps


def cache_of(output):
    return next(x for x in output.values() if isinstance(x, transformers.Cache))


def assert_same_tokens(model, plain, inputs, seed=0, **options):
    """And the same random numbers after the call. Returns the tokens."""
    results = []
    for each in (plain, model):
        torch.manual_seed(seed)
        tokens = each.generate(**inputs, **{"max_new_tokens": 12} | options)
        results.append((tokens.tolist(), torch.rand((), device=DEVICE).item()))
    assert results[1] == results[0]
    return tokens


class OnTheHost(transformers.LogitsProcessor):
    """Changes nothing, and so tells only which loop runs."""

    def __call__(self, input_ids, scores):
        return scores
