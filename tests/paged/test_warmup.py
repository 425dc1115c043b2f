"""After `warmup`, no call within its limits compiles."""

import dataclasses
import itertools
import random
from unittest import mock

import pytest
import torch
import triton

import fa_fused
from fa_kernels.attention import paged_op
from fa_kernels.attention.backend import with_tokens
from fa_kernels.attention.cuda.schedule import decode_schedule, prefill_schedule
from fa_kernels.attention.dispatch import route_of_node
from fa_kernels.attention.schedule import split_schedule
from fa_kernels.attention.spec import PagedInputs
from fa_kernels.runtime import builds, execute
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.cuda_launch import CudaLaunch
from fa_kernels.runtime.target import NAMED_TARGETS
from fa_kernels.runtime.triton_launch import TritonLaunch
from support.paging import E4M3, running_count


@pytest.fixture(autouse=True)
def _cold(monkeypatch):
    monkeypatch.setattr(builds, "_built", set())


def specialization(argument):
    """What Triton tells apart in an argument that is no constant."""
    if isinstance(argument, tuple):
        return tuple(map(specialization, argument))
    if isinstance(argument, Buffer):
        return argument.dtype
    return (argument == 1, argument % 16 == 0) if isinstance(argument, int) else type(argument)


@pytest.fixture
def planned_for_hopper(monkeypatch):
    """Calls on meta tensors are planned as on an H100. A launch only notes its kernel variant."""

    def by_triton(launch):
        kernel, _, args, constants = launch
        free = kernel.do_not_specialize if isinstance(kernel, triton.JITFunction) else None
        free = free or getattr(kernel, "kwargs", {}).get("do_not_specialize") or ()
        pairs = zip(kernel.arg_names, args, strict=False)
        kinds = tuple(specialization(argument) for name, argument in pairs if name not in free)
        builds.note(kernel.__name__, (kinds, *constants.items()))
        return lambda *_: None

    def by_cuda(launch):
        builds.note(launch.source, tuple(launch.constants.items()))
        return lambda *_: None

    monkeypatch.setattr(TritonLaunch, "build", by_triton)
    monkeypatch.setattr(CudaLaunch, "build", by_cuda)
    for module in (paged_op, execute):
        monkeypatch.setattr(module, "target_of", lambda _: NAMED_TARGETS["sm90"])


def attend(batch, tokens, width, dtype=E4M3, heads=32, output_quant=None, **options):
    """As a graph with symbolic sizes calls the op. The tensors hold no memory."""
    with torch.device("meta"):
        q = torch.empty(tokens or batch, heads, 128, dtype=torch.float16)
        cache, tables = torch.empty(9, 8, 64, 128, dtype=dtype), torch.empty(batch, width).int()
        edges = tokens and tables.new_empty(batch + 1)
    inputs = PagedInputs(q, cache, cache, tables, tables[:, 0], edges)
    route = {"backend": "cuda", "query_dtype": dtype, "by_size": "backend" not in options} | options
    paged_op.attend_paged(*inputs, output_quant=output_quant, **route)


@pytest.mark.parametrize(
    "layer",
    [
        {},
        {"backend": "triton", "output_quant": "tensor"},
        {"backend": "triton", "dtype": torch.float16, "window": 1000, "output_quant": "token"},
        {"heads": 96, "output_quant": "group group_size=128"},
    ],
    ids=str,
)
@pytest.mark.usefixtures("planned_for_hopper")
def test_the_planner_reaches_nothing_else(layer):
    def step():
        attend(3, None, 5, **layer), attend(3, 7, 5, **layer)

    warm = fa_fused.warmup(
        step, max_batch=140, max_length=320 * 64, max_tokens=4500, progress=False
    )
    # Every size through the planner, and one size of each distinct plan through the launcher.
    seen, ran = set(), 0
    with mock.patch.object(paged_op, "plan_attention", wraps=paged_op.plan_attention) as planner:
        attend(1, None, 1, **layer), attend(1, 1, 1, **layer)
    decode, ragged = (call.args[1].spec for call in planner.call_args_list)
    decodes = itertools.product(range(1, 141), [None], range(1, 321))
    counts = [*range(1, 901), *range(901, 4501, 59)]
    prompts = itertools.product((1, 2, 3, 9, 17, 140), counts, (1, 4, 6, 18, 66, 130, 320))
    for batch, tokens, width in itertools.chain(decodes, prompts):
        sized = with_tokens(ragged if tokens else decode, batch, tokens, 64 * width)
        node = layer.get("backend", "cuda"), sized.query_dtype, "backend" not in layer
        backend = route_of_node(dataclasses.replace(sized, query_dtype=sized.dtype), *node).backend
        by_cuda = prefill_schedule if tokens else decode_schedule
        *schedule, gathered = (by_cuda if backend == "cuda" else split_schedule)(sized)
        key = backend, sized.is_ragged, *schedule, gathered > 0, batch == 1, tokens == 1
        if key not in seen:
            seen.add(key)
            attend(batch, tokens, width, **layer)
            ran += 1
    assert ran > 10
    assert (warm.shapes, warm.late_compiles) == (2, 0)


@pytest.mark.usefixtures("planned_for_hopper")
def test_a_late_compile_is_counted_and_logged(caplog):
    layers = lambda: [attend(1, None, 1) for _ in range(30)]  # noqa: E731
    warm = fa_fused.warmup(layers, max_batch=4, max_length=64, progress=False)
    assert (warm.shapes, warm.compiles, warm.late_compiles) == (1, 3, 0)  # three tilings
    attend(1, None, 8)
    assert warm.late_compiles == 1
    assert "merge_kernel was compiled after warmup()" in caplog.text


@pytest.mark.usefixtures("planned_for_hopper")
def test_bad_arguments():
    with pytest.raises(ValueError, match="called neither"):
        fa_fused.warmup(lambda: None, max_batch=1, max_length=1)
    with pytest.raises(ValueError, match="needs max_tokens"):
        fa_fused.warmup(lambda: attend(1, 2, 1), max_batch=1, max_length=1)
    with pytest.raises(ValueError, match="must be positive"):
        fa_fused.warmup(lambda: None, max_batch=0, max_length=1)


def test_the_cache_is_left_as_it_is():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cache = fa_fused.PagedKVCache(1, 2, 2, 64, device=device, k_scale=1, v_scale=1)
    new, slots = torch.ones(3, 2, 64, device=device).half(), cache.allocate({"a": 3})
    fa_fused.warmup(lambda: cache.append(0, new, new, slots), max_batch=1, max_length=1)
    assert not cache.k[0].float().any()
    cache.append(0, new, new, slots)
    assert cache.k[0].float().sum() == new.numel()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "dtype", "count"), [("auto", E4M3, 2000), ("cudnn", torch.bfloat16, 200)]
)
def test_random_shapes_compile_nothing(backend, dtype, count):
    if backend == "cudnn":
        pytest.importorskip("cudnn")
    scales = {"k_scale": 1, "v_scale": 1}
    cache = fa_fused.PagedKVCache(1, 64, 8, 128, dtype=dtype, device="cuda", **scales)

    def step(batch, tokens, length):
        q = torch.randn(tokens or batch, 32, 128, device="cuda", dtype=torch.bfloat16)
        cache.append(0, q[:, :8], q[:, 8:16], torch.arange(len(q), device="cuda"))
        tables = torch.randint(64, (batch, -(-length // 64)), device="cuda", dtype=torch.int32)
        edges = tokens and running_count([1] * (batch - 1) + [tokens - batch + 1])
        options = {"cu_seqlens_q": edges, "backend": backend}
        lengths = tables.new_full((batch,), length)
        return fa_fused.paged_attention(q, cache.k[0], cache.v[0], tables, lengths, **options)

    is_ragged = backend == "auto"
    limits = {"max_batch": 64 if is_ragged else 17, "max_length": 16384, "max_tokens": 8192}
    warm = fa_fused.warmup(lambda: (step(2, None, 5), is_ragged and step(2, 9, 9)), **limits)
    shapes = list(itertools.product((1, 2, 15, 16, 17), [None], (1, 129, 8193, 9000)))
    sizes = random.Random(0)
    for _ in range(count):
        batch, length = (
            int(limits[name] ** sizes.random()) for name in ("max_batch", "max_length")
        )
        tokens = max(batch, int(8192 ** sizes.random()))
        shapes.append((batch, sizes.choice([None, tokens if is_ragged else None]), length))
    for shape in shapes:
        assert step(*shape).isfinite().all()
    assert warm.compiles > 0
    assert warm.late_compiles == 0
