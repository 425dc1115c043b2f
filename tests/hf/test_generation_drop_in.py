"""What worked on a model before `compile_generation` works after it, with the same result."""

import copy
import io

import pytest
import torch

import fa_fused
from support.compiling import DEVICE
from support.decoders import tiny_config, transformers
from support.generating import (
    GRAPH,
    assert_same_tokens,
    cache_of,
    compiled_copy,
    how,
    plain_model,
    prompt,
)

CLOSE = {"atol": 2e-3, "rtol": 2e-3}


def test_copies_and_saved_models_have_their_own_weights(pair):
    inputs, file = prompt(), io.BytesIO()
    before = assert_same_tokens(*pair, inputs)
    twins = copy.deepcopy(pair)
    for twin in twins:
        twin.model.layers[0].mlp.down_proj.weight.neg_()
    assert not torch.equal(assert_same_tokens(*twins, inputs), before)
    assert how(twins[0]) == ("fa_fused", GRAPH)
    assert torch.equal(assert_same_tokens(*pair, inputs), before)
    torch.save(twins[0], file)
    assert b"fa_fused" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same_tokens(loaded, twins[1], inputs)
    fa_fused.hf.compile_generation(fa_fused.hf.compile_generation(loaded), backend="eager")
    assert_same_tokens(loaded, twins[1], inputs)
    assert how(loaded) == ("fa_fused", GRAPH)


def test_hidden_states_and_then_cuda_graphs_again(pair):
    inputs, options = prompt(1), {"return_dict_in_generate": True, "max_new_tokens": 5}
    ours, plain = (x.generate(**inputs, output_hidden_states=True, **options) for x in pair)
    torch.testing.assert_close(ours.hidden_states, plain.hidden_states, **CLOSE)
    assert how(pair[0]) == ("transformers", "compiled")
    assert_same_tokens(*pair, prompt())
    assert how(pair[0]) == ("fa_fused", GRAPH)


def test_attention_weights(backend):
    plain, inputs = plain_model(attention="eager"), prompt()
    model, options = compiled_copy(plain, backend), {"return_dict_in_generate": True}
    options |= {"max_new_tokens": 3, "output_attentions": True}
    assert_same_tokens(model, plain, inputs)
    ours, expected = (x.generate(**inputs, **options).attentions for x in (model, plain))
    torch.testing.assert_close(ours, expected, **CLOSE)


@pytest.mark.parametrize("family", ["Llama", "Mistral"])
def test_a_hand_written_loop_keeps_each_steps_logits(family, backend):
    plain, tokens = plain_model(family), prompt(2, 20)["input_ids"]
    model, expected = compiled_copy(plain, backend), plain(tokens).logits
    for cache in (None, transformers.StaticCache(plain.config, 20)):
        logits = []
        for piece in tokens.split([8, 1, 1, 5, 1, 1, 3], 1):
            output = model(piece, past_key_values=cache)
            cache = cache_of(output)
            logits.append(output.logits)
        torch.testing.assert_close(torch.cat(logits, 1), expected, **CLOSE)
        assert type(cache).__module__.startswith("transformers")


def test_other_calls_of_forward(pair):
    inputs = prompt()
    tokens, mask = inputs.values()
    packed = (torch.arange(9, device=DEVICE) % 5).expand(2, -1)
    calls = [
        lambda model: model(tokens, mask, return_dict=False)[0][:, -1],
        lambda model: model(tokens, mask.flip(1), labels=tokens, use_cache=False).loss,
        lambda model: model(tokens, position_ids=packed, use_cache=False).logits,
        lambda model: model(tokens, mask[:, None, None].bool().expand(-1, -1, 9, -1)).logits,
        lambda model: torch.compile(model, backend="eager", fullgraph=True)(tokens).logits,
        lambda model: torch.compile(model.forward, backend="eager")(tokens).logits,
        lambda model: exported(model)(tokens, use_cache=False).logits,
    ]

    def exported(model):
        return torch.export.export(model, (tokens,), {"use_cache": False}).module()

    for call in calls:
        torch.testing.assert_close(*map(call, pair), **CLOSE)
    with torch.enable_grad():
        for model in pair:
            model(tokens, labels=tokens).loss.backward()
    torch.testing.assert_close(*(model.model.embed_tokens.weight.grad for model in pair))


def test_what_stays_with_transformers_loop_keeps_its_graphs(pair):
    class Long(transformers.StoppingCriteria):
        def __call__(self, input_ids, scores, **_):
            return (input_ids > 0).sum(1) > 14

    for options in (
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 2, "do_sample": True},
        {"no_repeat_ngram_size": 2, "bad_words_ids": [[5], [7, 8]]},
        {"stopping_criteria": [Long()]},
        {"guidance_scale": 2.0},
        {"prefix_allowed_tokens_fn": lambda batch, tokens: [5, 6, 7 + len(tokens)]},
    ):
        assert_same_tokens(*pair, prompt(), **options)
        assert how(pair[0]) == ("transformers", GRAPH), options


def test_beams_on_an_fp8_cache(pair):
    caches = [fa_fused.hf.FP8Cache(pair[0].config, 32) for _ in pair]
    for model, cache in zip(pair, caches, strict=True):
        tokens = torch.arange(5, 14, device=DEVICE)[None]
        allowed = {
            "prefix_allowed_tokens_fn": lambda _, tokens: [5, 6] if len(tokens) < 11 else [7]
        }
        options = {"num_beams": 4, "max_new_tokens": 5, "disable_compile": True}
        model.generate(tokens, past_key_values=cache, **allowed, **options)
    # The first layer's V shows the tokens of each beam, whose order may differ.
    ours, plain = (sorted(x.layers[0].scales.values[:, 0, :13, 0].tolist()) for x in caches)
    torch.testing.assert_close(ours, plain, atol=0, rtol=0.02)
    assert len({tuple(beam) for beam in ours}) == 4


def test_generation_configs(pair):
    inputs = prompt()
    for options in (
        {"cache_implementation": "static", "disable_compile": True},
        {"prefill_chunk_size": 4},
        {"prefill_chunk_size": 1},
    ):
        assert_same_tokens(*pair, inputs, **options)
        assert how(pair[0]) == ("fa_fused", GRAPH)
    config = transformers.GenerationConfig(max_new_tokens=7, repetition_penalty=2.0)
    for model in pair:
        model.generation_config.cache_implementation = "hybrid"
    ours, plain = (model.generate(inputs["input_ids"], config) for model in pair)
    assert ours.shape == (2, 16) and torch.equal(ours, plain)
    assert how(pair[0]) == ("fa_fused", GRAPH)
    assert_same_tokens(*pair, inputs, use_cache=False, max_new_tokens=3)
    assert how(pair[0]) == ("transformers", "compiled")


@pytest.mark.parametrize("family", ["Llama", "Mistral"])
def test_assisted_and_prompt_lookup_decoding(family, backend):
    plain, inputs = plain_model(family), {"input_ids": prompt(1, 6)["input_ids"].repeat(1, 3)}
    model, assistant = compiled_copy(plain, backend), plain_model(num_hidden_layers=1)
    for options in ({"prompt_lookup_num_tokens": 3}, {"assistant_model": assistant}):
        assert_same_tokens(model, plain, inputs, **options)
        assert how(model) == ("transformers", "compiled")
    fa_fused.hf.compile_generation(assistant, backend=backend)
    assert_same_tokens(model, plain, inputs, assistant_model=assistant)


def test_prompt_lookup_on_an_fp8_cache(pair):
    tokens = prompt(1, 6)["input_ids"].repeat(1, 3)
    results = [
        model.generate(
            tokens,
            past_key_values=fa_fused.hf.FP8Cache(model.config, 40),
            max_new_tokens=4,
            prompt_lookup_num_tokens=3,
            return_dict_in_generate=True,
            output_logits=True,
            disable_compile=True,
        )
        for model in pair
    ]
    for result in results:
        exact = pair[1](result.sequences[:, :-1]).logits[:, -4:]
        assert (torch.stack(result.logits, 1) - exact).norm() < 0.4 * exact.norm()
        assert cache_of(result).get_seq_length() == 21


def test_generate_batch(pair):
    config = transformers.GenerationConfig(max_new_tokens=4, eos_token_id=99, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    results = [
        model.generate_batch([[5, 6, 7], [8, 9]], config, batching, progress_bar=False).values()
        for model in pair
    ]
    ours, plain = (sorted(each.generated_tokens for each in result) for result in results)
    assert ours == plain and [*map(len, ours)] == [4, 4]


def test_adapters(backend):
    peft, inputs = pytest.importorskip("peft"), prompt()
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "down_proj"], init_lora_weights=False
    )
    plain = peft.get_peft_model(plain_model(), lora)
    plain.add_adapter("other", lora)
    pair = compiled_copy(plain.eval(), backend), plain
    results = [assert_same_tokens(*pair, inputs)]
    for model in pair:
        model.set_adapter("other")
    results.append(assert_same_tokens(*pair, inputs))
    with pair[0].disable_adapter(), plain.disable_adapter():
        results.append(assert_same_tokens(*pair, inputs))
    assert how(pair[0]) == ("fa_fused", GRAPH)
    results.append(assert_same_tokens(*pair, inputs, adapter_names=["default", "__base__"]))
    assert len({str(tokens) for tokens in results}) == 4


def _t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "vocab_size": 64}
    config = transformers.T5Config(decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def _falcon_h1():
    mamba = {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 8, "mamba_chunk_size": 8}
    return transformers.FalconH1ForCausalLM(tiny_config("FalconH1", **mamba))


def _bloom():
    return transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=64))


@pytest.mark.parametrize(
    ("build", "reason"),
    [(_t5, "encoder-decoder"), (_falcon_h1, "its cache holds a"), (_bloom, "position_ids")],
)
def test_a_model_that_it_cannot_compile_says_so(build, reason, backend, caplog):
    plain = build().to(DEVICE).eval()
    model = compiled_copy(plain, backend)
    assert_same_tokens(model, plain, prompt())
    assert how(model) == ("transformers", "eager")
    assert reason in fa_fused.report_of(model).generation.reason and reason in caplog.text


def test_an_fp8_cache_names_the_layers_that_it_leaves(caplog):
    fa_fused.hf.FP8Cache(_falcon_h1().config, 16)
    assert "leaves 2 of 2 layers in 16 bits" in caplog.text


def test_a_window_that_only_the_cache_keeps(backend):
    """Llama's mask has no window, but transformers gives it a sliding cache, as it does Moshi."""
    plain = plain_model(sliding_window=5)
    assert_same_tokens(compiled_copy(plain, backend), plain, prompt())


def test_an_image_and_then_text(backend):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision = transformers.CLIPVisionConfig(
        image_size=8, patch_size=4, num_attention_heads=2, **sizes
    )
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=tiny_config(initializer_range=0.2),
        image_token_index=2,
        vision_feature_layer=-1,
    )
    plain, inputs = transformers.LlavaForConditionalGeneration(config).to(DEVICE).eval(), prompt()
    inputs["input_ids"][:, 4:8] = 2
    model = compiled_copy(plain, backend)
    assert_same_tokens(model, plain, inputs | {"pixel_values": torch.randn(2, 3, 8, 8).to(DEVICE)})
    assert how(model)[1] != "eager"


def test_layers_that_depend_on_the_size_of_the_cache(backend, monkeypatch):
    def by_length(module, q, k, *args, **kwargs):
        return sdpa(module, q * k.shape[2], k, *args, **kwargs)

    sdpa = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"]
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", by_length)
    plain = plain_model(initializer_range=0.08)
    model = compiled_copy(plain, backend)
    assert_same_tokens(model, plain, prompt())
    assert "depend on the size of the cache" in fa_fused.report_of(model).generation.reason


def test_layers_that_fail_to_compile(caplog):
    def failing(module, inputs):
        raise RuntimeError("no compiler")

    plain = plain_model()
    model = compiled_copy(plain, failing)
    assert_same_tokens(model, plain, prompt())
    assert how(model) == ("fa_fused", "eager")
    assert "model.layers.0 failed to compile" in caplog.text


@pytest.mark.parametrize("family", ["GPT2", "Phi3", "Mixtral", "OPT"])
def test_other_families(family, backend):
    options = {"GPT2": {"scale_attn_by_inverse_layer_idx": True}}.get(family, {})
    plain = plain_model(family, **options)
    model = compiled_copy(plain, backend)
    assert_same_tokens(model, plain, prompt())
    assert how(model)[1] == GRAPH if family == "GPT2" else how(model)[1] != "eager"
