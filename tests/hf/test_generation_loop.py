"""Our loop gives the tokens of the plain model, and leaves its cache as that would."""

import concurrent.futures
import copy

import pytest
import torch

import fa_fused
from fa_fused.hf.generation import buffers, sampling
from support.compiling import DEVICE
from support.decoders import transformers
from support.generating import (
    GRAPH,
    OnTheHost,
    assert_same_tokens,
    cache_of,
    compiled_copy,
    how,
    plain_model,
    prompt,
)

SAMPLED = {"do_sample": True, "temperature": 1.5}
OPTIONS = [
    {},
    {"max_new_tokens": 1},
    {"max_new_tokens": 70},
    {"repetition_penalty": 1.7},
    {"eos_token_id": list(range(3, 12)), "max_new_tokens": 40},
    {"eos_token_id": list(range(64))},
    {"eos_token_id": list(range(3, 50)), "min_new_tokens": 5},
    {"eos_token_id": list(range(3, 50)), "min_length": 15},
    {"max_time": 1e6},
    SAMPLED,
    SAMPLED | {"temperature": 3.0, "top_k": 4},
    SAMPLED | {"top_p": 0.7, "min_p": 0.05, "repetition_penalty": 1.3, "renormalize_logits": True},
    SAMPLED | {"eos_token_id": list(range(3, 15)), "max_new_tokens": 40},
    SAMPLED | {"num_return_sequences": 3},
]


class Streamer(transformers.generation.BaseStreamer):
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append((tokens.tolist(), tokens.device.type))

    def end(self):
        self.calls.append("end")


def test_greedy_and_sampling(pair):
    for seed, options in enumerate(OPTIONS * 2):  # the second round finds its graphs again
        assert_same_tokens(*pair, prompt(1 + seed % 3), seed, **options)
        assert how(pair[0])[0] == "fa_fused", options
    assert how(pair[0]) == ("fa_fused", GRAPH)


def test_streamers_scores_and_embeddings(pair):
    inputs, options = prompt(), {"eos_token_id": list(range(3, 20)), "max_new_tokens": 30}
    options |= {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    embeds = pair[1].get_input_embeddings()(inputs["input_ids"])
    for given in (inputs, inputs | {"input_ids": None, "inputs_embeds": embeds}):
        streamers = Streamer(), Streamer()
        ours, plain = (
            model.generate(**given, streamer=streamer, min_new_tokens=2, **options)
            for model, streamer in zip(pair, streamers, strict=True)
        )
        assert how(pair[0])[0] == "fa_fused" and 1 < len(plain.scores) < 30
        assert streamers[0].calls == streamers[1].calls
        for name in ("sequences", "scores", "logits"):
            torch.testing.assert_close(ours[name], plain[name], atol=1e-3, rtol=1e-3)
        assert cache_of(ours).get_seq_length() == cache_of(plain).get_seq_length()


@pytest.mark.parametrize("family", ["Llama", "Gemma3Text"])
def test_buffers_grow_and_windows_slide(family, backend, monkeypatch):
    monkeypatch.setattr(buffers, "_LEAST_GROWTH", 1)
    monkeypatch.setattr(buffers, "_WINDOW_SLACK", 1)
    plain, inputs = plain_model(family), prompt(2, 100)
    model = compiled_copy(plain, backend)
    for options in ({}, {"logits_processor": [OnTheHost()]}):
        assert_same_tokens(model, plain, inputs, max_new_tokens=170, **SAMPLED, **options)
        assert how(model)[1] == GRAPH


@pytest.mark.parametrize("family", ["Llama", "Gemma3Text"])
def test_turns_of_a_chat_on_every_cache(family, backend):
    """The plain model takes the last turn, on the cache that ours has left."""
    plain = plain_model(family)
    model = compiled_copy(plain, backend)
    options = {"max_new_tokens": 9, "eos_token_id": [3, 4, 5, 6], "return_dict_in_generate": True}
    options |= {"disable_compile": True}
    for cache in (None, transformers.DynamicCache(), transformers.StaticCache(plain.config, 80)):
        inputs = prompt(2, 5)
        for speaker in (model, model, model, plain):
            expected = plain.generate(**inputs, **options).sequences
            output = speaker.generate(**inputs, past_key_values=cache, **options)
            assert output.sequences.tolist() == expected.tolist()
            assert cache_of(output) is cache or type(cache_of(output)) is transformers.DynamicCache
            cache, more = cache_of(output), prompt(2, 6)
            assert cache.get_seq_length() == expected.shape[1] - 1
            new = torch.ones_like(expected[:, inputs["input_ids"].shape[1] :])
            inputs = {
                "input_ids": torch.cat([expected, more["input_ids"]], 1),
                "attention_mask": torch.cat(
                    [inputs["attention_mask"], new, more["attention_mask"]], 1
                ),
            }
        assert how(model)[0] == "fa_fused"


@pytest.mark.parametrize("kind", [transformers.StaticCache, fa_fused.hf.FP8Cache])
def test_a_cache_that_is_too_small(kind, backend):
    model, inputs = compiled_copy(plain_model("Mistral", sliding_window=99), backend), prompt()
    for capacity, options in ((8, {"eos_token_id": 3}), (13, {})):
        cache = kind(model.config, capacity)
        with pytest.raises(ValueError, match=f"holds {capacity} tokens"):
            model.generate(**inputs, past_key_values=cache, max_new_tokens=6, **options)
        assert not cache.layers[0].keys.any()
    with pytest.raises(ValueError, match="holds 13 tokens"):  # it might have ended in time
        model.generate(**inputs, past_key_values=cache, max_new_tokens=6, eos_token_id=99)
    assert cache.get_seq_length() == 0
    tokens = model.generate(**inputs, past_key_values=cache, max_new_tokens=5)
    with pytest.raises(ValueError, match="holds 13 tokens"):
        model(tokens[:, -1:], past_key_values=cache)
    cache.reset()
    ends = tokens[:, -1].tolist()
    model.generate(**inputs, past_key_values=cache, max_new_tokens=99, eos_token_id=ends)
    with pytest.raises(ValueError, match="holds a batch of 2, not 3"):
        model.generate(**prompt(3, 20), past_key_values=cache, max_new_tokens=1)


def _replace_weight(model):
    linear = model.model.layers[1].mlp.down_proj
    linear.weight = torch.nn.Parameter(linear.weight.flip(0))


def _replace_data(model):
    model.lm_head.weight.data = model.lm_head.weight.flip(0)


def _move(model):
    held = [weight.data for weight in model.parameters()]  # so that the addresses change
    model.cpu().to(DEVICE)
    model.model.norm.weight.neg_()
    return held


CHANGES = [
    _replace_weight,
    _replace_data,
    _move,
    lambda model: model.model.layers[0].self_attn.o_proj.weight.neg_(),
    lambda model: setattr(model.model.layers[1].self_attn, "scaling", 0.01),
    lambda model: setattr(model.model.rotary_emb, "attention_scaling", 2.0),
    lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh().eval()),
    lambda model: model.model.layers[1].mlp.register_forward_hook(lambda *call: -call[2]),
    lambda model: model.model.layers[0].register_forward_hook(lambda *call: -call[2]),
]


def test_no_change_to_the_model_leaves_a_stale_graph(pair):
    inputs, cache = prompt(), transformers.StaticCache(pair[1].config, 32)
    before = assert_same_tokens(*pair, inputs)
    for change in CHANGES:
        pair[0].generate(**inputs, past_key_values=cache, max_new_tokens=12)
        cache.reset()
        held = [*map(change, pair)]
        after = assert_same_tokens(*pair, inputs)
        assert not torch.equal(after, before), (change, held)
        assert torch.equal(
            pair[0].generate(**inputs, past_key_values=cache, max_new_tokens=12), after
        )
        cache.reset()
        before = after
    assert how(pair[0]) == ("transformers", "compiled")
    assert "model.layers.0 has a hook" in fa_fused.report_of(pair[0]).generation.reason


def test_compiled_code_that_is_lost_between_calls(pair):
    inputs = prompt()
    before = assert_same_tokens(*pair, inputs)
    torch.compiler.reset()
    cache = transformers.StaticCache(pair[1].config, 128)  # as large as ours, and elsewhere
    for given in (cache, None):
        assert torch.equal(
            pair[0].generate(**inputs, past_key_values=given, max_new_tokens=12), before
        )
        assert how(pair[0]) == ("fa_fused", GRAPH)


def test_a_model_that_reads_its_positions_on_the_host(backend):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    plain = plain_model(rope_parameters=rope, max_position_embeddings=16)
    model = compiled_copy(plain, backend)
    assert_same_tokens(model, plain, prompt(), max_new_tokens=30)
    assert how(model) == ("fa_fused", "compiled")


def test_threads_and_inference_mode(pair):
    model, plain = pair
    calls = [prompt(1 + n % 2, 5 + n) for n in range(6)]
    expected = [plain.generate(**inputs, max_new_tokens=20).tolist() for inputs in calls]

    def generate(index):
        with torch.inference_mode(index % 3 == 2):
            return model.generate(**copy.deepcopy(calls[index]), max_new_tokens=20).tolist()

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(generate, range(6))) == expected


def test_threads_sample_while_others_capture(pair):
    """With one token left to draw, sampling gives the greedy tokens."""
    model, plain = pair
    calls = [prompt(1 + n, 6) for n in range(8)]
    expected = [plain.generate(**inputs, max_new_tokens=20).tolist() for inputs in calls]

    def generate(index):
        options = {"do_sample": True, "top_k": 1, "logits_processor": [OnTheHost()] * (index % 2)}
        return model.generate(**calls[index], max_new_tokens=20, **options).tolist()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, range(8))) == expected


@pytest.mark.parametrize("vocabulary", [128256, 1000, 97])
def test_greedy_takes_the_first_of_equal_scores(vocabulary):
    scores = torch.randint(vocabulary // 8, (20, vocabulary), device=DEVICE).float()
    scores[0], scores[1, 50::40] = -torch.inf, torch.nan
    assert torch.equal(sampling.chosen_tokens(scores, False), scores.argmax(1, True))
