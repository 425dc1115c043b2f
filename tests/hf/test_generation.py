"""`compile_generation`: what it compiles, how close the result is, and what it reports."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F

import fa_fused
from fa_fused.hf.generation.buffers import LayerBuffers
from fa_fused.scaled_linear import ScaledLinear
from support import numerics
from support.compiling import DEVICE, PLAN
from support.decoders import tiny_decoder, transformers
from support.generating import GRAPH, WINDOWS, OnTheHost, cache_of, compiled_copy, how, prompt

pytestmark = pytest.mark.usefixtures("our_backend")
LOGGED = {"output_logits": True, "return_dict_in_generate": True}
CACHES = {
    "ours": lambda config, length: None,
    "static": lambda config, length: transformers.StaticCache(config, length),
    "fp8": lambda config, length: fa_fused.hf.FP8Cache(config, length),
}


def strictly_compiled(eager, **settings):
    return fa_fused.hf.compile_generation(copy.deepcopy(eager), strict=True, **PLAN | settings)


def dynamo_graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def generated_error(model, eager, inputs, cache=None, new=5):
    """Of the logits, against the eager model's on the same tokens."""
    ours = model.generate(**inputs, past_key_values=cache, max_new_tokens=new, **LOGGED)
    mask = F.pad(inputs["attention_mask"], (0, new - 1), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    exact = eager(ours.sequences[:, :-1], attention_mask=mask, position_ids=positions).logits
    return numerics.relative_error(torch.stack(ours.logits, 1), exact[:, -new:]), ours


def with_fp8_linears(model):
    for name, module in list(model.model.layers.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.model.layers.set_submodule(name, ScaledLinear.quantizing(module, "tensor"))
    return model


@pytest.mark.parametrize(
    ("family", "cache"),
    [*((x, "ours") for x in WINDOWS), ("Llama", "fp8"), ("Mistral", "fp8"), ("Mistral", "static")],
)
def test_no_batch_or_length_compiles_after_the_first_call(family, cache):
    layers = {"num_hidden_layers": 4} if family == "Llama" else {}
    eager = tiny_decoder(family, **WINDOWS[family], **layers)
    model, before = strictly_compiled(eager), dynamo_graphs()
    limit = numerics.FP8_ATTENTION if cache == "fp8" else 3 * numerics.MODEL_DTYPE
    sizes = (2, 20), (1, 5), (3, 33), (1, 1), (4, 2), (7, 1), (1, 64), (2, 131), (17, 16)
    for batch, length in sizes + (((1, 3000), (130, 8)) if DEVICE == "cuda" else ()):
        given = CACHES[cache](model.config, length + 4)
        assert generated_error(model, eager, prompt(batch, length), given)[0] < limit
        assert dynamo_graphs() - before == (8 if family == "Gemma3Text" else 4)
        assert how(model) == ("fa_fused", GRAPH)
    sites = fa_fused.report_of(model).sites
    assert {site.mask for site in sites} == {"causal + ranges", "ranges"}
    assert len(sites) == 4 * model.config.num_hidden_layers


@pytest.mark.parametrize("cache", ["ours", "fp8"])
def test_both_loops_give_the_same_logits(cache):
    eager, inputs = with_fp8_linears(tiny_decoder()), prompt(3, 20)
    model, new_cache = strictly_compiled(eager), functools.partial(CACHES[cache], eager.config, 40)
    error, ours = generated_error(model, eager, inputs, new_cache(), new=12)
    assert error < 2 * numerics.FP8_ATTENTION
    options = {"logits_processor": [OnTheHost()], "max_new_tokens": 12, **LOGGED}
    ordinary = model.generate(**inputs, past_key_values=new_cache(), **options)
    assert how(model) == ("transformers", GRAPH)
    assert torch.equal(torch.stack(ordinary.logits), torch.stack(ours.logits))
    linears = fa_fused.report_of(model).linears
    query = next(x for x in linears if x.layer == "model.layers.1.self_attn.q_proj")
    assert "model.layers.1.self_attn.k_proj" in query.fused_with


@pytest.mark.parametrize("family", ["Llama", "Mistral"])
def test_a_prompt_unpacks_only_the_earlier_tokens_of_an_fp8_cache(family, monkeypatch):
    eager, inputs, unpacked = tiny_decoder(family, **WINDOWS[family]), prompt(2, 20), []
    model, cache = strictly_compiled(eager), fa_fused.hf.FP8Cache(eager.config, 4096)
    unpack = LayerBuffers.unpacked_with_room

    def noting(layer, tokens):
        unpacked.append(layer.used)
        return unpack(layer, tokens)

    monkeypatch.setattr(LayerBuffers, "unpacked_with_room", noting)
    first = model.generate(**inputs, past_key_values=cache, max_new_tokens=3)
    assert not unpacked
    more = prompt(2, 15)  # its padding is a hole in the conversation
    mask = torch.cat([F.pad(inputs["attention_mask"], (0, 3), value=1), more["attention_mask"]], 1)
    turn = {"input_ids": torch.cat([first, more["input_ids"]], 1), "attention_mask": mask}
    error, output = generated_error(model, eager, turn, cache)
    assert error < numerics.FP8_ATTENTION
    assert unpacked == [{"Llama": 22, "Mistral": 12}[family]] * 2
    assert cache_of(output) is cache and cache.get_seq_length() == 42
    assert not any("unpack_cache" in graph for graph in fa_fused.report_of(model).graphs)


def test_skip_layers_takes_the_models_own_names():
    model = strictly_compiled(tiny_decoder(num_hidden_layers=3), skip_layers="model.layers.1")
    model(prompt()["input_ids"])
    fused = {site.layer: site.fused for site in fa_fused.report_of(model).sites}
    assert fused == {f"model.layers.{n}.self_attn": n != 1 for n in range(3)}


def test_the_first_call_shows_progress_and_the_report_says_why(capsys):
    model = compiled_copy(tiny_decoder(num_hidden_layers=1), "eager")
    assert fa_fused.report_of(model).generation is None
    model.generate(**prompt(), max_new_tokens=3)
    assert "6/6" in capsys.readouterr().err
    model.generate(**prompt(), max_new_tokens=3, no_repeat_ngram_size=2)
    assert "compiles" not in capsys.readouterr().err
    last_line = str(fa_fused.report_of(model)).splitlines()[-1]
    assert "the transformers loop" in last_line and "NoRepeatNGramLogitsProcessor" in last_line


@pytest.mark.gpu
@pytest.mark.parametrize("samples", [False, True])
def test_a_step_is_one_graph_launch(samples):
    model, inputs = strictly_compiled(with_fp8_linears(tiny_decoder())), prompt()
    options = {"do_sample": samples, "repetition_penalty": 1.1, "eos_token_id": 99}

    def runtime_calls(new):
        cache.reset()
        with torch.profiler.profile() as profile:
            model.generate(**inputs, past_key_values=cache, max_new_tokens=new, **options)
        names = [event.name for event in profile.events() if event.name.startswith("cu")]
        launches = [name for name in names if "Launch" in name or "Mem" in name]
        return (
            launches.count("cudaGraphLaunch"),
            len(launches),
            names.count("cudaStreamSynchronize"),
        )

    cache = fa_fused.hf.FP8Cache(model.config, 64)
    *_, short, long = map(runtime_calls, (10, 10, 10, 30))  # the second call captures the prompt
    # torch's replay sets the seed and the offset of a graph that draws random numbers.
    assert [b - a for a, b in zip(short, long, strict=True)] == [20, 60 if samples else 20, 0]


@pytest.mark.gpu
def test_mixed_calls_leave_memory_level():
    model, levels = strictly_compiled(tiny_decoder()), []
    for call, (batch, length, new) in enumerate(torch.randint(1, 1000, (500, 3)).tolist(), 1):
        options = {"do_sample": True, "temperature": call / 100} if call % 3 == 0 else {}
        model.generate(**prompt(batch % 9 + 1, length), max_new_tokens=new % 8 + 1, **options)
        if call % 250 == 0:
            levels.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    (allocated, reserved), (later_allocated, later_reserved) = levels
    assert later_allocated < allocated + 2**20 and later_reserved < reserved + 2**25


def test_a_model_that_cannot_generate():
    with pytest.raises(TypeError, match="has no generate"):
        fa_fused.hf.compile_generation(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="has not been called on this Linear"):
        fa_fused.report_of(torch.nn.Linear(1, 1))
