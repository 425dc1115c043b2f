"""A call does not depend on its caller's SDPA flags, thread, defaults or modes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fa_fused
from fa_kernels.attention.dispatch import route_of_node
from fa_kernels.attention.selection import BACKENDS, Policy, select
from fa_kernels.runtime import tensor_map
from fa_kernels.runtime.builds import BuildError
from fa_kernels.runtime.execute import plan_cache
from fa_kernels.runtime.target import NAMED_TARGETS
from support import numerics, programs, routes
from support.compiling import DEVICE, default_dtype, explain, random_qkv
from support.paging import paged, running_count

FLAGS = {
    "efficient": [SDPBackend.EFFICIENT_ATTENTION],
    "efficient or math": [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
    "no cudnn": [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
    "math": [SDPBackend.MATH],
}


def repeated(q, k, v, causal=True):
    k, v = (programs.repeat_kv(x, q.shape[1] // x.shape[1]) for x in (k, v))
    return programs.attend(q, k, v, is_causal=causal)


def error_of_first_head(out, q, k, v, causal=True):
    exact = numerics.exact_attention(*(x[:1, :1] for x in (q, k, v)), causal=causal)
    return numerics.relative_error(out[0, :, : v.shape[3]], exact[0, 0])


def with_peak_bytes(function, *inputs):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return function(*inputs), torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "flash"])
@pytest.mark.parametrize(
    ("q_len", "kv_len", "dim", "causal"),
    [
        (4096, 4096, 128, True),
        (8192, 4096, 128, True),
        (2048, 4096, 72, True),
        (4096, 2048, 256, False),
        (4096, 1, 64, False),
    ],
)
def test_sdpa_flags_change_neither_the_result_nor_the_memory(q_len, kv_len, dim, causal, backend):
    inputs = *random_qkv(1, 16, 4, q_len, kv_len, dim), causal
    results = []
    for at_compile in ("efficient", "math"):
        torch.compiler.reset()
        compiled = torch.compile(repeated, backend=fa_fused.backend(attention_backend=backend))
        for flags in (at_compile, *FLAGS):
            with sdpa_kernel(FLAGS[flags]):
                out, peak = with_peak_bytes(compiled, *inputs)
            assert peak < 2.5 * out.nbytes
            results.append(out)
    assert error_of_first_head(results[0], *inputs) < numerics.MODEL_DTYPE
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("flags", ["efficient", "math"])
@pytest.mark.parametrize("backend", ["cudnn", "flash"])
def test_a_torch_backend_calls_its_own_kernel(backend, flags, monkeypatch):
    calls = []

    def kernel(q, k, v, *_, is_causal, scale):
        calls.append((k.shape, torch.backends.cuda.cudnn_sdp_enabled()))
        return numerics.exact_attention(q, k, v, causal=is_causal, scale=scale).to(q.dtype), None

    monkeypatch.setattr(torch, f"_scaled_dot_product_{backend}_attention", kernel)
    inputs = random_qkv(kv_heads=2, kv_len=50, device="cpu")
    with sdpa_kernel(FLAGS[flags]):
        out = routes.run(backend, *inputs, causal=True, scale=0.3).out
    assert calls == [((2, 2, 40, 32), False)]
    exact = numerics.exact_attention(*inputs, causal=True, scale=0.3)
    assert numerics.relative_error(out, exact) < numerics.MODEL_DTYPE


def test_a_torch_kernel_that_refuses_counts_as_a_failed_build():
    with pytest.raises(BuildError, match="_scaled_dot_product_cudnn_attention"):
        routes.run("cudnn", *random_qkv(device="cpu"))


@pytest.mark.parametrize(
    ("target", "changes", "backend"),
    [
        ("sm80", {}, "flash"),
        ("sm80", {"kv_len": 4096}, "triton"),
        ("sm80", {"kv_len": 4096, "causal": False}, "flash"),
        ("sm90", {"kv_len": 4096}, "cudnn"),
        ("sm90", {"kv_len": 1, "causal": False}, "flash"),
        ("sm90", {"heads": 65536}, "triton"),
        ("sm100", {"head_dim": 256, "value_dim": 256}, "flash"),
    ],
)
def test_a_call_beyond_a_torch_kernels_limits_goes_elsewhere(target, changes, backend):
    q = torch.empty(1, 32, 8192, 128, dtype=torch.bfloat16, device="meta")
    call = routes.describe(q, q, q, causal=True, target=NAMED_TARGETS[target])
    call = routes.changed(call, **changes)
    assert select(call, Policy(), is_fp8_already=False).backend == backend
    # The same holds if the sizes were symbolic when the route was picked.
    for picked in ("cudnn", "flash"):
        assert not BACKENDS[route_of_node(call, picked, q.dtype, False).backend].unsupported(call)


def test_flags_at_compile_time_change_no_route():
    inputs = random_qkv(kv_heads=2)
    expected = explain(repeated, *inputs, strict=True)
    with sdpa_kernel(SDPBackend.MATH):
        report = explain(repeated, *inputs, strict=True)
    assert report.sites == expected.sites
    assert "softmax" not in report.graphs[0] and "bmm" not in report.graphs[0]
    assert torch.equal(report.output, expected.output)


def on_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(torch.no_grad()(function), *arguments).result()


def paged_call(backend, dtype, tokens):
    sequences = [torch.randn(2, 4096, 8, 128).unbind()]
    k_cache, v_cache, *rest = paged(sequences, 64, dtype)
    edges = running_count([tokens]) if tokens > 1 else None
    options = {"cu_seqlens_q": edges, "backend": backend}
    options["k_scale"] = options["v_scale"] = torch.ones((), device="cuda")
    q = torch.randn(tokens, 32, 128, device="cuda", dtype=torch.float16)
    return lambda *qkv: fa_fused.paged_attention(*qkv, *rest, **options), (q, k_cache, v_cache)


def dense_call(**settings):
    compiled = torch.compile(repeated, backend=fa_fused.backend(strict=True, **settings))
    return compiled, random_qkv(1, 8, 2, 2048, 2048, 128)


CALLS = {
    "paged prefill": lambda: paged_call("cuda", programs.E4M3, 256),
    "gathered paged prefill": lambda: paged_call("cuda", programs.E4M3, 4096),
    "paged decode": lambda: paged_call("cuda", programs.E4M3, 1),
    "paged triton": lambda: paged_call("triton", torch.float16, 256),
    "cuda": lambda: dense_call(attention_backend="cuda", fp8_attention="always"),
    "triton": lambda: dense_call(attention_backend="triton"),
    "cudnn": lambda: dense_call(attention_backend="cudnn"),
}


@pytest.mark.hopper
@pytest.mark.parametrize("name", CALLS)
def test_a_new_thread_with_tensors_at_new_addresses(name, caplog):
    function, inputs = CALLS[name]()
    expected = function(*inputs)
    function(*inputs)  # leaves its memory to the allocator, so the next call needs no cudaMalloc
    moved = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda") for x in inputs]
    for copy, x in zip(moved, inputs, strict=True):
        copy.copy_(x)
    for has_plan in (True, False):
        if not has_plan:
            plan_cache.cache_clear()
        tensor_map._encoded.cache_clear()
        assert torch.equal(on_a_new_thread(function, *moved), expected)
    assert not [line.message for line in caplog.records if line.name == "fa_fused"]


@pytest.mark.hopper
def test_threads_on_streams_of_their_own():
    function, inputs = CALLS["paged prefill"]()
    queries = [inputs[0] * (1 + index) for index in range(4)]
    expected = [function(q, *inputs[1:]) for q in queries]
    torch.cuda.synchronize()

    def agrees(q, wanted):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all([torch.equal(function(q, *inputs[1:]), wanted) for _ in range(50)])

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(agrees, queries, expected))


def test_a_tensor_map_is_encoded_on_a_thread_that_has_no_context(monkeypatch):
    from cuda.bindings import driver

    contexts = []

    def encode(*_):
        results = driver.CUresult
        status = results.CUDA_SUCCESS if contexts else results.CUDA_ERROR_INVALID_CONTEXT
        return status, driver.CUtensorMap()

    monkeypatch.setattr(driver, "cuTensorMapEncodeTiled", encode)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", contexts.append)
    encoded = on_a_new_thread(tensor_map._encoded.__wrapped__, (8, 128), (128, 1), 8, 128, 0)
    assert (len(encoded), contexts) == (tensor_map.SIZE, [3])


MODES = {
    "float16 by default": lambda: default_dtype(torch.float16),
    "bfloat16 by default": lambda: default_dtype(torch.bfloat16),
    "float64 by default": lambda: default_dtype(torch.float64),
    "meta by default": lambda: torch.device("meta"),
    "autocast": lambda: torch.autocast(DEVICE, torch.bfloat16),
    "inference": torch.inference_mode,
    "gradients": torch.enable_grad,
}


@pytest.mark.parametrize("is_used_inside", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_serving_under_a_mode(mode, is_used_inside):
    q = torch.randn(3, 4, 32, device=DEVICE, dtype=torch.float16, requires_grad=True)
    v_scale, edges = torch.nn.Parameter(torch.tensor([0.01, 0.03])), running_count([3])

    def new_cache():
        return fa_fused.PagedKVCache(1, 2, 2, 32, device=DEVICE, k_scale=0.013, v_scale=v_scale)

    def serve(cache):
        cache.append(0, q[:, :2], q[:, 2:], cache.allocate({"a": 3}))
        options = {"k_scale": cache.k_scale[0], "v_scale": cache.v_scale[0], "cu_seqlens_q": edges}
        out = fa_fused.paged_attention(q, cache.k[0], cache.v[0], *cache.tables(["a"]), **options)
        return out, *fa_fused.quantize_fp8(out, granularity="token")

    with MODES[mode]():
        cache = new_cache()
        results = serve(cache) if is_used_inside else None
    torch.testing.assert_close(results or serve(cache), serve(new_cache()), atol=0, rtol=0)
    assert cache.k_scale.dtype == torch.float32
    assert not any(x.requires_grad for x in (cache.k[0], cache.v[0], cache.v_scale))


def written_out(q, k, v, visible):
    scores = (q @ k.mT * 0.2).masked_fill(~visible, -1e9)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("attend", [programs.attend, written_out])
@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "gradients"])
def test_compiling_under_a_mode(mode, attend):
    def program(*inputs):
        return programs.per_token(attend(*inputs))

    inputs = *random_qkv(), torch.ones(40, 40, dtype=torch.bool, device=DEVICE).tril()
    with MODES[mode]():
        report = explain(program, *inputs, strict=True, fp8_attention="always")
    assert [site.fused for site in report.sites] == [True]
    ours, eager = (programs.dequantized(*result) for result in (report.output, program(*inputs)))
    assert numerics.relative_error(ours, eager) < numerics.FP8_BOTH
