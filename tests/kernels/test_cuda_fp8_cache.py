"""The CUDA decode kernel over a packed cache, against float64 and `reference`."""

import math

import pytest
import torch

from fa_kernels.kv_cache.fp8_cache import centre_of
from fa_kernels.kv_cache.op import UNPACK
from fa_kernels.kv_cache.reference.fp8_cache import pack
from fa_kernels.quant.reference import quantize
from fa_kernels.quant.scheme import QuantScheme
from support import numerics, routes
from support.compiling import random_qkv
from support.programs import E4M3

pytestmark = pytest.mark.gpu


def packed_case(batch, heads, kv_heads, length, dim, visible=None):
    """Q and the codes, their options, and the real K and V. Hidden keys hold NaN."""
    q, k, v = random_qkv(batch, heads, kv_heads, 1, length, dim)
    k, v = k + 1, v * 2.0 ** torch.randint(-20, 12, (*v.shape[:3], 1), device="cuda")
    k[:, :, : length // 3] -= 1  # so that the keys choose different centres
    k[:, :, -length // 3 :] += 0.5
    centre = centre_of(k)
    (k, k_scale), (v, v_scale) = pack(k, centre), pack(v, None)
    real = [UNPACK(*x, torch.float32) for x in ((k, k_scale, centre), (v, v_scale, None))]
    for x, garbage in ((k, 0x7F), (v, 0x7F), (k_scale, math.nan), (v_scale, math.nan)):
        if visible is not None:
            x.masked_fill_(~visible.mT, garbage)
    options = {"k_scale": k_scale, "v_scale": v_scale, "k_centre": centre}
    return (q, k.view(E4M3), v.view(E4M3)), options, real


def check(inputs, options, real, visible=None):
    out = routes.run("cuda", *inputs, **options).out
    exact = numerics.exact_attention(inputs[0], *real, visible)
    limit = numerics.FP8_OUTPUT if options.get("query_dtype") else numerics.MODEL_DTYPE
    assert numerics.relative_error(out, exact) < limit
    emulated = routes.run("reference", *inputs, **options).out
    assert numerics.relative_error(out, emulated) < routes.SAME_ROUNDING


@pytest.mark.parametrize("query_dtype", [None, E4M3])
@pytest.mark.parametrize(
    "shape",
    [(1, 32, 8, 4099, 128), (16, 32, 8, 2100, 128), (150, 28, 4, 70, 64), (2, 20, 1, 300, 256)],
    ids=str,
)
def test_shapes(shape, query_dtype):
    inputs, options, real = packed_case(*shape)
    check(inputs, options | {"query_dtype": query_dtype}, real)


@pytest.mark.parametrize("by", ["ranges", "mask", "both"])
def test_hidden_keys(by):
    keys = torch.arange(1000, device="cuda")
    bounds = torch.tensor([[0, 1], [5, 5], [131, 777], [990, 2000]], device="cuda").int()[:, None]
    in_range = ((keys >= bounds[..., :1]) & (keys < bounds[..., 1:]))[:, None]
    holes = ((keys % 7 != 3) & (keys // 300 != 1)).expand_as(in_range)
    given, visible = {
        "ranges": ({"bounds": bounds}, in_range),
        "mask": ({"mask": in_range & holes}, in_range & holes),
        "both": ({"bounds": bounds, "mask": holes[:1]}, in_range & holes),
    }[by]
    inputs, options, real = packed_case(4, 4, 2, 1000, 64, visible)
    check(inputs, options | given | {"query_dtype": E4M3}, real, visible)


@pytest.mark.parametrize("batch", [1, 300])
@pytest.mark.parametrize("scheme", ["token", "group group_size=32"])
def test_fused_quant_equals_a_separate_one(scheme, batch):
    inputs, options, _ = packed_case(batch, 4, 2, 600, 64)
    codes, scales, _ = routes.run("cuda", *inputs, quant=scheme, **options)
    plain = routes.run("cuda", *inputs, **options).out.transpose(1, 2).flatten(2)
    expected, expected_scales = quantize(plain, QuantScheme.parse(scheme), None)
    assert torch.equal(scales, expected_scales)
    assert torch.equal(codes.transpose(1, 2).flatten(2).float(), expected.float())


def test_batch_65536_and_offsets_beyond_32_bits():
    codes = torch.zeros(65536, 1, 260, 128, device="cuda", dtype=E4M3)
    codes[-1] = 3
    scales = torch.ones(65536, 1, 260, 1, device="cuda").bfloat16()
    q = torch.zeros(65536, 1, 1, 128, device="cuda").half()
    out = routes.run(
        "cuda", q, codes, codes, k_scale=scales, v_scale=scales, k_centre=q.float()
    ).out
    assert (out[-1] == 3).all() and (out[:-1] == 0).all()
