"""FP8 matmuls: which are lowered, which share a launch, and why others are left to torch."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch.utils._pytree import tree_leaves

import fa_fused
from fa_fused.common.report import GraphRecord
from fa_fused.passes import linear_residuals
from fa_kernels.runtime import builds
from fa_kernels.runtime.cuda_launch import CudaLaunch
from support import linears, numerics, programs
from support.compiling import DEVICE, PLAN, explain, explain_on_cpu
from support.linears import FORMS, linear

BF16 = torch.bfloat16
pytestmark = [pytest.mark.hopper] if DEVICE == "cuda" else []


def tensors(rows=2, form="row", widths=(128, 128), dtype=BF16, depth=512, device=DEVICE):
    weights = [linears.random_weight(width, depth, form, device=device) for width in widths]
    return torch.randn(1, rows, depth).to(device, dtype), *weights


def assert_close(results, expected, limit=0.02):
    """Eager rounds a producer's steps apart, which moves some codes by one step."""
    for ours, theirs in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype
        assert numerics.relative_error(ours, theirs) < limit


def checked(program, *arguments, limit=0.02, **settings):
    report = explain(program, *arguments, strict=True, **settings)
    assert_close(report.output, linears.eagerly(program, *arguments), limit)
    return report


def outcomes(report):
    return [(each.backend, *each.fused_with) for each in report.linears]


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [1, 21])
def test_three_projections_are_one_node(rows, form, dtype):
    def program(x, q, k, v, bias):
        return linear(x, q, form, bias), linear(x, k, form), linear(x, v, form)

    arguments = *tensors(rows, form, (256, 128, 128), dtype), torch.randn(256).to(DEVICE, dtype)
    report = checked(program, *arguments, limit=0.006)
    quant = ["quant"] * (rows == 1)
    assert outcomes(report)[0] == ("cuda", *quant, "linear_1", "linear_2")
    assert outcomes(report)[2] == ("cuda", *quant, "linear_0", "linear_1")
    assert report.graphs[0].count("fa_fused.") == 2 - len(quant)
    assert "_scaled_mm" not in report.graphs[0] and "pad" not in report.graphs[0]


def mlp(x, residual, norm, gate, up, down, form="row", activation=F.silu):
    total = x + residual
    normed = F.rms_norm(total, norm.shape, norm, 1e-5)
    hidden = activation(linear(normed, gate, form)) * linear(normed, up, form)
    return linear(hidden, down, form), total


def mlp_inputs(rows, form="row", device=DEVICE):
    x, *weights = tensors(rows, form, (512,) * 3, device=device)
    return x, torch.randn_like(x), torch.rand_like(x[0, 0]) + 0.5, *weights


@pytest.mark.parametrize("form", FORMS)
def test_a_decoded_mlp_is_two_launches(form):
    report = checked(lambda *inputs: mlp(*inputs, form), *mlp_inputs(1, form), limit=0.04)
    assert outcomes(report) == [
        ("cuda", "add + rms_norm + quant", "linear_1", "silu * x"),
        ("cuda", "add + rms_norm + quant", "linear_0", "silu * x"),
        ("cuda", "quant"),
    ]


def test_snapshots():
    def graph(rows, **settings):
        return explain_on_cpu(
            mlp, *mlp_inputs(rows, device="cpu"), target="sm90", **settings
        ).graphs[0]

    assert_expected_inline(
        graph(1),
        """\
in0: bf16[1,1,512]
in1: e4m3[512,512]
in2: f32[512,1]
in3: e4m3[512,512]
in4: f32[512,1]
in5: bf16[1,1,512]
in6: bf16[512]
t0: bf16[1,512], bf16[1,512] = fa_fused.linear(view(in0), weight0=in1, scale0=in2, weight1=in3, scale1=in4, other=view(in5), norm_weight=in6, activation='silu', scheme='token scale_min=2.232142857142857e-15', producer='rms_norm', eps=1e-05, backend='cuda', emulate='sm90')
in7: e4m3[512,512]
in8: f32[512,1]
t1: bf16[1,512] = fa_fused.linear(t0[0], weight0=in7, scale0=in8, weights_are_ready=True, scheme='token scale_min=2.232142857142857e-15', backend='cuda', emulate='sm90')
return view(t1[0]), view(t0[1])""",
    )
    assert_expected_inline(
        graph(64),
        """\
in0: bf16[1,64,512]
in1: bf16[1,64,512]
in2: bf16[512]
t0: e4m3[64,512], f32[64,1], bf16[64,512] = fa_fused.quantize(view(in0), other=view(in1), weight=in2, scheme='token scale_min=2.232142857142857e-15', producer='rms_norm', eps=1e-05, backend='cuda', emulate='sm90')
in3: e4m3[512,512]
in4: f32[512,1]
in5: e4m3[512,512]
in6: f32[512,1]
t1: bf16[64,512] = fa_fused.linear(t0[0], t0[1], in3, in4, weight1=in5, scale1=in6, activation='silu', backend='cuda', emulate='sm90')
t2: e4m3[64,512], f32[64,1], f32[0] = fa_fused.quantize(t1[0], scheme='token scale_min=2.232142857142857e-15', backend='cuda', emulate='sm90')
in7: e4m3[512,512]
in8: f32[512,1]
t3: bf16[64,512] = fa_fused.linear(t2[0], t2[1], in7, in8, weights_are_ready=True, backend='cuda', emulate='sm90')
return view(t3[0]), view(t0[2])""",
    )
    assert_expected_inline(
        graph(64, dynamic=True, linear_backend="triton"),
        """\
in0: bf16[1,s0,512]
in1: bf16[1,s0,512]
in2: bf16[512]
t0: e4m3[s0,512], f32[s0,1], bf16[s0,512] = fa_fused.quantize(view(in0), other=view(in1), weight=in2, scheme='token scale_min=2.232142857142857e-15', producer='rms_norm', eps=1e-05, backend='cuda', emulate='sm90')
in3: e4m3[512,512]
in4: f32[512,1]
in5: e4m3[512,512]
in6: f32[512,1]
t1: bf16[s0,512], bf16[s0,512] = fa_fused.linear(t0[0], t0[1], in3, in4, weight1=in5, scale1=in6, backend='triton', emulate='sm90')
t2: e4m3[s0,512], f32[s0,1], f32[0] = fa_fused.quantize(t1[0], other=t1[1], scheme='token scale_min=2.232142857142857e-15', producer='silu', backend='cuda', emulate='sm90')
in7: e4m3[512,512]
in8: f32[512,1]
t3: bf16[s0,512] = fa_fused.linear(t2[0], t2[1], in7, in8, weights_are_ready=True, backend='triton', emulate='sm90')
return view(t3[0]), view(t0[2])""",
    )


ADDS = {
    "after": (lambda y, x: y + x, True),
    "before, and reshaped": (lambda y, x: x[0] + y[0], True),
    "a slice": (lambda y, x: y[:, 1:] + x[:, 1:], False),
    "scaled": (lambda y, x: torch.add(y, x, alpha=2), False),
    "broadcast": (lambda y, x: y + x[:, :1], False),
    "in fp32": (lambda y, x: y + x.float(), False),
    "to itself": (lambda y, x: y + y, False),
    "the product is returned": (lambda y, x: (y + x, y), False),
    "Inductor fuses what follows": (lambda y, x: (y + x).relu(), False),
    "Inductor fuses what comes before": (lambda y, x: y + x.relu(), False),
}


@pytest.mark.parametrize("name", ADDS)
@pytest.mark.parametrize("rows", [2, 20])
def test_residual_adds(name, rows):
    add, is_fused = ADDS[name]
    x, weight = tensors(rows, widths=[512])
    report = checked(lambda x, w, other: add(linear(x, w), other), x, weight, -x, limit=0.01)
    assert ("residual add" in report.linears[0].fused_with) == is_fused
    assert ("add(" in report.graphs[0]) != is_fused


def test_a_residual_add_with_dynamic_rows():
    weight = linears.random_weight(512, 512, "tensor")

    def program(x):
        return x + linear(x, weight, "tensor")

    compiled = torch.compile(program, backend=fa_fused.backend(strict=True, **PLAN), dynamic=True)
    for rows in (7, 2049):  # the second takes torch's kernel
        x = tensors(rows)[0]
        assert_close(compiled(x), linears.eagerly(program, x), 0.006)
    assert "residual add" in explain(program, x, dynamic=True).linears[0].fused_with


def in_fp32(product, x, gate):
    return (x.float() + product * gate.float()).to(BF16)


GATED, PLAIN = ("gated residual add",), ("residual add",)
LARGE_ADDS = {
    "gated": (lambda y, x, gate: x + gate * y, GATED),
    "gated in fp32": (in_fp32, GATED),
    "plain, with the product first": (lambda y, x, gate: y + x, PLAIN),
    "the residual is gated": (lambda y, x, gate: x * gate + y, ()),
    "a gate for each row": (lambda y, x, gate: x + x[..., :1] * y, ()),
    "a gate for each sample": (
        lambda y, x, gate: x.view(2, -1, 896) + y.view(2, -1, 896) * x[0, :2, None],
        (),
    ),
    "a gate from the product": (lambda y, x, gate: x + y * y[:, :1], ()),
    "the gated product is returned": (lambda y, x, gate: (x + (z := gate * y), z), ()),
    "the sum stays in fp32": (lambda y, x, gate: x.float() + y * gate, ()),
    "alpha": (lambda y, x, gate: torch.add(x, y * gate, alpha=2), ()),
}


def large_add(monkeypatch, add, device=DEVICE):
    """A program in which the add would be no launch of its own, and its arguments."""
    monkeypatch.setattr(linear_residuals, "LEAST_LARGE_BYTES", 1 << 20)

    def program(x, weight, bias, residual, gate):
        results = add(linear(x, weight, bias=bias, use_fast_accum=True), residual, gate)
        return results, tree_leaves(results)[0] * 2

    x, weight = tensors(1040, widths=[896], depth=896, device=device)
    bias, gate = torch.randn(896).to(x), torch.randn(1, 1, 896).to(x)
    return program, x, weight, bias, torch.randn_like(x), gate


@pytest.mark.parametrize("name", LARGE_ADDS)
def test_a_large_product_takes_its_residual_add(name, monkeypatch):
    add, fused_with = LARGE_ADDS[name]
    report = checked(*large_add(monkeypatch, add), limit=0.008, linear_backend="cuda")
    assert report.linears[0].fused_with == fused_with


def test_snapshot_of_a_gate_in_the_scales(monkeypatch):
    call = large_add(monkeypatch, in_fp32, "cpu")
    assert_expected_inline(
        explain_on_cpu(*call, target="sm90", linear_backend="cuda").graphs[0],
        """\
in0: bf16[1,1040,896]
t0: e4m3[1040,896], f32[1040,1], f32[0] = fa_fused.quantize(view(in0), scheme='token scale_min=2.232142857142857e-15', backend='cuda', emulate='sm90')
in1: e4m3[896,896]
in2: f32[896,1]
in3: bf16[1,1,896]
t1: f32[1,1,896] = cast(in3)
t2: f32[896,1] = mul(in2, view(t1))
in4: bf16[896]
t3: f32[896] = mul(view(t1), in4)
in5: bf16[1,1040,896]
t4: bf16[1040,896] = fa_fused.linear(t0[0], t0[1], in1, t2, t3, residual=view(in5), fast_accum=True, backend='cuda', emulate='sm90')
t5: bf16[1,1040,896] = mul(view(t4[0]), 2)
return view(t4[0]), t5""",
    )


GATES = {
    "up first": (lambda up, gate: up * F.gelu(gate), "gelu * x"),
    "tanh": (lambda gate, up: F.gelu(gate, approximate="tanh") * up, "gelu_tanh * x"),
    "glu": (lambda gate, up: gate.sigmoid() * up, "sigmoid * x"),
    "in fp32": (lambda gate, up: (F.silu(gate.float()) * up.float()).to(BF16), "silu * x"),
    "stays in fp32": (lambda gate, up: F.silu(gate.float()) * up.float(), None),
    "relu": (lambda gate, up: F.relu(gate) * up, None),
    "gate is returned": (lambda gate, up: (F.silu(gate) * up, gate), None),
    "activation is returned": (lambda gate, up: ((y := F.silu(gate)) * up, y), None),
    "up is returned": (lambda gate, up: (F.silu(gate) * up, up), None),
    "gate twice": (lambda gate, up: (F.silu(gate) * gate, up), None),
    "transposed": (lambda gate, up: F.silu(gate) * up.mT.reshape(gate.shape), None),
    "sum": (lambda gate, up: F.silu(gate) + up, None),
}


@pytest.mark.parametrize("name", GATES)
def test_gates(name):
    combine, fused = GATES[name]
    report = checked(lambda x, a, b: combine(linear(x, a), linear(x, b)), *tensors(20), limit=0.01)
    assert outcomes(report)[0] == ("cuda", "linear_1", *filter(None, [fused]))


def scaled(x, weight, factor=None, dtype=BF16, **options):
    x, codes, x_scale, scale = linears.operands(x, weight, "row")
    x_scale = x_scale if factor is None else x_scale * factor
    return torch._scaled_mm(x, codes, x_scale, scale, out_dtype=dtype, **options)


APART = {
    "another input": lambda x, a, b: (linear(x, a), linear(x.flip(1), b)),
    "another scale": lambda x, a, b: (scaled(x, a, 2.0), scaled(x, b, 3.0)),
    "another dtype": lambda x, a, b: (scaled(x, a), scaled(x, b, dtype=torch.float32)),
    "its bias is the other's result": lambda x, a, b: linear(x, b, bias=linear(x, a)[0, 0]),
}


@pytest.mark.parametrize("name", APART)
def test_linears_that_must_stay_apart(name):
    assert outcomes(checked(APART[name], *tensors(20), limit=0.006)) == [("cuda",), ("cuda",)]


def test_a_fourth_linear_starts_another_node_and_their_quant_stays():
    report = checked(
        lambda x, *weights: [linear(x, w) for w in weights], *tensors(1, widths=[64] * 4)
    )
    assert [len(each.fused_with) for each in report.linears] == [2, 2, 2, 0]


@pytest.mark.parametrize("kept", [0, 2])
def test_codes_or_scales_that_have_another_use_stay_in_memory(kept):
    def program(x, weight, _):
        operands = linears.operands(x, weight, "row")
        return torch._scaled_mm(*operands, out_dtype=BF16), operands[kept]

    assert outcomes(checked(program, *tensors(1))) == [("cuda",)]


def test_rows_that_are_dropped_without_having_been_added():
    assert outcomes(checked(lambda x, a, _: scaled(x, a)[:3], *tensors(20))) == [("cuda",)]


@pytest.mark.parametrize("operand", [2, 3], ids=["input", "weight"])
@pytest.mark.parametrize("form", ["row", "block"])
def test_one_scale_that_is_repeated_for_torch(form, operand):
    def program(x, weight):
        operands = list(linears.operands(x, weight, form))
        scale = operands[operand]
        operands[operand] = scale[:1, :1].expand(scale.shape).T.contiguous().T
        return torch._scaled_mm(*operands, out_dtype=BF16)

    assert outcomes(checked(program, *tensors(20, form, [256]), limit=0.006)) == [("cuda",)]


@pytest.mark.parametrize(("depth", "backend"), [(512, "cuda"), (640, "torch")])
def test_dynamic_rows_keep_torchs_call_if_it_pads_the_block_scales(depth, backend):
    x, weight = tensors(20, "block", [256], depth=depth, device="meta")
    torch._dynamo.mark_dynamic(x, 1)

    def program(x):
        codes, scales = programs.per_group(x[0], 128)
        return torch._scaled_mm(codes, weight[0].T, scales, weight[1].T, out_dtype=BF16)

    (site,) = explain_on_cpu(program, x, target="sm90").linears
    assert site.backend == backend and ("multiple of 512" in site.reason) == (backend == "torch")


@pytest.mark.parametrize("form", ["tensor", "row", "block"])
def test_scaled_mm_v2(form):
    kinds = F.ScalingType
    recipes = {
        "tensor": (kinds.TensorWise, kinds.TensorWise),
        "row": (kinds.RowWise, kinds.RowWise),
        "block": (kinds.BlockWise1x128, kinds.BlockWise128x128),
    }[form]

    def program(x, weight):
        x, codes, x_scale, scale = linears.operands(x, weight, form)
        scale = F.pad(scale.T, (0, 3)).T if form == "block" else scale
        # What `F.scaled_mm` calls. The Dynamo of torch 2.11 breaks the graph at that function.
        a, b = ([kind.value] for kind in recipes)
        return torch.ops.aten._scaled_mm_v2(x, codes, [x_scale], a, [], [scale], b, [], None, BF16)

    x, weight = tensors(20, form, [256], depth=640)
    report = explain(program, x, weight, strict=True)
    assert outcomes(report) == [("cuda",)]
    assert_close(
        report.output, linears.exact(*linears.operands(x, weight, form), None, BF16), 0.006
    )


@pytest.mark.parametrize(
    ("settings", "rows", "reason"),
    [
        ({"linear_backend": "torch"}, 1, "linear_backend is 'torch'"),
        ({"skip_layers": "*"}, 1, "skip_layers names it"),
        ({}, 5000, "torch's own kernel is as fast at 5000 rows"),
        ({"target": "sm89"}, 1, "our CUDA matmul is for sm90, and this is sm89"),
    ],
)
def test_reasons_to_leave_it_to_torch(settings, rows, reason):
    report = checked(
        lambda x, w: linear(x, w, "tensor"), *tensors(rows, "tensor", [32]), **settings
    )
    assert outcomes(report) == [("torch",)] and reason in report.linears[0].reason
    assert "_scaled_mm" in report.graphs[0] and "0 of 1 FP8 linears" in str(report)


@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_a_backend_that_is_asked_for_takes_any_rows(backend):
    assert outcomes(checked(linear, *tensors(1100, widths=[32]), linear_backend=backend)) == [
        (backend,)
    ]


def test_a_backend_that_cannot_serve_is_a_fallback(caplog):
    x, (codes, scale) = tensors(1, "tensor", [32])
    arguments = x, (codes.to(torch.float8_e5m2), scale), "tensor"
    (site,) = explain(linear, *arguments, linear_backend="cuda").linears
    assert site.backend == "torch" and "linear_0 fell back" in caplog.text
    with pytest.raises(Exception, match=r"FusionError: .* takes only e4m3"):
        explain(linear, *arguments, linear_backend="cuda", strict=True)
    assert outcomes(checked(linear, *arguments, linear_backend="triton")) == [("triton",)]


def test_an_fp8_result_is_left_to_torch():
    def program(x, weight):
        return torch._scaled_mm(*linears.operands(x, weight, "tensor"), out_dtype=programs.E4M3)

    (site,) = explain(program, *tensors(4, "tensor", [32])).linears
    assert site.backend == "torch" and "its result is" in site.reason


def test_weights_of_a_dynamic_size():
    (site,) = checked(linear, *tensors(5, widths=[64]), dynamic=True).linears
    assert site.backend == "cuda" and "many rows" in site.reason


class Projections(torch.nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form = form
        for name, (codes, scale) in zip("abc", tensors(1, form, [512] * 3)[1:], strict=True):
            self.register_buffer(name, codes)
            self.register_buffer(f"{name}_scale", scale)

    def forward(self, x):
        x = linear(x, (self.a, self.a_scale), self.form)
        return [linear(x, w, self.form) for w in ((self.b, self.b_scale), (self.c, self.c_scale))]


@pytest.mark.parametrize("form", ["tensor", "row", "block"])
def test_one_dynamic_graph_serves_all_rows_and_sees_updates_in_place(form):
    model = Projections(form)
    compiled = torch.compile(model, backend=fa_fused.backend(strict=True, **PLAN), dynamic=True)
    compiled(tensors(7)[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (2, 33, 2049):
            x, (codes, scale) = tensors(rows, form, [512])
            model.c.copy_(codes), model.b_scale.copy_(scale)
            assert_close(compiled(x), linears.eagerly(model, x))
    last = explain(model, tensors(7)[0], dynamic=True).linears[-1]
    assert last.backend == "cuda" and len(last.fused_with) == 1
    assert "many rows" in last.reason


def test_weights_are_loaded_early_only_if_nothing_can_be_writing_them():
    def program(x, first, second, changed, computed):
        changed[0].copy_(first[0])
        computed = computed[0].view(torch.uint8).flip(0).view(programs.E4M3), computed[1]
        return linear(linear(linear(linear(x, first), second), changed), computed)

    report = checked(program, *tensors(20, widths=[512] * 4), limit=0.06)
    lines = [line for line in report.graphs[0].splitlines() if "fa_fused.linear" in line]
    assert ["weights_are_ready" in line for line in lines] == [False, True, False, False]


def test_a_report_from_the_compile_cache_has_the_linears():
    inputs = mlp_inputs(1)
    first, second = (fa_fused.explain(mlp, **PLAN)(*inputs) for _ in range(2))
    assert first.linears == second.linears and len(first.linears) == 3
    record = GraphRecord((), linears=tuple(first.linears))
    assert GraphRecord.from_json(record.to_json()) == record


@pytest.mark.hopper
def test_cuda_graphs_see_new_inputs_and_weights():
    model, backend = Projections("row"), fa_fused.backend(strict=True)
    compiled = torch.compile(model, backend=backend, mode="reduce-overhead", dynamic=False)
    for rows in (1, 40) * 4:
        x, (codes, _) = tensors(rows, widths=[512])
        model.a.copy_(codes)
        assert_close(compiled(x), linears.eagerly(model, x))


@pytest.mark.hopper
@pytest.mark.parametrize("has_bias", [False, True])
def test_after_warmup_no_count_of_rows_builds_a_linear(has_bias, monkeypatch):
    monkeypatch.setattr(builds, "_built", set())
    weight = linears.random_weight(14336, 4096, "row")
    cache = fa_fused.PagedKVCache(1, 1, 1, 64, dtype=BF16, device=DEVICE)
    compiled = torch.compile(linear, backend=fa_fused.backend(quant_backend="inductor"))

    def step(rows=5):
        x = torch.randn(rows, 4096, device=DEVICE, dtype=BF16)
        torch._dynamo.mark_dynamic(x, 0)
        cache.append(0, *[x[:1, None, :64]] * 2, torch.zeros(1, device=DEVICE, dtype=torch.int64))
        return compiled(
            x, weight, bias=x.new_zeros(14336) if has_bias else None, use_fast_accum=True
        )

    warm = fa_fused.warmup(step, max_batch=1, max_length=64, progress=False)
    for rows in (*range(2, 1100, 7), 2048, 16384):
        step(rows)
    assert warm.compiles > 3 and warm.late_compiles == 0


@pytest.mark.hopper
def test_triton_takes_over_if_the_cuda_kernel_fails_to_build(monkeypatch, caplog):
    def fail(_):
        raise builds.BuildError("no compiler")

    monkeypatch.setattr(CudaLaunch, "build", fail)
    monkeypatch.setattr(builds, "_unbuildable", set())
    inputs = mlp_inputs(1)
    assert_close(explain(mlp, *inputs).output, linears.eagerly(mlp, *inputs), 0.04)
    assert "no compiler" in caplog.text
