"""Every route's log-sum-exp is that of the true logits, whatever centre K has lost."""

import math

import pytest
import torch

from support import numerics, routes
from support.compiling import DEVICE, random_qkv
from support.masks import mask_options
from support.programs import E4M3

PREFILL = [
    ("reference", None),
    ("reference", E4M3),
    ("triton", None),
    ("triton", E4M3),
    ("triton", torch.int8),
    pytest.param("cuda", E4M3, marks=pytest.mark.hopper),
    pytest.param("cuda", torch.int8, marks=pytest.mark.hopper),
]
VENDORS = [pytest.param(name, None, marks=pytest.mark.hopper) for name in ("cudnn", "flash")]


def check(backend, query_dtype, q, k, v, exact_mask=None, **options):
    out, _, lse = routes.run(backend, q, k, v, query_dtype=query_dtype, returns_lse=True, **options)
    features = {name: options[name] for name in ("causal", "softcap", "sinks") if name in options}
    exact = numerics.exact_logits(q, k, exact_mask, **features).logsumexp(-1)
    assert lse.dtype == torch.float32 and lse.is_contiguous()
    assert torch.equal(lse == -math.inf, exact == -math.inf)
    # A row with one key has all of that logit's rounding, which is about 0.04 in FP8.
    assert (lse - exact).nan_to_num(0).abs().max() < (0.25 if query_dtype else 2e-3)
    assert not lse.isnan().any()
    plain = routes.run(backend, q, k, v, query_dtype=query_dtype, **options).out
    assert numerics.relative_error(out, plain) < (numerics.FP8_BOTH if query_dtype else 1e-6)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("backend", "query_dtype"), PREFILL + VENDORS)
def test_prefill_with_a_bias_in_the_keys(backend, query_dtype, causal):
    q, k, v = random_qkv(2, 4, 2, 150, 150, 64)
    check(backend, query_dtype, q, k + 3, v, causal=causal)


@pytest.mark.parametrize("kind", ["ranges", "keys", "bool", "bias"])
@pytest.mark.parametrize(("backend", "query_dtype"), PREFILL)
def test_masks_and_rows_that_see_nothing(backend, query_dtype, kind):
    if backend == "cuda" and kind == "bias":
        pytest.skip("the CUDA kernel takes no additive mask")
    options, mask = mask_options(kind, 170, 200)
    q, k, v = random_qkv(2, 2, 1, 170, 200, 64)
    check(backend, query_dtype, q, k + 3, v, mask, **options)


@pytest.mark.parametrize(("backend", "query_dtype"), PREFILL)
def test_each_packed_document_gets_its_own_centre_back(backend, query_dtype):
    q, k, v = random_qkv(1, 2, 2, 200, 200, 64)
    k[:, :, 90:] += 10
    i = torch.arange(200, device=DEVICE)
    bounds = torch.stack([90 * (i >= 90), i + 1], 1).int()[None]
    mask = (i >= bounds[0, :, :1]) & (i < bounds[0, :, 1:])
    check(backend, query_dtype, q, k, v, mask, bounds=bounds)


@pytest.mark.parametrize(("backend", "query_dtype"), PREFILL)
def test_a_soft_cap_and_sinks(backend, query_dtype):
    sinks = torch.tensor([1.0, 6.0], device=DEVICE)
    check(backend, query_dtype, *random_qkv(1, 2, 1, 70, 70, 64), softcap=3.0, sinks=sinks)


@pytest.mark.parametrize("query_dtype", [None, E4M3])
@pytest.mark.parametrize("kv_len", [50, 700], ids=["whole", "split"])
def test_decode(kv_len, query_dtype):
    q, k, v = random_qkv(2, 4, 2, 3, kv_len, 64)
    mask = torch.tensor([True, False], device=DEVICE)[:, None, None, None].expand(2, 1, 1, kv_len)
    check("triton", query_dtype, q, k + 3, v, mask, mask=mask)
