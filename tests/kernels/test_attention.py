"""The Triton kernels against float64, and against `reference`, which rounds as they do.

Lengths are no multiples of a tile, and long enough for masked, unmasked and skipped tiles.
"""

import functools
import math

import pytest
import torch

from fa_kernels.attention.numerics import LEAST_MEAN_KEYS
from fa_kernels.attention.schedule import split_schedule
from fa_kernels.kv_cache.fp8_cache import centre_of
from fa_kernels.kv_cache.op import UNPACK
from fa_kernels.kv_cache.reference.fp8_cache import pack
from fa_kernels.quant.reference import quantize
from fa_kernels.quant.scheme import QuantScheme
from support import layouts, numerics, programs, routes
from support.compiling import DEVICE, random_qkv
from support.masks import mask_options
from support.programs import E4M3

PRECISIONS = {"16-bit": None, "fp8": E4M3, "int8": torch.int8}
check = functools.partial(routes.check, "triton")


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("q_len", "kv_len"), [(270, 270), (70, 200), (200, 70)])
def test_causal_prefill(q_len, kv_len, precision):
    inputs = random_qkv(1, 2, 1, q_len, kv_len, 64)
    check(inputs, causal=True, query_dtype=PRECISIONS[precision])


@pytest.mark.parametrize("backend", ["triton", pytest.param("cuda", marks=pytest.mark.hopper)])
def test_the_mean_of_some_keys_takes_out_a_bias(backend):
    q, k, v = random_qkv(1, 1, 1, 70, 3 * LEAST_MEAN_KEYS + 50, 64)
    k = k + 20 * torch.randn_like(k[:, :, :1])
    k[:, :, ::3] += 0.25  # so that the mean of other keys would round otherwise
    routes.check(backend, (q, k, v), query_dtype=E4M3)


@pytest.mark.parametrize("precision", ["16-bit", "fp8"])
@pytest.mark.parametrize("q_len", [1, 3, 70])
@pytest.mark.parametrize("kind", ["ranges", "keys", "bool", "bias", "finfo.min"])
def test_masks(kind, q_len, precision):
    options, mask = mask_options(kind, q_len, 530)
    check(random_qkv(2, 2, 1, q_len, 530), mask, query_dtype=PRECISIONS[precision], **options)


@pytest.mark.parametrize("precision", ["16-bit", "fp8"])
@pytest.mark.parametrize("q_len", [2, 20])
@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [(32, 32), (64, 64), (80, 80), (96, 96), (128, 128), (256, 256), (192, 128)],
)
def test_head_sizes(dim, value_dim, q_len, precision):
    q, k, v = random_qkv(1, 2, 1, q_len, 260, dim, torch.float16 if dim == 96 else None)
    check((q, k, v[..., :value_dim]), query_dtype=PRECISIONS[precision])


@pytest.mark.parametrize("q_len", [1, 5, 17])
@pytest.mark.parametrize(("heads", "kv_heads"), [(28, 4), (40, 8), (64, 1)])
def test_head_counts(heads, kv_heads, q_len):
    check(random_qkv(1, heads, kv_heads, q_len, 30), causal=True)


def test_sections_of_heads_with_a_remainder(monkeypatch):
    monkeypatch.setattr("fa_kernels.attention.schedule.L2_SECTION_BYTES", 2 * 70 * 64 * 2)
    check(random_qkv(5, 2, 1, 70), causal=True)


LAYOUTS = {
    "token-major": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "channels outermost": layouts.by_column,
    "sliced": lambda x: torch.cat([x, x[..., :3]], -1)[..., :-3],
    "odd offset": layouts.odd_offset,
    "expanded": layouts.expanded,
}


@pytest.mark.parametrize("precision", ["16-bit", "fp8"])
@pytest.mark.parametrize("q_len", [2, 20])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_what_a_dense_copy_gives(layout, q_len, precision):
    inputs = [LAYOUTS[layout](x) for x in random_qkv(2, 2, 2, q_len, 50)]
    options = {"query_dtype": PRECISIONS[precision]}
    dense = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
    out = routes.run("triton", *inputs, heads_first=True, **options).out
    assert out.is_contiguous()
    assert torch.equal(out, routes.run("triton", *dense, **options).out)


@pytest.mark.parametrize(
    ("precision", "cache_dtype"), [("16-bit", E4M3), ("fp8", E4M3), ("16-bit", torch.float8_e5m2)]
)
@pytest.mark.parametrize("batch", [2, pytest.param(200, marks=pytest.mark.gpu)])
def test_fp8_cache(precision, cache_dtype, batch):
    q, k, v = random_qkv(batch, 4, 2, 1, 300, 64)
    k_scale, v_scale = torch.rand(batch, 2, device=DEVICE) + 0.5, torch.rand(1, 2, device=DEVICE)
    k, v = k.to(cache_dtype), v.to(cache_dtype)
    options = {"k_scale": k_scale, "v_scale": v_scale, "query_dtype": PRECISIONS[precision]}
    out = routes.run("triton", q, k, v, **options).out
    real = k.float() * k_scale[..., None, None], v.float() * v_scale[..., None, None]
    limit = numerics.FP8_OUTPUT if precision == "fp8" else numerics.MODEL_DTYPE
    assert numerics.relative_error(out, numerics.exact_attention(q, *real)) < limit


@pytest.mark.parametrize(
    ("batch", "q_len", "kv_len"), [(2, 20, 50), (2, 3, 50), (2, 3, 300), (1, 1, 300)]
)
@pytest.mark.parametrize(
    "scheme",
    ["static", "tensor", "token", *(f"group group_size={size}" for size in (16, 48, 72))],
)
def test_fused_quant_equals_a_separate_one(scheme, batch, q_len, kv_len):
    """In the epilogue, the merge or the light pass, for a head size that is no power of two."""
    inputs = random_qkv(batch, 3, 1, q_len, kv_len, 48)
    assert (split_schedule(routes.describe(*inputs)).splits > 1) == (kv_len == 300)
    scale = torch.tensor([0.002], device=DEVICE) if scheme == "static" else None
    codes, scales, _ = routes.run("triton", *inputs, quant=scheme, out_scale=scale)
    plain = routes.run("triton", *inputs).out.transpose(1, 2).flatten(2)
    expected, expected_scales = quantize(plain, QuantScheme.parse(scheme), scale)
    torch.testing.assert_close(scales, expected_scales, rtol=2**-7, atol=0)
    # The two may sum in different orders, and so differ in the last bit of a few values.
    assert (codes.transpose(1, 2).flatten(2).float() != expected.float()).float().mean() < 0.01


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("operand", [0, 1, 2])
def test_a_non_finite_input_shows_in_its_own_head_only(operand, poison, precision):
    inputs = random_qkv(1, 2, 2, 20, 150)
    inputs[operand][0, 1, 7, 3] = poison
    out = routes.run("triton", *inputs, query_dtype=PRECISIONS[precision]).out
    assert out[0, 0].isfinite().all()
    assert not out[0, 1].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_long_prefill(dim, precision):
    check(random_qkv(2, 8, 2, 3000, 3000, dim), causal=True, query_dtype=PRECISIONS[precision])


@pytest.mark.gpu
@pytest.mark.parametrize("quant", [None, "token"])
@pytest.mark.parametrize("heads_first", [False, True])
def test_torch_kernels(heads_first, quant):
    backend = "cudnn" if torch.cuda.get_device_capability()[0] in (9, 10) else "flash"
    inputs = random_qkv(2, 8, 2, 300, 400, 64)
    out, scales, _ = routes.run(backend, *inputs, heads_first=heads_first, causal=True, quant=quant)
    assert out.is_contiguous() == (heads_first and not quant)
    out = out.transpose(1, 2).flatten(2)
    exact = numerics.exact_attention(*inputs, causal=True).transpose(1, 2).flatten(2)
    error = numerics.relative_error(programs.dequantized(out, scales) if quant else out, exact)
    assert error < (numerics.FP8_OUTPUT if quant else numerics.MODEL_DTYPE)


SINKS = torch.linspace(-1, 6, 4, device=DEVICE)[::2]


@pytest.mark.parametrize("precision", ["16-bit", "fp8"])
@pytest.mark.parametrize("q_len", [2, 70])
@pytest.mark.parametrize(
    "features",
    [
        {"softcap": 1.5},
        {"sinks": SINKS, "kind": "keys"},
        {"softcap": 3.0, "sinks": SINKS, "kind": "bias"},
    ],
    ids=["softcap", "sinks", "both"],
)
def test_soft_cap_and_sinks(features, q_len, precision):
    features = dict(features)
    options = mask_options(features.pop("kind"), q_len, 300)[0] if "kind" in features else {}
    q, k, v = random_qkv(2, 2, 1, q_len, 300)
    # With a mean, so that centring K would show.
    check((q, k + 0.5, v), query_dtype=PRECISIONS[precision], **options, **features)


@pytest.mark.parametrize("precision", ["16-bit", "fp8"])
@pytest.mark.parametrize("softcap", [None, 4.0])
@pytest.mark.parametrize(
    ("batch", "dim"), [(2, 80), (1, 40), pytest.param(150, 128, marks=pytest.mark.gpu)]
)
def test_packed_cache(batch, dim, softcap, precision):
    q, k, v = random_qkv(batch, 4, 2, 1, 300, dim)
    k, v = k + 1, v * 2.0 ** torch.randint(-20, 12, (batch, 2, 300, 1), device=DEVICE)
    centre = centre_of(k)
    (k, k_scale), (v, v_scale) = pack(k, centre), pack(v, None)
    options = {"k_scale": k_scale, "v_scale": v_scale, "k_centre": centre, "softcap": softcap}
    codes = k.view(E4M3), v.view(E4M3)
    out = routes.run("triton", q, *codes, query_dtype=PRECISIONS[precision], **options).out
    real = (
        UNPACK(k, k_scale, centre, torch.float32),
        UNPACK(v, v_scale, None, torch.float32),
    )
    limit = numerics.FP8_OUTPUT if precision == "fp8" else numerics.MODEL_DTYPE
    assert numerics.relative_error(out, numerics.exact_attention(q, *real, softcap=softcap)) < limit
