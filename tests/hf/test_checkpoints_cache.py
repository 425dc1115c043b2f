"""`compile_generation` on checkpoints that have scales for their cache."""

import copy

import pytest
import torch

import fa_fused
from fa_fused.hf.generation import decoder
from support import numerics
from support.checkpoints import assert_same_rounding, load_plainly, save_compressed
from support.compiling import DEVICE, PLAN
from support.decoders import transformers
from support.generating import GRAPH, cache_of, how

WHOLE = {"return_dict_in_generate": True, "output_logits": True}


@pytest.fixture(autouse=True)
def _only_the_sizes_that_run(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(decoder, "_WARM_UP_SIZES", ())


def converted(folder):
    model = load_plainly(folder)
    fa_fused.hf.make_linears_traceable(model)
    return model


@pytest.mark.usefixtures("interpreted_on_cpu")
@pytest.mark.parametrize(("strategy", "batch"), [("tensor", 1), ("attn_head", 3)])
def test_decode_reads_codes_with_the_checkpoints_scales(strategy, batch, tmp_path):
    folder = save_compressed(tmp_path, "FP8", strategy, num_hidden_layers=2)
    model = converted(folder).to(DEVICE)
    for linear in model.model.layers[0].self_attn.children():  # as a move to a GPU does
        linear.input_scale = linear.input_scale.clone()
    fa_fused.hf.compile_generation(model, fp8_cache=batch == 1, strict=True, **PLAN)
    prompt = torch.randint(1, 64, (batch, 9), device=DEVICE)
    output = model.generate(prompt, max_new_tokens=6, **WHOLE)
    assert how(model) == ("fa_fused", GRAPH)
    report = fa_fused.report_of(model)
    steps = [graph for graph in report.graphs if "rope_and_store" in graph]
    assert steps and all("k_scale=" in graph and "weight2=" in graph for graph in steps)
    assert len(report.graphs) == (2 if DEVICE == "cpu" else 4)  # for both layers
    assert all(x.output_quant.is_static and "dense" not in x.mask for x in report.sites)

    cache = transformers.DynamicCache()
    expected = load_plainly(folder)(output.sequences[:, :-1].cpu(), past_key_values=cache).logits
    result = torch.stack(output.logits, 1).cpu()
    # Each of the two layers adds the noise of its own codes.
    assert numerics.relative_error(result, expected[:, 8:]) < numerics.FP8_BOTH * 2**0.5
    ours, theirs = cache_of(output).layers[0], cache.layers[0]
    assert numerics.relative_error(ours.keys.cpu(), theirs.keys) < numerics.FP8_OUTPUT
    codes = ours.values.float() / model.model.layers[0].self_attn.v_scale
    assert torch.allclose(codes, codes.to(torch.float8_e4m3fn).float(), rtol=2**-7)


def test_windows_chunks_beams_and_later_turns_round_as_the_library_does(tmp_path):
    options = {"family": "Mistral", "sliding_window": 6, "dtype": torch.float32}
    folder = save_compressed(tmp_path, "FP8", "attn_head", **options)
    model = fa_fused.hf.compile_generation(converted(folder), backend="eager")
    plain, prompt = load_plainly(folder), torch.randint(1, 64, (2, 9))

    def same(tokens, cache=None, **options):
        calls = [{"past_key_values": copy.deepcopy(cache)} if cache else {} for _ in range(2)]
        ours, theirs = (
            each.generate(tokens, max_new_tokens=5, **WHOLE | options | call)
            for each, call in zip((model, plain), calls, strict=True)
        )
        assert how(model)[1] == "compiled"
        assert_same_rounding(torch.stack(ours.logits), torch.stack(theirs.logits))
        return ours

    first = same(prompt)
    same(torch.cat([first.sequences, prompt[:, :3]], 1), cache_of(first))
    same(prompt, prefill_chunk_size=4)
    same(prompt[:1], num_beams=2)
