"""CUDA prefill gives the same bits, whether or not keys are gathered and items sorted ahead."""

import collections
import contextlib
import itertools
import math
from unittest import mock

import pytest
import torch

from fa_kernels.attention.cuda import schedule
from fa_kernels.attention.paged_op import describe_paged, eager_route
from fa_kernels.attention.selection import BACKENDS
from fa_kernels.attention.spec import PagedInputs
from fa_kernels.runtime.execute import plan_cache
from fa_kernels.runtime.target import current_target
from support import numerics, paging, planning
from support.paging import E4M3, paged, running_count
from support.properties import for_examples

pytestmark = pytest.mark.hopper

# Whole prompts, decodes, an empty sequence, and chunks whose slots cover only their earliest keys.
LENGTHS = [1500, 900, 0, 4500, 129, 1280, 640]
COUNTS = [1500, 1, 0, 520, 129, 1024, 513]


@contextlib.contextmanager
def preparing(prepares):
    """Yields the plans."""
    plan_cache.cache_clear()
    with (
        mock.patch.object(schedule, "LEAST_GATHERING_ROWS", 256 if prepares else 1 << 30),
        mock.patch.object(schedule, "sorts_row_tiles", lambda _: prepares),
        planning.built_plans() as plans,
    ):
        yield plans


def both_ways(q, *cache, **options):
    results = []
    for ahead in (["paged_order.cu", "paged_gather.cu"], []):
        with preparing(bool(ahead)) as plans:
            results.append(paging.run("cuda", q, *cache, **options))
        assert [planning.kernel_names(plan) for plan in plans] == [[*ahead, "paged_prefill.cu"]]
    assert torch.equal(*results)
    return results[0]


def batch(heads, kv_heads, dim):
    sequences = [torch.randn(2, n, kv_heads, dim).to(E4M3).float().unbind() for n in LENGTHS]
    return torch.randn(sum(COUNTS), heads, dim).to("cuda", torch.float16), sequences


@pytest.mark.parametrize("window", [None, 300, 700])
@pytest.mark.parametrize(
    ("shape", "page_size"),
    [((8, 2, 128), 64), ((2, 2, 64), 16), ((7, 1, 128), 48), ((3, 1, 64), 256)],
)
def test_a_mixed_batch(shape, page_size, window):
    q, sequences = batch(*shape)
    exact = paging.exact(q, sequences, COUNTS, window)
    for (_, v), count in zip(sequences, COUNTS, strict=True):
        v[: max(len(v) - count + 1 - (window or len(v)), 0)] = math.nan  # behind every window
    out = both_ways(
        q, *paged(sequences, page_size), cu_seqlens_q=running_count(COUNTS), window=window
    )
    assert numerics.relative_error(out, exact) < numerics.FP8_ATTENTION


def test_missing_pages_and_lengths_out_of_range():
    q, sequences = batch(8, 2, 128)
    k, v, tables, lengths = paged(sequences, 64)
    tables[0, 3], tables[3, 0], tables[3, 9] = -1, 2**31 - 1, len(k)
    tables[5, 20:], lengths[5], lengths[6] = -1, 2**31 - 1, 300
    out = both_ways(q, k, v, tables.long(), lengths, cu_seqlens_q=running_count(COUNTS))
    assert out.isfinite().all()


def test_edges_that_do_not_rise_spoil_no_later_call():
    q, sequences = batch(8, 2, 128)
    cache, edges = paged(sequences, 64), running_count(COUNTS)
    expected = both_ways(q, *cache, cu_seqlens_q=edges)
    with preparing(True):
        for _ in range(20):
            paging.run("cuda", q, *cache, cu_seqlens_q=torch.randint_like(edges, -9, len(q) + 9))
        assert torch.equal(paging.run("cuda", q, *cache, cu_seqlens_q=edges), expected)


def test_the_longest_row_tiles_come_first():
    q, sequences = batch(2, 2, 64)
    inputs = PagedInputs(q, *paged(sequences), running_count(COUNTS))
    spec = eager_route(describe_paged(inputs, current_target()), "cuda").spec

    def up_to_the_order(plan, inputs):
        BACKENDS["cuda"].plan(plan, spec, inputs, None)
        return plan.steps[0][0].params["order"]

    with preparing(True):
        order, steps = planning.run(up_to_the_order, inputs).tolist(), collections.defaultdict(int)
    for index, (length, count) in enumerate(zip(LENGTHS, COUNTS, strict=True)):
        for row in range(0, count, 128):
            end = length - count + min(row + 128, count)
            steps[sum(COUNTS[:index]) // 128 + index + row // 128] = math.ceil(end / 128)
    assert sorted(order) == list(range(len(q) // 128 + len(COUNTS) + 1))
    assert all(steps[b] <= 1.125 * steps[a] for a, b in itertools.combinations(order, 2))


@pytest.mark.parametrize(("heads", "dim", "page_size"), [(8, 128, 64), (2, 64, 16)])
def test_generated_batches(heads, dim, page_size, request):
    k, v = torch.randn(2, 99, 2, page_size, dim, device="cuda").to(E4M3)

    def check(pick):
        torch.manual_seed(pick.between(0, 1 << 20))
        lengths = [
            pick(128, 1) * pick.between(0, 50) + pick(0, 1, 127) for _ in range(pick(1, 3, 9))
        ]
        counts = [pick(n, pick.between(0, n), 1, n + 200) for n in lengths]
        q = torch.randn(sum(counts) + pick(256, 500), heads, dim, device="cuda").half()
        tables = torch.randint(99, (len(lengths), 6400 // page_size), device="cuda")
        tables[torch.rand(tables.shape, device="cuda") < pick(0, 0.05, 0.9)] = pick(-1, 99)
        options = {
            "cu_seqlens_q": running_count(counts),
            "window": pick(None, pick.between(256, 5000)),
        }
        out = both_ways(q, k, v, tables, tables.new_tensor(lengths), **options)
        assert not out[sum(counts) :].any()

    for_examples(request, 20, 200, check)
