"""The backend inside vLLM's own attention layer, on metadata that vLLM's own code makes."""

import re
import sys
from pathlib import Path

import pytest
import torch

import fa_fused.vllm
from fa_kernels.runtime import builds
from support import numerics
from support.engines import HOPPER, KERNEL_SCHEMAS, Pages, engine_config, vllm

HEADS, KV_HEADS, DIM = 4, 2, 64
# New tokens by request. They are a first chunk, a second, decodes beside prompts, and drafts.
STEPS = [
    {0: 40, 1: 7},
    {1: 1, 0: 150, 2: 1},
    {0: 1, 1: 1, 2: 1, 3: 33},
    {0: 1, 1: 1, 2: 1, 3: 1},
    {0: 3, 1: 3, 2: 1, 4: 20},
]


def attention_layer(config, name="layer", **options):
    from vllm.model_executor.layers.attention import Attention

    options = {"head_size": DIM, "cache_config": config.cache_config, "prefix": name} | options
    return Attention(HEADS, scale=0.2, num_kv_heads=KV_HEADS, **options)


def exact(q, k, v, window=None, cap=None, sinks=None):
    """Of the last tokens of one request."""
    q, k, v = (x.double().unflatten(1, (-1, DIM)).transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, 0) for x in (k, v))
    logits = 0.2 * q @ k.mT
    logits = cap * (logits / cap).tanh() if cap else logits
    behind = torch.arange(k.shape[1])[-q.shape[1] :, None] - torch.arange(k.shape[1])
    logits = logits.masked_fill((behind < 0) | (behind >= (window or 1e9)), -torch.inf)
    extra = torch.full([HEADS], -torch.inf) if sinks is None else sinks
    logits = torch.cat([logits, extra[:, None, None].expand(-1, q.shape[1], 1)], 2)
    return (logits.softmax(2)[..., :-1] @ v).transpose(0, 1).flatten(1)


def worst_error(pages, steps=STEPS, padding=0, magnitude=1.0, **features):
    held, errors = {}, []
    for counts in steps:
        qkv = torch.randn(sum(counts.values()) + padding, (HEADS + 2 * KV_HEADS) * DIM)
        q, k, v = qkv.split([HEADS * DIM, KV_HEADS * DIM, KV_HEADS * DIM], 1)
        v *= magnitude
        with pages.step(counts, padding):
            out = pages.layer(q, k, v)
        pieces = (x.split([*counts.values(), padding]) for x in (out, q, k, v))
        for request, ours, new_q, *new in zip(counts, *pieces, strict=False):
            held[request] = [*map(torch.cat, zip(held.get(request, [k[:0]] * 2), new, strict=True))]
            errors.append(numerics.relative_error(ours, exact(new_q, *held[request], **features)))
    return torch.tensor(errors, dtype=torch.float64).max().item()


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize(
    ("cache", "limit"), [("auto", numerics.MODEL_DTYPE), ("fp8", 0.1), ("fp8_e5m2", 0.2)]
)
def test_chunks_decodes_and_drafts_in_one_batch(tmp_path, caplog, cache, limit, heads_first):
    with engine_config(tmp_path, kv_cache_dtype=cache) as config:
        pages = Pages(config, attention_layer(config), heads_first)
        assert worst_error(pages, padding=2 * heads_first) < limit
    assert ("pass --kv-cache-dtype fp8" in caplog.text) == (cache != "fp8")


@pytest.mark.parametrize(("cache", "limit"), [("auto", numerics.MODEL_DTYPE), ("fp8", 0.1)])
def test_a_window_a_soft_cap_and_sinks(tmp_path, cache, limit):
    with engine_config(tmp_path, kv_cache_dtype=cache) as config:
        sinks = torch.zeros(HEADS)
        layer = attention_layer(
            config, per_layer_sliding_window=5, logits_soft_cap=2.0, sinks=sinks
        )
        sinks += torch.arange(HEADS)  # as vLLM loads them, after it has made the layer
        assert worst_error(Pages(config, layer), window=5, cap=2.0, sinks=sinks) < limit


@pytest.mark.parametrize("shape", [(), (KV_HEADS,)])
def test_the_checkpoints_scales(tmp_path, shape):
    """With a scale of 1, these values would saturate."""
    with engine_config(tmp_path, kv_cache_dtype="fp8") as config:
        layer = attention_layer(config)
        spread = torch.arange(1, KV_HEADS + 1).float() if shape else torch.tensor(1.5).float()
        layer._k_scale, layer._v_scale = spread / 64, spread * 16
        assert worst_error(Pages(config, layer), magnitude=1000.0) < 0.1


def test_a_request_reads_the_pages_of_a_cached_prefix(tmp_path):
    with engine_config(tmp_path) as config:
        pages = Pages(config, attention_layer(config))
        q, k, v = (torch.randn(50, heads * DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
        with pages.step({0: 32}):
            pages.layer(q[:32], k[:32], v[:32])
        pages.tables[1, :2], pages.lengths[1] = pages.tables[0, :2], 32
        with pages.step({1: 18}):
            out = pages.layer(q[32:], k[32:], v[32:])
        assert numerics.relative_error(out, exact(q[32:], k, v)) < numerics.MODEL_DTYPE


@pytest.mark.parametrize(
    ("drafts", "counts", "padding", "expected"),
    [
        (0, [1, 1, 1], 5, [(0, 8, False)]),
        (0, [1, 1, 9, 1], 0, [(0, 2, False), (2, 12, True)]),
        (0, [9, 1], 2, [(0, 12, True)]),
        (2, [3, 3], 3, [(0, 9, True)]),
        (2, [3, 1, 4], 0, [(0, 4, True), (4, 8, True)]),
    ],
)
def test_decodes_get_a_call_of_their_own(tmp_path, drafts, counts, padding, expected):
    ngram = {"method": "ngram", "num_speculative_tokens": drafts, "prompt_lookup_max": 2}
    with engine_config(tmp_path, speculative_config=ngram if drafts else None) as config:
        pages = Pages(config, attention_layer(config))
        pages.step(dict(enumerate(counts)), padding)
    parts = pages.metadata["layer"].parts
    assert [(x.tokens.start, x.tokens.stop, x.cu_seqlens_q is not None) for x in parts] == expected


@pytest.mark.parametrize(
    ("arguments", "options", "reason"),
    [
        ({}, {"head_size": 512}, "head size 512 is not a multiple of 8 up to 256"),
        ({"dtype": "float32"}, {}, "dtype not supported"),
        ({"kv_cache_dtype": "float16"}, {}, "bfloat16"),
        ({"kv_cache_dtype": "int8_per_token_head"}, {}, "kv_cache_dtype not supported"),
        ({}, {"attn_type": "encoder_only"}, "attention type encoder_only not supported"),
        ({}, {"alibi_slopes": [0.5] * HEADS}, "does not support alibi_slopes"),
        ({}, {"something_new": 3}, "does not support something_new"),
    ],
)
def test_what_is_refused_at_start_up(tmp_path, arguments, options, reason):
    with pytest.raises(ValueError, match=reason), engine_config(tmp_path, **arguments) as config:
        attention_layer(config, **options)


def test_an_fp8_cache_is_refused_on_a_gpu_without_fp8():
    from fa_fused.vllm.backend import FusedBackend

    call = 128, torch.bfloat16, "fp8", 16, False, False, False, False
    assert FusedBackend.supports_combination(*call, HOPPER) is None
    assert "sm80 has no FP8" in FusedBackend.supports_combination(*call, type(HOPPER)(8, 0))


def test_we_override_only_methods_that_a_supported_vllm_has():
    from vllm.v1.attention.backend import AttentionBackend

    from fa_fused.vllm.backend import FusedBackend

    assert {name for name in vars(FusedBackend) if name[0] != "_"} <= set(dir(AttentionBackend))
    assert not FusedBackend.__abstractmethods__


@pytest.mark.skipif(vllm.__version__ != "0.26.0", reason="later versions lay the cache out")
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_the_cache_is_laid_out_as_for_vllms_own_backends(monkeypatch, layout):
    from vllm.v1.attention.backends import triton_attn, utils

    from fa_fused.vllm.backend import FusedBackend

    for module in (utils, triton_attn):
        monkeypatch.setattr(module, "get_kv_cache_layout", lambda: layout)
    ours, theirs = (
        (
            each.get_kv_cache_shape(9, 16, 2, 64, cache_dtype_str="fp8"),
            *map(each.get_kv_cache_stride_order, (False, True)),
        )
        for each in (FusedBackend, triton_attn.TritonAttentionBackend)
    )
    assert ours == theirs


def test_installing_us_changes_nothing(tmp_path):
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    with engine_config(tmp_path, attention_backend=None) as config:
        assert config.attention_config.backend is None
        assert "post_grad_custom_post_pass" not in config.compilation_config.inductor_compile_config
    custom = AttentionBackendEnum.CUSTOM
    assert [each for each in AttentionBackendEnum if each.is_overridden()] == [custom]
    ours = custom.get_path()
    register_backend(custom, "another.Backend")
    fa_fused.vllm.register()
    theirs = custom.get_path()
    register_backend(custom, ours)
    assert theirs == "another.Backend"


def test_an_older_vllm_is_left_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", None)
    with pytest.raises(ImportError):
        fa_fused.vllm.register()
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.10.2")
    fa_fused.vllm.register()


def test_the_stand_ins_have_the_schemas_of_vllms_kernels():
    (library,) = Path(vllm.__file__).parent.glob("_C_stable*.so")
    text = library.read_bytes()
    for schema in KERNEL_SCHEMAS:
        assert re.search(" +".join(map(re.escape, schema.split())).encode(), text), schema


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_nothing_is_built_after_the_first_run(tmp_path, monkeypatch, cache):
    monkeypatch.setattr(builds, "_built", set())
    with engine_config(tmp_path, kv_cache_dtype=cache) as config:
        pages = Pages(config, attention_layer(config))
        worst_error(pages, [{0: 2}])
        built, pages.lengths[0] = builds.built_count(), 0
        steps = [*STEPS, dict.fromkeys(range(16), 1), {0: 1, 5: 450, 6: 450}, {7: 1}]
        assert worst_error(pages, steps) < 0.1
    assert builds.built_count() == built > 3
