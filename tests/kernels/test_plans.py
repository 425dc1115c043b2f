"""Plans: how they are cached, what they hold, and the public routes that they fall back on."""

import dataclasses
import math
import weakref

import pytest
import torch

import fa_fused
from fa_kernels.attention.paged_op import describe_paged
from fa_kernels.attention.selection import BACKENDS
from fa_kernels.attention.spec import DenseInputs, Outputs, PagedInputs
from fa_kernels.kv_cache.spec import Write
from fa_kernels.kv_cache.triton.write import write_heads
from fa_kernels.runtime import inductor_shim, triton_launch
from fa_kernels.runtime.execute import execute, plan_cache
from fa_kernels.runtime.target import NAMED_TARGETS
from support import numerics, paging, planning, programs, routes
from support.compiling import DEVICE, random_qkv
from support.programs import E4M3


def product(plan, a, b, factor=1):
    out = plan.empty(a.shape[::-1], a.dtype).transpose(0, 1)
    plan.call(lambda out, a, b: out.copy_(a * b * factor), out, a, b)
    return out


def test_a_plan_is_made_once_and_runs_on_each_calls_own_tensors():
    first, (a, b) = torch.ones(3, 4), torch.randn(2, 3, 4)
    with planning.built_plans() as plans:
        results = execute(product, first, first), execute(product, a, b)
    assert len(plans) == 1
    assert torch.equal(results[0], first) and torch.equal(results[1], a * b)
    assert results[1].stride() == (1, 3)


@pytest.mark.parametrize("function", [torch.clone, torch.Tensor.double])
def test_what_a_function_returns_gets_the_planned_layout(function):
    def planner(plan, x):
        result = plan.empty(x.shape, x.dtype, order=(1, 0))
        plan.call(function, x, result=result)
        return result

    for x in (torch.randn(3, 4), torch.randn(4, 3).T):
        result = execute(planner, x)
        assert (result.dtype, result.stride()) == (x.dtype, (1, 3))
        assert torch.equal(result, x)


def test_a_plan_keeps_no_tensor_alive():
    a = torch.ones(3, 4)
    out = execute(product, a, a)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (a, out)]
    del a, out
    assert [storage() for storage in storages] == [None, None]


def test_any_other_layout_or_option_is_planned_anew():
    b = torch.ones(1, 8)
    others = [b, torch.ones(2, 8), torch.ones(1, 16)[:, ::2], torch.ones(9)[None, 1:], b.half()]
    with planning.built_plans() as plans:
        for a in others:
            execute(product, a, b)
        assert execute(product, b, b, factor=6).sum() == 48
    assert len(plans) == 6


def test_new_token_counts_do_not_push_out_a_plan_that_is_in_use():
    step, most = torch.ones(1, 2), plan_cache.cache_info().maxsize
    with planning.built_plans() as plans:
        for tokens in range(2, most + 50):
            execute(product, step, step)
            execute(product, step.expand(tokens, 2), step)
    assert len(plans) == most + 49
    assert plan_cache.cache_info().currsize == most


@pytest.mark.parametrize(
    ("backend", "q_len", "kv_len", "quant", "last"),
    [
        ("triton", 100, 100, "static", ["prefill_kernel"]),
        ("triton", 100, 100, "group group_size=64", ["prefill_kernel"]),
        ("triton", 100, 100, "group group_size=128", ["prefill_kernel", "quant.cu"]),
        ("triton", 100, 100, "tensor", ["prefill_kernel", "quant.cu", "quant.cu"]),
        ("triton", 1, 64, "token", ["decode_kernel", "quant.cu"]),
        ("triton", 1, 1024, "token", ["decode_kernel", "merge_kernel"]),
        ("triton", 1, 1024, "tensor", ["decode_kernel", "merge_kernel"]),
        ("triton", 2, 1024, "tensor", ["merge_kernel", "quant.cu", "quant.cu"]),
        ("cuda", 100, 100, "group group_size=16", ["prefill.cu"]),
        ("cuda", 100, 100, "group group_size=8", ["prefill.cu", "quant.cu"]),
        ("cudnn", 100, 100, "static", ["quant_kernel"]),
    ],
)
def test_where_the_output_is_quantized(backend, q_len, kv_len, quant, last):
    q, k, v = random_qkv(1, q_len=q_len, kv_len=kv_len, dim=64, device="meta")
    options = {"query_dtype": E4M3} if backend == "cuda" else {}
    spec = routes.describe(q, k, v, quant=quant, target=NAMED_TARGETS["sm90"], **options)
    inputs = DenseInputs(q, k, v, out_scale=q.new_empty(1).float() if quant == "static" else None)
    plan, _ = planning.plan_of(BACKENDS[backend].plan, spec, inputs, None, target=spec.target)
    assert planning.kernel_names(plan)[-len(last) :] == last


@pytest.mark.parametrize(("tokens", "is_early"), [(4096, True), (32768, False)])
def test_long_passes_over_memory_do_not_start_early(tokens, is_early):
    q, k, v = random_qkv(1, 40, 40, tokens, dim=128, device="meta")
    spec = routes.describe(q, k, v, quant="token", target=NAMED_TARGETS["sm90"], query_dtype=E4M3)
    calls = [
        (BACKENDS["cuda"].plan, spec, DenseInputs(q, k, v), None),
        (write_heads, None, Write(k, v, "same"), None, None, None),
    ]
    attention, heads = (planning.plan_of(*call, target=spec.target)[0].steps for call in calls)
    statistics, _, tiles, prefill, quant = (step for step, _ in attention)
    assert statistics.pdl == quant.pdl == heads[0][0].constants["PDL"] == is_early
    assert tiles.pdl
    assert prefill.pdl


OUT_ROUTES = [
    ("triton", 1, None),
    ("triton", 40, None),
    ("triton", 40, "token"),
    ("reference", 40, "token"),
    pytest.param("cudnn", 40, None, marks=pytest.mark.hopper),
    pytest.param("cuda", 40, "group group_size=64", marks=pytest.mark.hopper),
]


@pytest.mark.parametrize(("backend", "q_len", "quant"), OUT_ROUTES)
def test_the_callers_own_output_is_filled(backend, q_len, quant):
    q, k, v = random_qkv(q_len=q_len, kv_len=300, dim=64)
    spec = routes.describe(q, k, v, quant=quant, query_dtype=E4M3 if backend == "cuda" else None)

    def attend(out):
        return planning.run(BACKENDS[backend].plan, spec, DenseInputs(q, k, v, out=out), None)[0]

    expected = attend(None)
    out = torch.full_like(expected, math.nan)
    assert attend(out) is out
    assert torch.equal(out.float(), expected.float())
    with pytest.raises(ValueError, match="out must be"):
        attend(out[:1])


def test_the_callers_own_output_over_a_paged_cache():
    sequences = [torch.randn(2, n, 1, 64).half().float().unbind() for n in (300, 5)]
    q = torch.randn(2, 2, 64).to(DEVICE, torch.float16)
    inputs = PagedInputs(q, *paging.paged(sequences, dtype=q.dtype), out=q * math.nan)
    spec = describe_paged(inputs, NAMED_TARGETS["sm90"])
    assert planning.run(BACKENDS["triton"].plan, spec, inputs, None)[0] is inputs.out
    exact = paging.exact(q, sequences, [1, 1])
    assert numerics.relative_error(inputs.out, exact) < numerics.MODEL_DTYPE


def test_the_references_log_sum_exp_over_a_paged_cache():
    sequences = [torch.randn(2, n, 1, 64).half().float().unbind() for n in (20, 0)]
    q = torch.randn(2, 2, 64).half()
    inputs = PagedInputs(q.to(DEVICE), *paging.paged(sequences, dtype=q.dtype))
    spec = describe_paged(inputs, None)
    spec = dataclasses.replace(spec, epilogue=spec.epilogue._replace(returns_lse=True))
    lse = Outputs(*planning.run(BACKENDS["reference"].plan, spec, inputs, None)).lse.cpu()
    torch.testing.assert_close(
        lse[0], (q[0].float() @ sequences[0][0][:, 0].float().T / 8).logsumexp(1)
    )
    assert (lse[1] == -math.inf).all()


def program(q, k, v):
    return programs.per_token(programs.attend(q, k, v))


@pytest.mark.gpu
@pytest.mark.parametrize(("q_len", "fp8"), [(1, "never"), (300, "never"), (300, "always")])
def test_a_compiled_model_plans_once(q_len, fp8):
    compiled = torch.compile(program, backend=fa_fused.backend(strict=True, fp8_attention=fp8))
    with planning.built_plans() as plans:
        for _ in range(3):
            inputs = random_qkv(q_len=q_len, kv_len=600)
            ours, theirs = (programs.dequantized(*run(*inputs)) for run in (compiled, program))
            assert numerics.relative_error(ours, theirs) < numerics.FP8_BOTH
    assert len(plans) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("query_dtype", [None, E4M3])
@pytest.mark.parametrize("q_len", [1, 300])
def test_the_public_routes_give_the_same_bits(q_len, query_dtype, monkeypatch):
    inputs, options = random_qkv(q_len=q_len, kv_len=600), {"query_dtype": query_dtype}
    expected = routes.run("triton", *inputs, quant="token", **options)
    plan_cache.cache_clear()
    monkeypatch.setattr(triton_launch, "KNOWS_LAUNCHER", False)
    monkeypatch.setattr(triton_launch.TritonLaunch, "_direct", None)
    monkeypatch.delattr(torch._C._dynamo.guards, "_empty_strided_cuda")
    out, scales, _ = routes.run("triton", *inputs, quant="token", **options)
    assert torch.equal(out.float(), expected.out.float()) and torch.equal(scales, expected.scales)


@pytest.mark.gpu
def test_the_public_route_finds_the_same_stream(monkeypatch):
    device, stream = torch.device("cuda", 0), torch.cuda.Stream()
    private = inductor_shim.stream_getter(device)
    monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream")
    with torch.cuda.stream(stream):
        assert private() == inductor_shim.stream_getter(device)() == stream.cuda_stream
