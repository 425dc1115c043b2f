"""Results and cached values saturate at the end of their dtype's range, on every route."""

import math

import pytest
import torch

import fa_fused
from fa_kernels.kv_cache.fp8_cache import centre_of
from fa_kernels.kv_cache.reference import fp8_cache as reference_packing
from fa_kernels.kv_cache.reference import write as reference_heads
from fa_kernels.kv_cache.spec import Rotation, Tables, Write
from fa_kernels.kv_cache.triton import fp8_cache as packing
from fa_kernels.kv_cache.triton import write as heads
from support import paging, planning, routes
from support.compiling import DEVICE, random_qkv
from support.programs import E4M3

LARGEST = torch.finfo(torch.float16).max
CUDA = pytest.param("cuda", marks=pytest.mark.hopper)


def largest_values(q_len, kv_len):
    q, k, v = random_qkv(2, 4, 2, q_len, kv_len, 64, torch.float16)
    return q * 3, k, v[:, :, :1].sign().expand_as(v) * LARGEST


def assert_saturated(out, v):
    expected = v[:, :, :1].repeat_interleave(2, 1).expand_as(out)
    torch.testing.assert_close(out.float(), expected.float(), rtol=0.07, atol=0)


@pytest.mark.parametrize("backend", ["reference", "triton", CUDA])
@pytest.mark.parametrize("query_dtype", [E4M3, torch.int8], ids=["fp8", "int8"])
@pytest.mark.parametrize("quant", [None, "group group_size=64"])
def test_prefill(backend, query_dtype, quant):
    q, k, v = largest_values(40, 40)
    out, scales, _ = routes.run(backend, q, k, v, query_dtype=query_dtype, quant=quant)
    assert_saturated(out.float() * scales.view(2, 40, 4, 1).transpose(1, 2) if quant else out, v)


@pytest.mark.parametrize("backend", ["reference", "triton", CUDA])
@pytest.mark.parametrize("kv_len", [40, 600], ids=["unsplit", "split"])
def test_decode_from_an_fp8_cache(backend, kv_len):
    """A scale in bf16 can round up, so that the largest code stands for more than V did."""
    q, k, v = largest_values(1, kv_len)
    centre = centre_of(k)
    (k8, k_scale), (v8, v_scale) = (
        reference_packing.pack(k, centre),
        reference_packing.pack(v, None),
    )
    options = {"k_scale": k_scale, "v_scale": v_scale * 1.01, "k_centre": centre}
    assert_saturated(routes.run(backend, q, k8.view(E4M3), v8.view(E4M3), **options).out, v)


@pytest.mark.parametrize("backend", ["reference", "triton", CUDA])
@pytest.mark.parametrize("queries", [1, 20])
def test_paged_values_whose_scale_takes_them_out_of_range(backend, queries):
    cache = paging.paged([(torch.randn(30, 1, 64), torch.full((30, 1, 64), -448.0))])
    q, v_scale = torch.randn(queries, 2, 64).to(DEVICE).half(), torch.tensor([147.0], device=DEVICE)
    edges = paging.running_count([queries]) if queries > 1 else None
    assert (paging.run(backend, q, *cache, cu_seqlens_q=edges, v_scale=v_scale) == -LARGEST).all()


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_an_infinite_value_is_not_hidden(backend):
    q, k, v = random_qkv(1, 1, 1, 20, dim=64, dtype=torch.float16)
    v[0, 0, 3, 5] = math.inf
    assert (routes.run(backend, q, k, v).out[..., 5] == math.inf).all()


@pytest.mark.parametrize(
    "unpack", [reference_packing.unpack_into, planning.on_tensors(packing.unpack)]
)
def test_unpacking(unpack):
    _, _, x = largest_values(1, 20)
    x[..., ::3] = 0
    centre, out = torch.zeros_like(centre_of(x)), torch.empty_like(x)
    unpack(out, *reference_packing.pack(x, centre), centre)
    torch.testing.assert_close(out.float(), x.float(), rtol=0, atol=0.1 * LARGEST)


@pytest.mark.parametrize(
    "write_heads", [reference_heads.write_heads, planning.on_tensors(heads.write_heads)]
)
@pytest.mark.parametrize(
    ("dtype", "size", "scale", "turn"),
    [
        (torch.bfloat16, 1e5, None, None),
        (torch.bfloat16, 1e5, None, 0.5),
        (torch.float16, 6e4, 0.5, None),
        (torch.float16, 6e4, None, 0.7),
    ],
)
def test_writes_to_an_fp16_cache(write_heads, dtype, size, scale, turn):
    x = torch.tensor([size, -size, math.nan], device=DEVICE).to(dtype)[:, None].repeat(1, 1, 1, 64)
    cache = torch.zeros(1, 1, 3, 64, dtype=torch.float16, device=DEVICE)
    table = turn and torch.full((1, 1, 1, 64), turn, device=DEVICE)
    write = Write(x, cache, "slot", scale and torch.tensor([scale], device=DEVICE))
    slots = torch.arange(3, device=DEVICE)
    write_heads(None, write, None, slots, turn and Tables(Rotation(32), table, table))
    assert cache[0, 0, :2, -1].tolist() == [LARGEST, -LARGEST]
    assert cache[0, 0, 2].isnan().all()


def test_append_kv():
    k = torch.full((1, 2, 64), 1e5, dtype=torch.bfloat16, device=DEVICE)
    k_cache, v_cache = torch.zeros(2, 1, 2, 16, 64, dtype=torch.float16, device=DEVICE)
    fa_fused.append_kv(k, -k, k_cache, v_cache, torch.tensor([3], device=DEVICE))
    assert (k_cache[:, :, 3] == LARGEST).all() and (v_cache[:, :, 3] == -LARGEST).all()
