"""A fault gives one warning and a right result, or under `strict` an error."""

import contextlib
import gc
import json
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor
from torch._inductor import lowering
from triton.runtime.errors import OutOfResources

import fa_fused
from fa_fused.compile import marking, pipeline
from fa_kernels.attention import op as ops
from fa_kernels.attention.op import describe_dense
from fa_kernels.runtime.builds import BuildError
from fa_kernels.runtime.cuda_launch import CudaLaunch
from fa_kernels.runtime.target import NAMED_TARGETS
from fa_kernels.runtime.triton_launch import TritonLaunch
from support import numerics, planning, programs
from support.compiling import DEVICE, PLAN, explain, random_qkv
from support.programs import attend, dequantized

PASSES = [
    "share_quants",
    "fuse_attention",
    "join_cache_writes",
    "fuse_prologue",
    "batch_counters",
    "lower_quants",
    "store_shared_inputs",
]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "fa_fused"]


def layer(q, k, v, cos, sin):
    def rotated(x):
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    out = programs.per_token(attend(rotated(q), rotated(k), v, is_causal=True))
    return *out, *programs.per_token(v), *programs.per_token(v)


def layer_inputs():
    return *random_qkv(), *torch.rand(2, 40, 16, device=DEVICE).bfloat16()


def fail_after(monkeypatch, owner, name):
    real = getattr(owner, name)

    def failing(*args):
        real(*args)
        raise KeyError("planted")

    monkeypatch.setattr(owner, name, failing)


def assert_stock(report, inputs, caplog):
    (site,), (warning,) = report.sites, warnings_in(caplog)
    assert not site.fused and "planted" in site.reason and site.reason in warning
    assert not any("fa_fused" in graph for graph in report.graphs)
    if DEVICE == "cpu" and report.graphs:  # it was interpreted
        expected = explain(layer, *inputs, skip_layers="*").output
    else:
        expected = torch.compile(layer)(*inputs)
    for ours, stock in zip(report.output, expected, strict=True):
        assert torch.equal(ours.float(), stock.float())


@pytest.fixture
def uncached():
    with inductor.patch(fx_graph_cache=False):
        yield


@pytest.mark.usefixtures("uncached")
class TestWhileCompiling:
    @pytest.mark.parametrize("name", PASSES)
    def test_a_pass_that_raises_is_undone(self, name, monkeypatch, caplog):
        inputs = layer_inputs()
        with monkeypatch.context() as patches:
            fail_after(patches, pipeline, name)
            with pytest.raises(Exception, match="planted"):
                explain(layer, *inputs, strict=True)
            report = explain(layer, *inputs)
        assert_stock(report, inputs, caplog)

    def test_a_pass_that_leaves_nodes_behind_the_output_is_undone(self, monkeypatch, caplog):
        def disorder(builder, _):
            output = builder.graph.output_node()
            output.append(output.prev)
            raise KeyError("planted")

        inputs = layer_inputs()
        with monkeypatch.context() as patches:
            patches.setattr(pipeline, "lower_quants", disorder)
            report = explain(layer, *inputs)
        assert_stock(report, inputs, caplog)

    @pytest.mark.parametrize("where", ["marking", "Inductor"])
    def test_a_fault_before_or_after_the_passes(self, where, monkeypatch, caplog):
        if where == "marking":
            fail_after(monkeypatch, marking, "mark_attention")
        else:
            monkeypatch.setitem(lowering.lowerings, ops.ATTENTION, lambda *_, **__: {}["planted"])
        inputs = layer_inputs()
        with pytest.raises(Exception, match="planted"):
            fa_fused.explain(layer, strict=True, **PLAN)(*inputs)
        assert_stock(fa_fused.explain(layer, **PLAN)(*inputs), inputs, caplog)

    def test_an_inductor_pass_that_raises_is_undone(self, monkeypatch, caplog):
        fail_after(monkeypatch, pipeline, "lower_quants")
        inputs, options = (
            layer_inputs(),
            {"post_grad_custom_post_pass": fa_fused.FusionPass(**PLAN)},
        )
        results = torch.compile(layer, options=options)(*inputs), torch.compile(layer)(*inputs)
        assert all(torch.equal(a.float(), b.float()) for a, b in zip(*results, strict=True))
        assert len(warnings_in(caplog)) == 1


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "error",
    [
        OutOfResources(2, 1, "shared memory"),
        PermissionError(13, "Permission denied", "the cache"),
        json.JSONDecodeError("a damaged entry", "", 0),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_kernel_that_fails_to_build_is_replaced(error, strict, monkeypatch, caplog):
    def fail(*_):
        raise error

    monkeypatch.setattr(TritonLaunch, "compile", fail)
    monkeypatch.setattr("fa_kernels.attention.op.describe_dense", describe_for_sm90)
    monkeypatch.setattr("fa_kernels.runtime.builds._unbuildable", set())
    options = {"scale": 0.2, "backend": "triton", "query_dtype": torch.bfloat16, "strict": strict}
    for q_len in (40, 50):
        inputs = random_qkv(q_len=q_len)
        with pytest.raises(type(error)) if strict else contextlib.nullcontext():
            out, _ = ops.ATTENTION(*inputs, *[None] * 10, **options)
            exact = numerics.exact_attention(*inputs, scale=0.2)
            assert numerics.relative_error(out, exact) < numerics.MODEL_DTYPE
    assert len(warnings_in(caplog)) == (not strict)


def test_a_second_pass_that_fails_to_build_leaves_attention_its_backend(monkeypatch, caplog):
    def fail(*_):
        raise BuildError("planted")

    monkeypatch.setattr(CudaLaunch, "build", fail)
    monkeypatch.setattr("fa_kernels.runtime.builds._unbuildable", set())
    monkeypatch.setattr("fa_kernels.attention.epilogue.fastest_quant", lambda _: "cuda")
    monkeypatch.setattr("fa_kernels.attention.op.describe_dense", describe_for_sm90)
    inputs, route = random_qkv(), {"backend": "triton", "query_dtype": torch.bfloat16}
    with planning.built_plans() as plans:
        codes, scales = ops.ATTENTION(
            *inputs, *[None] * 10, scale=0.2, output_quant="token", **route
        )
    assert planning.kernel_names(plans[-1]) == ["prefill_kernel", "quant_kernel"]
    exact = numerics.exact_attention(*inputs, scale=0.2)
    assert numerics.relative_error(codes.float() * scales[:, None], exact) < numerics.FP8_OUTPUT
    (warning,) = warnings_in(caplog)
    assert "this quant runs through the triton backend" in warning


def describe_for_sm90(inputs, target, *options):
    return describe_dense(inputs, target or NAMED_TARGETS["sm90"], *options)


QUANTIZE = """
import sys, torch, fa_fused
codes, _ = fa_fused.quantize_fp8(torch.full((4, 64), 8.0, device="cuda"), backend=sys.argv[1])
assert (codes.float() == 448).all()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("fault", ["unwritable", "*.bin *.cubin", "*.bin *_kernel.json"])
def test_a_real_cache_folder_that_is_unwritable_or_damaged(backend, fault, tmp_path):
    def warnings():
        folders = dict.fromkeys(("XDG_CACHE_HOME", "TRITON_CACHE_DIR"), str(tmp_path / "cache"))
        if backend == "cuda":
            del folders["TRITON_CACHE_DIR"]
        command = [sys.executable, "-c", QUANTIZE, backend]
        result = subprocess.run(command, env=os.environ | folders, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stderr.count("fa_fused:")

    if fault == "unwritable":  # permissions would not stop root
        (tmp_path / "cache").write_text("a file is in the way")
    else:
        assert warnings() == 0
        for path in (path for pattern in fault.split() for path in tmp_path.rglob(pattern)):
            if not path.name.startswith("__grp__"):
                path.write_bytes(b"damaged")
    assert warnings() == 1


def test_two_threads_compile_at_once():
    def causal(q, k, v):
        return attend(q, k, v, is_causal=True)

    def twice(q, k, v):
        return attend(q, k, v) + attend(k, q, v)

    def compile_and_run(program):
        with torch.no_grad():
            return fa_fused.explain(program, strict=True, **PLAN)(*inputs)

    inputs = random_qkv()
    with ThreadPoolExecutor(2) as threads:
        reports = list(threads.map(compile_and_run, (causal, twice)))
    assert [[site.mask for site in r.sites] for r in reports] == [["causal"], ["none", "none"]]
    for report, program in zip(reports, (causal, twice), strict=True):
        assert numerics.relative_error(report.output, program(*inputs)) < numerics.MODEL_DTYPE


COMPILE = """
import sys, torch, fa_fused
from support import planning, numerics, programs, compiling

def program(q, k, v):
    return programs.attend(q, k, v, is_causal=True)

inputs = compiling.random_qkv(dim=64)
report = fa_fused.explain(program, strict=True, fp8_attention="always", **compiling.PLAN)(*inputs)
assert numerics.relative_error(report.output, program(*inputs)) < numerics.FP8_ATTENTION
"""


def test_two_processes_fill_one_cache_at_once(tmp_path):
    names = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"
    options = {"env": os.environ | dict.fromkeys(names, str(tmp_path)), "stderr": subprocess.PIPE}
    command, folder = [sys.executable, "-c", COMPILE], os.path.dirname(__file__)
    for process in [subprocess.Popen(command, cwd=folder, **options) for _ in range(2)]:
        errors = process.communicate()[1].decode()
        assert process.returncode == 0 and "fa_fused:" not in errors, errors


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_10000_replays_leak_no_memory(mode):
    backend = fa_fused.backend(strict=True, fp8_attention="always")
    compiled, inputs = torch.compile(layer, backend=backend, mode=mode), layer_inputs()

    def memory_after(calls):
        for _ in range(calls):
            compiled(*inputs)
        gc.collect()
        return torch.cuda.memory_allocated(), tracemalloc.get_traced_memory()[0]

    memory_after(5)
    tracemalloc.start()
    try:
        before, after = memory_after(200), memory_after(10000)
    finally:
        tracemalloc.stop()
    assert after[0] <= before[0]
    assert after[1] - before[1] < 10000 * 8  # less than one pointer a call


@pytest.mark.parametrize("as_pass", [False, True])
def test_training_gives_stock_gradients(as_pass, caplog):
    def program(q, k, v):
        out = F.rms_norm(attend(q, k, v, is_causal=True), (128,))
        # A straight-through estimator, as in quantization-aware training.
        return out + (dequantized(*programs.per_token(out)) - out).detach()

    inputs = [x.requires_grad_() for x in random_qkv()]
    how = {"backend": fa_fused.backend(**PLAN)}
    if as_pass:
        ours = fa_fused.FusionPass(**PLAN)
        how = {"options": {"post_grad_custom_pre_pass": ours, "fx_graph_cache": False}}
    with torch.enable_grad():
        ours, stock = (
            torch.autograd.grad(compiled(*inputs).sin().sum(), inputs)
            for compiled in (torch.compile(program, **how), torch.compile(program))
        )
    torch.testing.assert_close(ours, stock)
    assert "the graph needs gradients" in caplog.text


@pytest.mark.parametrize(
    ("q_shape", "kv_len", "reason"),
    [
        ((1, 1, 1, 64), 2**28 + 1, "at most 268435456 tokens a sequence"),
        ((2**20, 64, 17, 64), 17, "at most 1073741824 queries"),
        ((1, 1, 1, 264), 17, "head size 264"),
    ],
)
def test_a_call_beyond_the_limits_is_left_alone(q_shape, kv_len, reason):
    q = torch.empty(q_shape, device="meta").half()
    k = q.new_empty(*q_shape[:2], kv_len, q_shape[3])
    (site,) = fa_fused.explain(attend, target="sm90")(q, k, k).sites
    assert not site.fused and reason in site.reason


def test_a_symbolic_size_beyond_the_limits_is_a_clear_error():
    q, k, _ = random_qkv(1, 1, 1, 1, 1)
    k = k.expand(1, 1, 2**28 + 1, 32)
    with pytest.raises(ValueError, match="at most 268435456 tokens"):
        ops.ATTENTION(q, k, k, *[None] * 10, scale=1.0, backend="triton", query_dtype=q.dtype)
