"""The FP8 matmul kernels against float64."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fa_kernels.linear import dispatch
from fa_kernels.linear.cuda import schedule
from fa_kernels.linear.dispatch import plan_linear
from fa_kernels.linear.op import LINEAR
from fa_kernels.linear.profit import beats_torch
from fa_kernels.linear.spec import LinearInputs, LinearSpec, Weight, describe
from fa_kernels.quant.op import QUANTIZE
from fa_kernels.runtime.target import NAMED_TARGETS
from support import layouts, linears, numerics, planning
from support.compiling import DEVICE

BF16, SM90 = torch.bfloat16, NAMED_TARGETS["sm90"]
CUDA = pytest.param("cuda", marks=pytest.mark.hopper)
BACKENDS = ["reference", "triton", CUDA]
# One rounding of the result. Hopper's MMA also cuts its own sums short, by about 1e-4.
ROUNDING = {BF16: 2.3e-3, torch.float16: 3.5e-4, torch.float32: 2.5e-4}


def random_inputs(rows, depth, widths, form="row", bias=None, **options):
    weights = [
        Weight(
            *linears.random_weight(width, depth, form, **options),
            bias and torch.randn(width).to(DEVICE, bias),
        )
        for width in widths
    ]
    return LinearInputs(*linears.random_codes(rows, depth, form), tuple(weights))


def multiply(backend, inputs, dtype=BF16, **options):
    return planning.run(plan_linear, describe(inputs, dtype=dtype, **options), inputs, backend)


def exact(inputs):
    return [
        linears.exact(inputs.x, codes.T, inputs.x_scale, scale.T, bias)
        for codes, scale, bias in inputs.weights
    ]


def check(backend, inputs, dtype=BF16, **options):
    results = multiply(backend, inputs, dtype, **options)
    for result, expected in zip(results, exact(inputs), strict=True):
        assert result.dtype == dtype and result.is_contiguous()
        assert numerics.relative_error(result, expected) < ROUNDING[dtype]
        # One wrong element would hide in that sum.
        assert ((result - expected).abs() <= expected.abs().amax(1, True) / 200).all()
    return results


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("form", ["tensor", "row", "block"])
@pytest.mark.parametrize(
    ("rows", "depth", "widths"),
    [(1, 16, [400]), (3, 400, [272, 144, 144]), (33, 272, [48, 160]), (130, 256, [144])],
)
def test_any_sizes(backend, form, rows, depth, widths):
    check(backend, random_inputs(rows, depth, widths, form, BF16), by_block=form == "block")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_result_dtypes_and_a_bias_on_one_weight(backend, dtype):
    inputs = random_inputs(9, 256, [64, 96], bias=dtype)
    weights = inputs.weights[0]._replace(bias=None), inputs.weights[1]
    check(backend, inputs._replace(weights=weights), dtype)


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_e5m2_and_sizes_that_only_a_cpu_takes(backend):
    check(backend, random_inputs(20, 100, [70], dtype=torch.float8_e5m2))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("offset", [16, 1])
def test_strided_and_misaligned_operands(backend, offset):
    x, x_scale, [(codes, scale, bias)], *_ = random_inputs(10, 512, [512], "block", BF16)
    weight = Weight(codes[::2, offset : offset + 256], scale[::2, ::2], bias[::2])
    x_scale = x_scale.T.contiguous().T[::2, :2]
    check(backend, LinearInputs(x[::2, offset : offset + 256], x_scale, (weight,)), by_block=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_rows(backend):
    results = multiply(backend, random_inputs(0, 64, [32, 16]))
    assert [result.shape for result in results] == [(0, 32), (0, 16)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_stays_in_its_row_or_its_channel(backend):
    inputs = random_inputs(5, 272, [48])
    inputs.x.view(torch.uint8)[4, 271] = inputs.weights[0].codes.view(torch.uint8)[47, 0] = 0x7F
    expected = torch.zeros(5, 48, dtype=torch.bool)
    expected[4], expected[:, 47] = True, True
    assert torch.equal(multiply(backend, inputs)[0].isnan().cpu(), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize(("rows", "depth", "offset"), [(1, 4096, 0), (5, 272, 1), (150, 256, 16)])
def test_a_residual_is_added_to_the_rounded_product(backend, dtype, rows, depth, offset):
    inputs = random_inputs(rows, depth, [400], bias=dtype)
    residual = torch.randn(rows, 416).to(DEVICE, dtype)[:, offset : offset + 400]
    (result,) = multiply(backend, inputs._replace(residual=residual), dtype)
    assert torch.equal(result, multiply(backend, inputs, dtype)[0] + residual)


ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("activation", "form", "rows"),
    [("silu", "row", 2), ("gelu", "block", 40), ("gelu_tanh", "tensor", 9), ("sigmoid", "row", 2)],
)
def test_a_gate(backend, activation, form, rows):
    inputs = random_inputs(rows, 272, [304, 304], form, BF16)
    (result,) = multiply(backend, inputs, activation=activation, by_block=form == "block")
    gate, up = (each.to(BF16).double() for each in exact(inputs))
    assert numerics.relative_error(result, ACTIVATIONS[activation](gate) * up) < 2 * ROUNDING[BF16]


@pytest.mark.parametrize(
    "backend", ["reference", pytest.param("triton", marks=pytest.mark.gpu), CUDA]
)
@pytest.mark.parametrize(
    ("scheme", "rows", "depth", "norm"),
    [
        ("token", 1, 14336, False),
        ("token", 3, 400, True),
        ("tensor", 1, 4096, True),
        ("static", 4, 576, True),
        ("group group_size=128", 2, 4224, True),
    ],
)
def test_a_quant_inside_gives_what_the_two_nodes_do(backend, scheme, rows, depth, norm):
    x, other = torch.randn(2, rows, depth).to(DEVICE, BF16)
    given = torch.full((1, 1), 0.02, device=DEVICE) if scheme == "static" else None
    rest = (given, other, x[0] + 1) if norm else (given, None, None)
    options = {"scheme": scheme, "producer": "rms_norm" if norm else None, "eps": 1e-5}
    codes, scales, total = QUANTIZE(x, *rest, **options, backend=backend)
    form = "block" if "group" in scheme else "row"
    weights = random_inputs(rows, depth, [160, 48], form).weights
    results = LINEAR(
        *LinearInputs(x, given, weights, *rest).flat(), dtype=BF16, by_block=form == "block",
        backend=backend, strict=True, **options,
    )  # fmt: skip
    assert torch.equal(results.pop(), total) if norm else len(results) == 2
    expected = exact(LinearInputs(codes, scales if given is None else given, weights))
    # The norm's sum has another order, which may move a code by one step.
    assert max(map(numerics.relative_error, results, expected)) < 2 * ROUNDING[BF16]


@pytest.mark.parametrize(
    ("form", "rows"),
    [
        ("tensor", 7),
        pytest.param("row", 7, marks=pytest.mark.gpu),
        pytest.param("block", 7, marks=pytest.mark.hopper),
        pytest.param("block", 8, marks=pytest.mark.hopper),
    ],
)
def test_torchs_own_kernels_take_our_operands(form, rows):
    inputs = random_inputs(rows, 512, [256, 128], form)
    check("torch", inputs, by_block=form == "block")
    if form == "row":
        check("torch", inputs._replace(x_scale=inputs.x_scale[:1]))


def as_torch_checks_it(x, codes, x_scale, scale, bias, _, dtype, __):
    """The layouts that ``_scaled_mm`` demands on a GPU."""
    assert x.stride(1) == codes.stride(0) == 1 and x.stride(0) >= x.shape[1]
    assert x_scale.T.is_contiguous() and scale.T.is_contiguous()
    assert not any(each.data_ptr() % 16 for each in (x, codes, x_scale, scale))
    return linears.exact(x, codes, x_scale, scale, bias, dtype)


@pytest.mark.parametrize("backend", [*BACKENDS, "torch"])
@pytest.mark.parametrize("form", ["row", "block"])
@pytest.mark.parametrize("lay_out", [layouts.expanded, layouts.by_column, layouts.odd_offset])
def test_operands_as_they_lay_before_the_models_own_copies(backend, form, lay_out, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(torch, "_scaled_mm", as_torch_checks_it)
    x, x_scale, [(codes, scale, _)], *_ = random_inputs(8, 512, [256], form)
    inputs = LinearInputs(lay_out(x), lay_out(x_scale), (Weight(codes, lay_out(scale)),))
    check(backend, inputs, by_block=form == "block")


@pytest.mark.parametrize(("rows", "stride"), [(1, 1), (1, 515), (8, 0), (8, 16)])
def test_tma_gets_rows_that_are_aligned_and_do_not_overlap(rows, stride):
    inputs = random_inputs(rows, 512, [64])
    inputs = inputs._replace(x=inputs.x.as_strided((rows, 512), (stride, 1)))
    with mock.patch("fa_kernels.linear.cuda.launch.launch") as launch:
        planning.plan_of(plan_linear, describe(inputs, dtype=BF16), inputs, "cuda", target=SM90)
    assert launch.call_args.kwargs["x_map"].buffer.strides == (512, 1)


SHAPES = [(4096, (4096, 1024, 1024)), (3584, (18944, 18944)), (14336, (4096,)), (576, (576,))]


@pytest.mark.hopper
@pytest.mark.parametrize(("depth", "widths"), SHAPES)
@pytest.mark.parametrize(
    ("rows", "form"),
    [(1, "row"), (32, "block"), (50, "row"), (128, "row"), (128, "block"), (700, "row")],
)
def test_model_shapes_repeat_and_are_no_worse_than_torchs(rows, form, depth, widths):
    inputs, by_block = random_inputs(rows, depth, widths, form), form == "block"
    results = check("cuda", inputs, by_block=by_block)
    for _ in range(3):
        assert all(map(torch.equal, results, multiply("cuda", inputs, by_block=by_block)))
    if depth % 512 == 0:
        theirs, expected = multiply("torch", inputs, by_block=by_block)[0], exact(inputs)[0]
        errors = [numerics.relative_error(each, expected) for each in (results[0], theirs)]
        assert errors[0] <= 1.01 * errors[1]


TILINGS = [
    schedule.Tiling(8, 40, splits=1, peers=1, pieces=4, stages=2),
    schedule.Tiling(16, 144, splits=4, peers=1, stages=3),
    schedule.Tiling(32, 144, splits=1, peers=2, stages=3, resident=2),
    schedule.Tiling(32, 32, splits=2, peers=2, pieces=2, stages=4),
    schedule.Tiling(64, 64, splits=2, peers=4, stages=4),
    schedule.Tiling(128, 128, splits=3, peers=2, stages=3),
    schedule.Tiling(128, 240, splits=1, peers=4, stages=4),
]


@pytest.mark.hopper
@pytest.mark.parametrize("form", ["row", "block"])
@pytest.mark.parametrize("tiling", TILINGS, ids=lambda tiling: "-".join(map(str, tiling)))
def test_every_kind_of_cluster_with_ragged_edges(tiling, form, monkeypatch):
    monkeypatch.setattr(dispatch, "tiling_for", lambda *_: tiling)
    for rows, widths in [(tiling.tokens - 3, [400, 144, 16]), (tiling.tokens + 1, [272])]:
        check("cuda", random_inputs(rows, 2448, widths, form, BF16), by_block=form == "block")


@pytest.mark.hopper
def test_a_weight_that_the_kernel_before_is_still_writing():
    """Under PDL the matmul starts before that quant has ended."""
    inputs = random_inputs(4, 4096, [8192])
    for seed in range(5):
        torch.manual_seed(seed)
        weight = torch.randn(8192, 4096, device=DEVICE, dtype=BF16)
        torch.cuda._sleep(10_000_000)  # so that both are queued before the first starts
        codes, scales, _ = QUANTIZE(weight, None, None, None, scheme="token")
        fresh = inputs._replace(weights=(Weight(codes, scales),))
        (result,) = LINEAR(*fresh.flat(), dtype=BF16, backend="cuda")
        assert numerics.relative_error(result, exact(fresh)[0]) < ROUNDING[BF16]


def with_fast_accum(backend, inputs, dtype=BF16, **options):
    return multiply(backend, inputs, dtype, fast_accum=True, **options)


# Tiles that end early, a block with no rows, several rounds, and a last band that is narrower.
MANY_ROWS = [(1025, 896, [272, 48, 400]), (2500, 1040, [4112]), (4608, 3072, [3072] * 3)]


@pytest.mark.hopper
@pytest.mark.parametrize(("rows", "depth", "widths"), MANY_ROWS)
@pytest.mark.parametrize(("form", "dtype"), [("row", BF16), ("tensor", torch.float16)])
def test_many_rows_repeat_and_are_no_worse_than_torchs(rows, depth, widths, form, dtype):
    inputs = random_inputs(rows, depth, widths, form, dtype)
    last = inputs.weights[-1]._replace(bias=None if len(widths) > 1 else inputs.weights[-1].bias)
    inputs = inputs._replace(weights=(*inputs.weights[:-1], last))
    ours, again, theirs = (with_fast_accum(x, inputs, dtype) for x in ("cuda", "cuda", "torch"))
    for result, repeated, peer, expected in zip(ours, again, theirs, exact(inputs), strict=True):
        assert torch.equal(result, repeated)
        errors = [numerics.relative_error(each, expected) for each in (result, peer)]
        assert errors[0] <= 1.01 * errors[1]
        assert ((result - expected).abs() <= expected.abs().amax(1, True) / 100).all()


@pytest.mark.hopper
@pytest.mark.parametrize(("rows", "depth", "widths"), MANY_ROWS[:2])
def test_many_rows_with_a_residual_or_a_gate(rows, depth, widths):
    inputs = random_inputs(rows, depth, widths[:1] * 2, bias=torch.float32)
    gate, up = with_fast_accum("cuda", inputs)
    (gated,) = with_fast_accum("cuda", inputs, activation="silu")
    expected = F.silu(gate.double()) * up
    assert ((gated - expected).abs() <= expected.abs() / 200 + 1e-6).all()
    residual = torch.randn(rows, widths[0] + 16).to(DEVICE, BF16)[:, 16:]
    inputs = inputs._replace(weights=inputs.weights[:1], residual=residual)
    assert torch.equal(with_fast_accum("cuda", inputs)[0], gate + residual)


@pytest.mark.parametrize(
    ("backend", "rows", "bias", "options", "kernels"),
    [
        ("auto", 32760, BF16, {}, ["gemm.cu"]),
        ("auto", 32760, None, {}, []),
        ("auto", 3400, BF16, {}, []),  # its last round of tiles would be nearly empty
        ("auto", 32760, BF16, {"fast_accum": False}, []),
        ("cuda", 1025, None, {}, ["gemm.cu"]),
        ("cuda", 1024, BF16, {}, ["linear.cu"]),
        ("cuda", 32760, BF16, {"fast_accum": False}, ["linear.cu"]),
        ("cuda", 32760, BF16, {"dtype": torch.float32}, ["linear.cu"]),
    ],
)
def test_which_kernel_takes_many_rows(backend, rows, bias, options, kernels):
    weight = Weight(*linears.random_weight(5120, 5120, "row", device="meta"))
    weight = weight._replace(bias=bias and torch.empty(5120, dtype=bias, device="meta"))
    inputs = LinearInputs(*linears.random_codes(rows, 5120, "row", device="meta"), (weight,))
    spec = describe(inputs, **{"dtype": BF16, "fast_accum": True} | options)
    plan, _ = planning.plan_of(plan_linear, spec, inputs, backend, target=SM90)
    assert planning.kernel_names(plan) == kernels


def test_triton_takes_weights_apart_if_they_would_not_fit_together():
    def planner(plan, spec, inputs):
        with mock.patch.object(plan, "target", NAMED_TARGETS["sm89"]):
            outs = plan_linear(plan, spec, inputs, "triton")
        assert planning.kernel_names(plan) == ["linear_kernel"] * 3
        return outs

    inputs = random_inputs(130, 256, [144, 32, 48], bias=BF16)
    results = planning.run(planner, describe(inputs, dtype=BF16), inputs)
    for result, expected in zip(results, exact(inputs), strict=True):
        assert numerics.relative_error(result, expected) < ROUNDING[BF16]


def test_auto_follows_the_rows():
    def launches(rows):
        inputs = random_inputs(rows, 256, [64, 64])
        spec = describe(inputs, dtype=BF16)
        plan, _ = planning.plan_of(plan_linear, spec, inputs, "auto", target=SM90)
        assert plan.scratch_bytes == 0
        return planning.kernel_names(plan)

    assert [launches(rows) for rows in (1, 128, 5000)] == [["linear.cu"], ["linear.cu"], []]


@pytest.mark.parametrize(
    ("widths", "depth", "rows", "is_ours"),
    [
        ((14336, 14336), 4096, 128, True),
        ((14336, 14336), 4096, 256, False),
        ((4096, 1024, 1024), 4096, 512, True),
        ((4096,), 14336, 1024, False),
        ((576, 192, 192), 576, 1024, True),
    ],
)
def test_auto_picks_what_was_measured_as_faster(widths, depth, rows, is_ours):
    assert beats_torch(LinearSpec(rows, depth, widths, BF16), SM90) == is_ours


@pytest.mark.parametrize("by_block", [False, True])
@pytest.mark.parametrize("depth", [16, 400, 4096, 53248, schedule.DEEPEST_BY_BLOCK])
def test_every_size_has_a_tiling_that_fits(depth, by_block):
    for rows in (1, *schedule.ROW_BUCKETS, 100_000):
        for widths in [(16,), (576, 192, 192), (14336, 14336), (262144,)]:
            activation = "silu" if len(widths) == 2 else None
            spec = LinearSpec(rows, depth, widths, BF16, by_block, activation)
            tiling = schedule.tiling_for(spec, SM90)
            assert schedule.shared_bytes(spec, tiling) <= SM90.shared_memory
            assert tiling.splits <= -(-depth // (128 * tiling.pieces)), "a block would be idle"
