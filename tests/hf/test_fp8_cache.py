"""`FP8Cache`, eagerly and compiled."""

import pytest
import torch

import fa_fused
from support import numerics
from support.compiling import DEVICE, explain
from support.decoders import tiny_config, tiny_decoder, transformers
from support.programs import E4M3


def new_cache(length=64):
    return fa_fused.hf.FP8Cache(tiny_config(), length)


def states(tokens):
    return torch.randn(2, 2, 1, tokens, 64).to(DEVICE, torch.float16)


def tensors_in(holder):
    for held in holder if isinstance(holder, list) else vars(holder).values():
        if isinstance(held, torch.Tensor):
            yield held
        elif isinstance(held, list) or hasattr(held, "is_compileable"):
            yield from tensors_in(held)


def test_it_takes_half_the_memory():
    caches = new_cache(4096), transformers.StaticCache(tiny_config(), 4096)
    for cache in caches:
        cache.early_initialization(2, 1, 64, torch.bfloat16, torch.device(DEVICE))
    ours, theirs = (sum(x.nbytes for x in tensors_in(cache)) for cache in caches)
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


def junk_and_real_keys(case, k):
    """The updates for keys 0..63, of which 48..63 are real, and where those land in the cache."""
    junk, real = k[:, :, :48] + 30 * torch.randn_like(k[:, :, :1]), k[:, :, 48:]
    outlier = 10 * k[:, :, :1]
    return {
        "left padding": ([torch.cat([junk, real], 2)], 48),
        "right padding": ([torch.cat([real, junk], 2)], 0),
        "padding in earlier updates": ([*junk.split(24, 2), real], 48),
        "a lone first key": ([outlier, real], 1),
        "a lone first key, then steps": ([outlier, *real.split(1, 2)], 1),
    }[case]


@pytest.mark.parametrize("is_window", [False, True], ids=["full", "window"])
@pytest.mark.parametrize("bias", [0, 30])
@pytest.mark.parametrize(
    "case",
    [
        "left padding",
        "right padding",
        "padding in earlier updates",
        "a lone first key",
        "a lone first key, then steps",
    ],
)
def test_other_keys_do_not_spoil_the_real_ones(case, bias, is_window):
    """``bias`` is shared by all keys, as Qwen2's is, and does not count towards their size."""
    config = tiny_config("Mistral", sliding_window=70) if is_window else tiny_config()
    cache, (k, shared) = fa_fused.hf.FP8Cache(config, 80), states(64)
    shared = bias * shared[:, :, :1]
    updates, start = junk_and_real_keys(case, k + shared)
    for update in updates:
        held, _ = cache.update(update, update, 0)
    real = (k + shared)[:, :, 48:]
    error = numerics.relative_error(held[:, :, start : start + 16] - shared, real - shared)
    assert error < (1.25 if bias else 1) * numerics.FP8_OUTPUT


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_decode_adds_each_keys_centre_back(backend):
    """Three clusters of keys, which take different centres, and all get some of the weight."""
    cache, (k, v), q = new_cache(), states(49), states(1)[0]
    k[:, :, :16, 0] += 40
    k[:, :, 32:, 1] += 40
    q[..., :2] = torch.tensor([0.125, -0.125])
    cache.update(k[:, :, :48], v[:, :, :48], 0)

    def step(q, k, v):
        mask = torch.arange(64, device=DEVICE) < 49
        return torch.nn.functional.scaled_dot_product_attention(
            q, *cache.update(k, v, 0), mask[None]
        )

    report = explain(step, q, k[:, :, 48:], v[:, :, 48:], strict=True, attention_backend=backend)
    assert "unpack_cache" not in report.graphs[0]
    exact = numerics.exact_attention(q, k, v)
    assert numerics.relative_error(report.output, exact) < numerics.FP8_ATTENTION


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
