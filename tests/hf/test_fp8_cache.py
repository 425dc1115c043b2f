"""`FP8Cache`, eagerly and compiled."""

import pytest
import torch

import fa_fused
from fa_fused.hf.generation import _tensors_in
from support import numerics
from support.compiling import DEVICE, explain
from support.decoders import tiny_config, tiny_decoder, transformers
from support.programs import E4M3


def new_cache(length=64):
    return fa_fused.hf.FP8Cache(tiny_config(), length)


def states(tokens):
    return torch.randn(2, 2, 1, tokens, 64).to(DEVICE, torch.float16)


def test_it_takes_half_the_memory():
    caches = new_cache(4096), transformers.StaticCache(tiny_config(), 4096)
    for cache in caches:
        cache.early_initialization(2, 1, 64, torch.bfloat16, torch.device(DEVICE))
    ours, theirs = (sum(x.nbytes for x in _tensors_in(cache)) for cache in caches)
    assert ours / theirs == pytest.approx((64 + 2) / 128, abs=0.001)


def test_an_outlier_spoils_no_other_token():
    cache, (k, v) = new_cache(), states(41)
    for outlier in (0, 40):
        k[:, :, outlier] *= 3000
        v[:, :, outlier] *= 3000
    cache.update(k[:, :, :40], v[:, :, :40], 0)
    for ours, exact in zip(cache.update(k[:, :, 40:], v[:, :, 40:], 0), (k, v), strict=True):
        for tokens in (slice(1, 40), slice(40, 41)):
            error = numerics.relative_error(ours[:, :, tokens], exact[:, :, tokens])
            assert error < numerics.FP8_OUTPUT


@pytest.mark.parametrize("size", [5e-4, 1000])
def test_nothing_is_left_of_a_warm_up(size):
    used, fresh, (k, v) = new_cache(), new_cache(), states(9) * size
    used.update(*(states(5) + 77), 0)
    used.reset()
    for ours, expected in zip(used.update(k, v, 0), fresh.update(k, v, 0), strict=True):
        assert torch.equal(ours[:, :, :9], expected[:, :, :9])
    assert numerics.relative_error(ours[:, :, :9], v) < numerics.FP8_OUTPUT


def test_a_large_key_bias():
    cache, k = new_cache(2), torch.zeros(1, 1, 2, 64, device=DEVICE).half()
    k[0, 0, :, 0], q = torch.tensor([388, 380]), torch.eye(1, 64, device=DEVICE).half()[None, None]
    v = torch.tensor([1.0, 0], device=DEVICE)[:, None].expand_as(k).half()
    cache.update(k[:, :, :1], v[:, :, :1], 0)

    def step(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, *cache.update(k, v, 0), scale=1)

    report = explain(step, q, k[:, :, 1:], v[:, :, 1:], strict=True)
    assert report.sites[0].query_dtype == E4M3
    assert report.output[0, 0, 0, 0].item() == pytest.approx(0.9997, abs=0.004)


MODELS = {
    "llama": lambda: tiny_decoder(),
    "window": lambda: tiny_decoder("Mistral", sliding_window=12),
    "soft cap": lambda: tiny_decoder(
        "Gemma2", "eager", sliding_window=12, attn_logit_softcapping=0.5
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_decode_reads_the_codes_directly(name):
    model, tokens = MODELS[name](), torch.randint(64, (2, 22), device=DEVICE)
    padding = (torch.arange(30, device=DEVICE) >= torch.tensor([[0], [15]], device=DEVICE)).long()
    cache = fa_fused.hf.FP8Cache(model.config, 30)

    def step(tokens):
        return model(tokens, attention_mask=padding, past_key_values=cache).logits[:, -1]

    step(tokens[:, :20])
    eager, report = step(tokens[:, 20:21]), explain(step, tokens[:, 21:], strict=True)
    assert [site.query_dtype for site in report.sites] == [E4M3] * 2
    assert "unpack_cache" not in report.graphs[0]
    assert report.graphs[0].count("rope_and_pack") == {"llama": 2, "window": 0, "soft cap": 1}[name]
    exact = model(tokens, attention_mask=padding[:, :22]).logits
    for ours, expected in ((eager, exact[:, 20]), (report.output, exact[:, 21])):
        assert numerics.relative_error(ours, expected) < numerics.FP8_ATTENTION


def test_beams_take_their_scales_and_centre_along():
    cache, (k, v) = new_cache(), states(6)
    k[1] += 50
    cache.update(k[:, :, :5], v[:, :, :5] * 9, 0)
    cache.reorder_cache(torch.tensor([1, 1], device=DEVICE))
    ours = cache.update(k[:, :, 5:], v[:, :, 5:], 0)
    for result, expected in zip(ours, (k, v * 9), strict=True):
        assert numerics.relative_error(result[0, :, :5], expected[1, :, :5]) < numerics.FP8_OUTPUT


def test_compiled_prefill_is_no_fallback(caplog):
    model, tokens = tiny_decoder(), torch.randint(64, (2, 40), device=DEVICE)
    cache = new_cache()
    report = explain(lambda tokens: model(tokens, past_key_values=cache).logits, tokens)
    assert [(site.fused, site.fallback) for site in report.sites] == [(True, False)] * 2
    assert not [record for record in caplog.records if record.name == "fa_fused"]
    assert numerics.relative_error(report.output, model(tokens).logits) < numerics.FP8_ATTENTION


def test_another_batch_size_is_refused():
    cache, (k, v) = new_cache(), states(3)
    cache.update(k, v, 0)
    with pytest.raises(ValueError, match="make a new one for another batch"):
        cache.update(k[:1], v[:1], 0)
