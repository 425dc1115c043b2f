"""With ``fp8_cache``, a `generate()` that is given no cache runs as it would on an `FP8Cache`."""

import copy

import pytest
import torch

import fa_fused
from fa_fused.hf.generation import buffers
from support import numerics
from support.compiling import PLAN
from support.generating import GRAPH, cache_of, how, plain_model, prompt, transformers

LOGGED = {"max_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True}


def with_fp8_cache(plain, backend):
    return fa_fused.hf.compile_generation(copy.deepcopy(plain), backend=backend, fp8_cache=True)


def assert_same_logits(output, expected):
    assert torch.equal(output.sequences, expected.sequences)
    assert numerics.relative_error(torch.stack(output.logits), torch.stack(expected.logits)) < 1e-4


@pytest.mark.parametrize("family", ["Llama", "Gemma3Text"])
def test_it_grows_and_comes_back_as_a_dynamic_cache(family, backend, monkeypatch):
    plain, inputs = plain_model(family), prompt(length=120)
    model = with_fp8_cache(plain, backend)
    given = model.generate(
        **inputs, **LOGGED, past_key_values=fa_fused.hf.FP8Cache(plain.config, 256)
    )
    monkeypatch.setattr(buffers, "_LEAST_GROWTH", 1)
    monkeypatch.setattr(
        buffers.LayerBuffers, "expected", property(lambda _: 0, lambda *_: None), False
    )
    output = model.generate(**inputs, **LOGGED)
    assert_same_logits(output, given)
    assert how(model) == ("fa_fused", GRAPH)
    assert torch.equal(model.generate(**inputs, max_new_tokens=20), output.sequences)

    cache, exact = cache_of(output), transformers.DynamicCache(config=plain.config)
    assert type(cache) is transformers.DynamicCache and cache.get_seq_length() == 139
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 19), value=1)
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    plain(output.sequences[:, :-1], mask, positions, exact)
    for name in ("keys", "values"):
        ours, theirs = (getattr(x.layers[0], name)[0] for x in (cache, exact))
        assert 0.01 < numerics.relative_error(ours, theirs) < numerics.FP8_OUTPUT


def test_a_cache_of_the_users_keeps_its_precision(backend):
    plain, inputs = plain_model(), prompt()
    model, exact = with_fp8_cache(plain, backend), plain.generate(**inputs, **LOGGED)
    cache = transformers.DynamicCache(config=plain.config)
    assert_same_logits(model.generate(**inputs, **LOGGED, past_key_values=cache), exact)
    assert_same_logits(model.generate(**inputs, **LOGGED, cache_implementation="dynamic"), exact)


def test_beam_search(backend):
    plain, inputs = plain_model(), prompt()
    model, options = with_fp8_cache(plain, backend), LOGGED | {"num_beams": 2}
    cache = fa_fused.hf.FP8Cache(plain.config, 128)
    given = model.generate(**inputs, **options, past_key_values=cache)
    assert_same_logits(model.generate(**inputs, **options), given)


@pytest.mark.usefixtures("interpreted_on_cpu")
def test_a_skipped_layer_keeps_its_keys_as_they_are():
    plain, inputs = plain_model(), prompt(batch=1)
    model = with_fp8_cache(plain, fa_fused.backend(skip_layers="*.0.self_attn", **PLAN))
    caches = [cache_of(x.generate(**inputs, **LOGGED)) for x in (model, plain)]
    errors = [
        numerics.relative_error(*(x.layers[index].values[:, :, :9] for x in caches))
        for index in (0, 1)
    ]
    assert errors[0] < 1e-4 and 0.01 < errors[1] < numerics.FP8_OUTPUT
