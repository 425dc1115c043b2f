"""`compile_generation`."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F

import fa_fused
from fa_fused.common import torch_private
from support import numerics
from support.compiling import DEVICE, PLAN, without_codegen
from support.decoders import tiny_decoder, transformers

CACHES = {
    "static": lambda config, length: None,
    "dynamic": lambda config, length: transformers.DynamicCache(config=config),
    "fp8": lambda config, length: fa_fused.hf.FP8Cache(config, length),
}


def generated_error(model, eager, cache, length):
    """The logits of a left-padded batch, against the eager model's on the same tokens."""
    tokens = torch.randint(1, 64, (2, length), device=DEVICE)
    padding = (torch.arange(length) >= torch.tensor([[0], [7]])).to(DEVICE, torch.int64)
    ours = model.generate(
        tokens,
        attention_mask=padding,
        past_key_values=CACHES[cache](model.config, length + 5),
        max_new_tokens=5,
        output_logits=True,
        return_dict_in_generate=True,
    )
    padding = F.pad(padding, (0, 4), value=1)
    positions = (padding.cumsum(1) - 1).clamp(min=0)
    exact = eager(ours.sequences[:, :-1], attention_mask=padding, position_ids=positions).logits
    return numerics.relative_error(torch.stack(ours.logits, 1), exact[:, -5:])


def stock(module, inputs, **_):
    return torch_private.compile_without_codegen(module, inputs, {})


def graphs_for(backend, eager, cache):
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    before = counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]
    model = fa_fused.hf.compile_generation(copy.deepcopy(eager), backend=backend)
    for length in (20, 33, 50):
        limit = numerics.FP8_ATTENTION if cache == "fp8" else 3 * numerics.MODEL_DTYPE
        assert generated_error(model, eager, cache, length) < limit
    assert counters["inductor"]["cudagraph_skips"] == before[1]
    return counters["stats"]["unique_graphs"] - before[0]


@pytest.mark.parametrize("cache", CACHES)
def test_longer_calls_agree_with_eager_and_recompile_no_more_than_stock(cache):
    eager = tiny_decoder(num_hidden_layers=1)
    with contextlib.nullcontext() if DEVICE == "cuda" else without_codegen():
        ours = graphs_for(fa_fused.backend(strict=True, **PLAN), eager, cache)
    assert 2 <= ours <= graphs_for(stock, eager, cache)


def test_decode_steps_ask_for_cuda_graphs():
    modes = []

    def eager(module, _, mode=None):
        modes.append(mode)
        return module

    model = fa_fused.hf.compile_generation(tiny_decoder(num_hidden_layers=1), backend=eager)
    model.generate(torch.ones(1, 5, dtype=torch.int64, device=DEVICE), max_new_tokens=3)
    assert modes == [None, "reduce-overhead"]


def test_a_model_that_cannot_generate():
    with pytest.raises(TypeError, match="has no generate"):
        fa_fused.hf.compile_generation(torch.nn.Linear(1, 1))
