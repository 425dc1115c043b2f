"""The CUDA prefill kernels keep Q x K in fp16 or in integers. No result may show their range."""

import dataclasses
import math

import pytest
import torch

from fa_kernels.attention.paged_op import describe_paged
from fa_kernels.attention.reference.backend import ReferenceBackend
from fa_kernels.attention.spec import PagedInputs
from support import numerics, paging, planning, routes
from support.compiling import DEVICE
from support.programs import E4M3

BACKENDS = ["imitation", pytest.param("cuda", marks=pytest.mark.hopper)]
pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def dense(backend, q, k, v, scale, query_dtype=E4M3):
    """One query of ``[dim]`` over keys and values of ``[keys, dim]``, as `paged` has it."""
    q, k, v = (x.to(DEVICE, torch.bfloat16)[None, None] for x in (q.repeat(17, 1), k, v))
    route = {"imitates": "cuda"} if backend == "imitation" else {}
    out = routes.run(backend, q, k, v, scale=scale, query_dtype=query_dtype, **route).out
    return out[0, 0, 0].cpu()


def int8(*arguments):
    return dense(*arguments, torch.int8)


def paged(backend, q, k, v, scale, q_scale=None):
    q, cache = q.to(DEVICE, torch.bfloat16)[None, None], paging.paged([(k[:, None], v[:, None])])
    options = {"cu_seqlens_q": paging.running_count([1])}
    options["q_scale"] = q_scale and torch.tensor([q_scale], device=DEVICE)
    if backend == "cuda":
        return paging.run(backend, q, *cache, scale=scale, **options)[0, 0].cpu()
    inputs = PagedInputs(q, *cache, **options)
    spec = dataclasses.replace(describe_paged(inputs, None, scale), query_dtype=E4M3)
    return planning.run(ReferenceBackend("cuda").plan, spec, inputs, None)[0][0, 0].cpu()


def columns(values, dim=128):
    return torch.as_tensor(values).float()[:, None].repeat(1, dim)


def assert_all(out, expected, rel):
    assert out.tolist() == pytest.approx([expected] * len(out), rel=rel)


@pytest.mark.parametrize("is_flat", [True, False], ids=["flat", "flat once rotated"])
@pytest.mark.parametrize(
    ("attend", "dim"), [(dense, 64), (dense, 128), (dense, 256), (paged, 64), (paged, 128)]
)
def test_the_largest_codes_in_every_channel(backend, attend, dim, is_flat):
    q = torch.ones(dim) if is_flat else (torch.arange(dim) % 128 == 0).float()
    k, scale = columns([448, -448], dim) * q, math.log(2) / 448 / q.sum().item()
    assert_all(attend(backend, q, k, columns([5, 0], dim), scale), 4, rel=0.005)


@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize("pairs", [1, 64], ids=["masked tile", "whole tile"])
def test_the_largest_int8_sums(backend, pairs, dim):
    q = (torch.arange(dim) % 128 == 0).float()  # which the rotation makes flat
    k, scale = columns([448, -448] * pairs, dim) * q, math.log(2) / 448 / q.sum().item()
    assert_all(int8(backend, q, k, columns([5, 0] * pairs, dim), scale), 4, rel=0.005)


@pytest.mark.parametrize("attend", [dense, paged, int8])
@pytest.mark.parametrize("hot", [200, 399], ids=["whole tile", "masked tile"])
@pytest.mark.parametrize("power", [-100, -40, -24, 8, 20, 40, 60])
def test_logits_of_any_size(backend, attend, hot, power):
    logits, values = torch.ones(400), torch.ones(400)
    logits[:128], logits[hot], values[hot] = -3, 2, 448
    q = torch.full((128,), 2.0**power)
    out = attend(backend, q, columns(logits), columns(values), 1.0)
    assert_all(out, 448 if power > 0 else values.mean().item(), rel=0.005)


@pytest.mark.parametrize("attend", [dense, paged, int8])
@pytest.mark.parametrize("hot", [0, 2000, 4095])
def test_tiles_far_below_the_maximum_add_nothing(backend, attend, hot):
    logits, values = torch.zeros(4096), torch.full((4096,), 448.0)
    logits[hot], values[hot] = 1, 2**-6
    out = attend(backend, torch.ones(128), columns(logits), columns(values), 1.0)
    assert_all(out, 2**-6, rel=0.005)


@pytest.mark.parametrize("attend", [dense, paged, int8])
@pytest.mark.parametrize("keys", [640, 448], ids=["whole tiles", "masked tile"])
def test_equal_keys_weigh_the_same_before_and_after_the_sums_are_rescaled(backend, attend, keys):
    """In log2 units, the third tile lies 50 above the first, and its neighbours 46."""
    logits, values = torch.full((keys,), -32.0), torch.full((keys,), 448.0)
    for first, logit, value in ((128, 14, 0), (256, 18, 224), (384, 14, 448)):
        logits[first : first + 64], values[first : first + 64] = logit, value
    q = (torch.arange(128) == 0).float()
    out = attend(backend, q, columns(logits) * q, columns(values), math.log(2))
    assert_all(out, 224, rel=0.005)


@pytest.mark.parametrize(("q", "acts_as"), [(2**-9, 2**-9), (1, 1), (448, 448), (30000, 448)])
def test_a_static_query_scale_keeps_its_whole_range(backend, q, acts_as):
    scale = math.log(2) / (448 * 128 * acts_as)
    out = paged(backend, torch.full((128,), q), columns([448, -448]), columns([5, 0]), scale, 1.0)
    assert_all(out, 4, rel=0.005)


def test_a_cache_with_a_constant_channel(backend):
    """A cache is not centred, so here all logits lie near 60."""
    q, (k, v) = torch.randn(128).bfloat16().float(), torch.randn(2, 1000, 128).to(E4M3).float()
    q[0], k[:, 0] = 7, 96
    exact = numerics.exact_attention(q[None, None, None], k[None, None], v[None, None])[0, 0, 0]
    out = paged(backend, q, k, v, 128**-0.5)
    assert numerics.relative_error(out, exact) < numerics.FP8_ATTENTION
