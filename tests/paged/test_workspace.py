"""`workspace_bytes` against what a plan really allocates."""

import dataclasses
import gc
import random
from unittest import mock

import pytest
import torch

import fa_fused
from fa_kernels.attention.paged_op import describe_paged, eager_route
from fa_kernels.attention.selection import BACKENDS
from fa_kernels.attention.spec import PagedInputs
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.target import NAMED_TARGETS
from support import planning
from support.paging import E4M3

SHAPE = (32, 8, 128)


def allocated(batch, length, tokens=None, window=None, quant=None, backend="triton"):
    """The bytes of all allocations but the results, in a run without the launches."""
    q = torch.empty(tokens or batch, 32, 128, dtype=torch.bfloat16, device="meta")
    cache = q.new_empty(1, 8, 64, 128, dtype=E4M3)
    tables = q.new_empty(batch, length // 64, dtype=torch.int32)
    inputs = PagedInputs(
        q, cache, cache, tables, tables[:, 0], tokens and tables.new_empty(batch + 1)
    )
    spec = describe_paged(
        inputs, NAMED_TARGETS["sm90"], None, window, None, quant and QuantScheme(quant)
    )
    spec = dataclasses.replace(spec, query_dtype=E4M3)
    plan, arguments = planning.plan_of(
        BACKENDS[backend].plan, spec, inputs, None, target=spec.target
    )
    made, empty = [], torch.empty_strided
    plan.steps.clear()
    with mock.patch("torch.empty_strided", lambda *a, **k: made.append(empty(*a, **k)) or made[-1]):
        results = plan.build(q.device)(arguments)
    return sum(tensor.nbytes for tensor in made) - sum(tensor.nbytes for tensor in results)


def bound(**limits):
    return fa_fused.workspace_bytes(*SHAPE, target="sm90", **limits)


@pytest.mark.parametrize("backend", ["triton", "cuda"])
def test_a_window_bounds_the_workspace(backend):
    short, long = (allocated(1, n, window=1024, backend=backend) for n in (4096, 1 << 20))
    assert short == long == bound(max_batch=1, max_length=1 << 20, window=1024, backend=backend) > 0
    assert allocated(1, 4096, backend=backend) < allocated(1, 1 << 20, backend=backend)


def test_the_bound_is_reached_below_the_largest_batch():
    by_batch = [
        max(allocated(batch, 8192, backend=backend) for backend in ("triton", "cuda"))
        for batch in range(1, 141)
    ]
    assert bound(max_batch=140, max_length=8192) == max(by_batch) > by_batch[-1]


@pytest.mark.parametrize("backend", ["triton", "cuda"])
@pytest.mark.parametrize("quant", [None, "tensor"])
@pytest.mark.parametrize("window", [None, 500])
def test_the_bound_covers_ragged_batches(window, quant, backend):
    limits = {"max_batch": 9, "max_tokens": 300, "max_length": 65536}
    most = bound(**limits, window=window, quantized_output=bool(quant))
    for batch, tokens in ((1, 1), (1, 9), (2, 16), (9, 9), (5, 40), (3, 111), (1, 300), (9, 300)):
        for length in (128, 8256, 65536):
            assert allocated(batch, length, tokens, window, quant, backend) <= most


@pytest.mark.parametrize("batch", [1, 3])
def test_gathered_keys_take_about_the_size_of_q_however_long_the_cache(batch):
    q_bytes = 4096 * 32 * 128 * 2
    short, long = (allocated(batch, n, 4096, backend="cuda") for n in (4096, 1 << 20))
    most = bound(max_batch=batch, max_length=4096, max_tokens=4096, backend="cuda")
    assert q_bytes < short == long <= most < 1.01 * q_bytes


@pytest.mark.parametrize("dtype", [E4M3, torch.float16, torch.bfloat16])
def test_the_bound_covers_a_vendors_copies_of_ragged_queries(dtype):
    limits = {"max_batch": 1, "max_length": 64, "max_tokens": 8192, "cache_dtype": dtype}
    most = fa_fused.workspace_bytes(*SHAPE, **limits, backend="trtllm", target="sm100")
    query_and_result = 8192 * 32 * 128 * (dtype.itemsize + 2)
    assert most >= (256 << 20) + query_and_result


def test_the_bound_does_not_follow_what_failed_to_build_here(monkeypatch):
    class AllKernels:
        def __contains__(self, choice):
            return choice[-1] != "reference"

    limits = {"max_batch": 4, "max_length": 8192, "quantized_output": True}
    expected = bound(**limits)
    monkeypatch.setattr("fa_kernels.runtime.builds._unbuildable", AllKernels())
    assert bound(**limits) == expected


@pytest.mark.parametrize("seed", range(12))
def test_the_bound_covers_the_plan_of_any_call_within_its_limits(seed):
    pick = random.Random(seed).choice
    heads, kv_heads, dim = *pick([(32, 8), (4, 4), (1, 1), (64, 4)]), pick([64, 80, 128, 256])
    dtype, page, window = pick([E4M3, E4M3, torch.float16]), pick([1, 16]), pick([None, 5000])
    limits = {"max_batch": pick([1, 40]), "max_tokens": pick([3, 4500]), "max_length": 40000}
    layer = {"page_size": page, "window": window, "cache_dtype": dtype, "target": "sm90"}
    most = fa_fused.workspace_bytes(heads, kv_heads, dim, **limits, **layer, quantized_output=True)
    cache = torch.empty(1, kv_heads, page, dim, dtype=dtype, device="meta")
    for _ in range(100):
        batch, tokens, length = (pick([n, pick(range(1, n + 1))]) for n in limits.values())
        tables = cache.new_empty(batch, -(-length // page), dtype=torch.int32)
        edges = pick([None, tables.new_empty(batch + 1)])
        q = cache.new_empty(batch if edges is None else tokens, heads, dim, dtype=torch.float16)
        inputs = PagedInputs(q, cache, cache, tables, tables[:, 0], edges)
        quant = QuantScheme(pick(["token", "tensor"]))
        route = eager_route(
            describe_paged(inputs, NAMED_TARGETS["sm90"], None, window, None, quant), "auto"
        )
        plan, _ = planning.plan_of(
            BACKENDS[route.backend].plan, route.spec, inputs, None, target=route.spec.target
        )
        assert plan.scratch_bytes <= most


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "triton", "trtllm", "cudnn"])
@pytest.mark.parametrize(("batch", "tokens"), [(1, None), (9, None), (3, 300), (3, 5000)])
def test_the_bound_covers_what_the_allocator_sees(backend, batch, tokens):
    dtype = torch.bfloat16 if backend == "cudnn" else E4M3
    q = torch.zeros(tokens or batch, 32, 128, dtype=torch.bfloat16, device="cuda")
    cache = torch.zeros(1, 8, 64, 128, dtype=dtype, device="cuda")
    tables = torch.zeros(batch, 128, dtype=torch.int32, device="cuda")
    options = {"cu_seqlens_q": tokens and tables.new_zeros(batch + 1), "backend": backend}
    gc.collect()  # or the garbage of earlier tests, freed during the call, counts as scratch
    torch.cuda.reset_peak_memory_stats()
    out = fa_fused.paged_attention(q, cache, cache, tables, tables[:, 0], **options)
    counts = torch.cuda.memory_stats()
    scratch = counts["requested_bytes.all.peak"] - counts["requested_bytes.all.current"]
    limits = {"max_batch": batch, "max_tokens": tokens, "max_length": 8192}
    assert scratch <= bound(**limits, cache_dtype=dtype, backend=backend)
    assert not out.any()
