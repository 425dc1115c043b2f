"""Triton, CUDA and `reference` give the same bytes and scales."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fa_fused
from fa_kernels.attention.spec import Epilogue, empty_outputs
from fa_kernels.quant import reference
from fa_kernels.quant.dispatch import plan_quant
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.quant.spec import Producer, QuantInputs, QuantOutputs, empty_quant_outputs
from support import numerics, planning, programs
from support.compiling import DEVICE

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
kernels = pytest.mark.parametrize("backend", ["triton", CUDA])
all_backends = pytest.mark.parametrize("backend", ["triton", "reference", CUDA])
DYNAMIC = ["tensor", "token", "group group_size=16"]


def run(backend, x, scheme, given=None, producer=None, other=None, *more):
    """On a CPU, "triton" is its interpreter."""
    given = None if given is None else torch.tensor([given], device=DEVICE)
    inputs, scheme = QuantInputs(x, given, other, *more), QuantScheme.parse(scheme)
    outputs = empty_quant_outputs(inputs.x.new_empty, inputs, scheme, producer)
    outputs.codes.view(torch.uint8).fill_(0x7F), outputs.scales.fill_(math.nan)
    planning.run(plan_quant, outputs, inputs, scheme, producer, backend)
    return outputs


def assert_same(backend, *arguments):
    ours, expected = run(backend, *arguments), run("reference", *arguments)
    assert torch.equal(ours.scales, expected.scales)
    assert torch.equal(ours.codes.view(torch.uint8), expected.codes.view(torch.uint8))


@kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("scheme", "given"),
    [
        ("static", [0.3, 7.0, 1e-38, 3e37]),
        ("static inverse=True low=-100.0 high=240.0", [0.3]),
        ("static dtype=float8_e5m2", [0.3]),
        *((scheme, [None]) for scheme in DYNAMIC),
        ("token", [1200.0]),
        ("token dtype=float8_e5m2 divisor=57344.0", [None]),
        ("token scale_dtype=bfloat16 scale_min=0.001 scale_max=2.0 scale_offset=1e-06", [None]),
    ],
)
def test_every_finite_value(backend, scheme, given, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=DEVICE).view(dtype)
    values = values.nan_to_num(0, 0, 0).view(128, 512)
    # In order, a scale covers values that are alike. Transposed, it covers all magnitudes.
    for x in (values, values.T.reshape(128, 512)):
        for number in given:
            assert_same(backend, x, scheme, number)


@kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scheme", ["token", "token scale_dtype=bfloat16"])
def test_quotients_that_lie_on_a_tie(backend, scheme, dtype):
    """A product with the reciprocal would round some of these the other way."""
    steps = 1 + torch.arange(128, device=DEVICE) / 128
    values = torch.cat([steps * 2.0**-power for power in (1, 2, 3, 4, 15, 16, 17, 18)])
    x = torch.cat([steps[:, None], values[1:].expand(128, -1)], 1) * 16
    assert_same(backend, x.to(dtype), scheme)


LAYOUTS = {
    "odd width": lambda x: x[:3, :17],
    "sliced": lambda x: x[:, 16:64],
    "odd offset": lambda x: x[:, 1:49],
    "transposed": lambda x: x[:48, :5].T,
    "expanded": lambda x: x[:1, :48].expand(3, -1),
    "one row": lambda x: x[:1],
    "many blocks": lambda x: x,
}


@kernels
@pytest.mark.parametrize("scheme", ["static", *DYNAMIC, "group group_size=24"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout, scheme):
    x = LAYOUTS[layout](torch.randn(50, 576, device=DEVICE).bfloat16())
    if layout == "odd width" and "group" in scheme:
        scheme = "group group_size=1"
    assert_same(backend, x, scheme, 0.01 if scheme == "static" else None)


@kernels
@pytest.mark.parametrize("width", [14336, 32768, 40001])
def test_wide_tokens(backend, width):
    assert_same(backend, torch.randn(3, width, device=DEVICE), "token")


@pytest.mark.parametrize("scheme", [*DYNAMIC, "group group_size=24"])
def test_attention_output_that_is_not_laid_out_by_token(scheme):
    out, scheme = torch.randn(3, 4, 17, 24, device=DEVICE).bfloat16(), QuantScheme.parse(scheme)
    codes, scales, _ = empty_outputs(out.new_empty, out, 24, Epilogue(scheme))
    tensors = QuantOutputs(codes.transpose(1, 2), scales), QuantInputs(out.transpose(1, 2))
    planning.run(plan_quant, *tensors, scheme, None, "triton")
    expected = reference.quantize(out.transpose(1, 2).flatten(2), scheme, None)
    assert torch.equal(codes.transpose(1, 2).flatten(2).float(), expected[0].float())
    assert torch.equal(scales, expected[1])


PRODUCED = {
    "rms_norm": (Producer("rms_norm", 0.1), False, False),
    "add + rms_norm": (Producer("rms_norm", 1e-6, 1.0, rounds=False), True, True),
    "silu * x": (Producer("silu"), True, False),
    "layer_norm": (Producer("layer_norm", 1e-5), False, True),
    "gelu * x": (Producer("gelu"), True, False),
    "gelu_tanh": (Producer("gelu_tanh"), False, False),
    "sigmoid * x": (Producer("sigmoid"), True, False),
}


@kernels
@pytest.mark.parametrize(
    ("name", "scheme", "width"),
    [(name, scheme, 576) for name in list(PRODUCED)[1:3] for scheme in ("static", *DYNAMIC)]
    + [(name, "token", width) for name in PRODUCED for width in (50, 4096)],
)
def test_producers(backend, name, scheme, width):
    check_producer(backend, name, scheme, width, rows=19)


@kernels
@pytest.mark.parametrize("name", PRODUCED)
@pytest.mark.parametrize("width", [50, 576])
def test_producers_of_a_few_short_rows(backend, name, width):
    check_producer(backend, name, "token", width, rows=3)


@kernels
@pytest.mark.parametrize("scheme", ["static", *DYNAMIC])
@pytest.mark.parametrize(("width", "runs"), [(48, 3), (3072, 2), (576, 18), (576, None)])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("layer_norm", "float32"), ("layer_norm", "float16"), ("rms_norm", "float32")],
)
def test_a_gated_sum_under_a_modulated_norm(backend, kind, dtype, width, runs, scheme):
    x, other = (torch.randn(2, 18, width, device=DEVICE) + 3).bfloat16()
    by_run = torch.randn(runs or 1, 3, width, device=DEVICE).squeeze(0).unbind(-2)
    weight, gate, shift = (
        by_run[0].to(getattr(torch, dtype)),
        by_run[1].bfloat16(),
        by_run[2].half(),
    )
    given, producer = 0.05 if scheme == "static" else None, Producer(kind, 1e-6, 1.0)
    ours = run(backend, x, scheme, given, producer, other, weight, gate, shift)
    weight, gate, shift = (
        each.double().reshape(-1, width).repeat_interleave(18 // (runs or 1), 0)
        for each in (weight, gate, shift)
    )
    total = x + other * gate
    normed = getattr(torch.nn.functional, kind)(total, [width], eps=1e-6) * (1 + weight) + shift
    assert numerics.relative_error(ours.total, total) < 0.003
    assert_quantizes(ours, normed, given)


@kernels
@pytest.mark.parametrize("scheme", ["static", *DYNAMIC])
@pytest.mark.parametrize(("first", "rest"), [(16, 48), (3072, 12288), (32, 7)])
def test_an_activation_after_a_prefix(backend, first, rest, scheme):
    scheme = "token" if rest % 16 and "group" in scheme else scheme
    both = torch.randn(5, first + 2 * rest, device=DEVICE).bfloat16()
    prefix, x, other = both.split([first, rest, rest], 1)
    given = 0.05 if scheme == "static" else None
    ours = run(backend, x, scheme, given, Producer("gelu"), other, None, None, None, prefix)
    activated = torch.nn.functional.gelu(x.double()) * other
    assert_quantizes(ours, torch.cat([prefix, activated], 1), given)


@all_backends
@pytest.mark.parametrize("scheme", ["static", *DYNAMIC, "group group_size=24"])
@pytest.mark.parametrize(("dim", "offset"), [(48, 0), (48, 1), (24, 0)])
def test_a_gate_and_its_input_in_chunks(backend, dim, offset, scheme):
    """The gate is half of each head of a projection, and the input has its heads first."""
    gate = torch.randn(3, 7, 6, 2 * dim + offset, device=DEVICE).bfloat16()[..., -dim:]
    other = torch.randn(3, 6, 7, dim, device=DEVICE).bfloat16().transpose(1, 2)
    given = 0.01 if scheme == "static" else None
    ours = run(backend, gate, scheme, given, Producer("sigmoid"), other)
    assert_quantizes(ours, (gate.double().sigmoid() * other).reshape(21, -1), given)


@all_backends
@pytest.mark.parametrize("scheme", ["tensor", "token"])
@pytest.mark.parametrize(("first", "width"), [(0, 50), (0, 80), (16, 80)])
def test_the_sigmoid_of_padding_reaches_no_scale(backend, first, width, scheme):
    x = torch.full((3, width), -4.0, device=DEVICE)
    prefix = torch.zeros(3, first, device=DEVICE) if first else None
    ours = run(backend, x, scheme, None, Producer("sigmoid"), None, None, None, None, prefix)
    expected = torch.full_like(ours.scales, 1 / (1 + math.exp(4)) / 448)
    torch.testing.assert_close(ours.scales, expected, rtol=1e-4, atol=0)


def assert_quantizes(ours, expected, static_scale):
    scales = torch.tensor(static_scale) if static_scale else ours.scales.cpu()
    scales = scales.reshape(*scales.shape or (1, 1), 1)
    values = ours.codes.cpu().float().unflatten(1, (scales.shape[1], -1)) * scales
    assert numerics.relative_error(values.flatten(1), expected) < numerics.FP8_OUTPUT


def check_producer(backend, name, scheme, width, rows):
    producer, has_other, has_weight = PRODUCED[name]
    x, other = (torch.randn(rows, 2, width, device=DEVICE) * 2).bfloat16().unbind(1)
    operands = (
        other if has_other else None,
        torch.randn(width, device=DEVICE) if has_weight else None,
    )
    arguments = x, scheme, 0.05 if scheme == "static" else None, producer, *operands
    ours, expected = run(backend, *arguments), run("reference", *arguments)
    # Sums and exponentials differ in their last bits, which moves a few values to the next code.
    torch.testing.assert_close(ours.scales, expected.scales, rtol=2**-7, atol=0)
    assert numerics.relative_error(ours.codes.float(), expected.codes.float()) < 0.005
    assert ours.total is None if name != "add + rms_norm" else torch.equal(ours.total, x + other)


@all_backends
class TestKnownAnswers:
    def test_rounding(self, backend):
        x = [1.0625, 1.0625001, 400.2, 465, -1000, math.inf, -math.inf, math.nan]
        codes = run(backend, torch.tensor([x], device=DEVICE), "static", 1.0).codes[0].float()
        assert codes[:-1].tolist() == [1, 1.125, 416, 448, -448, 448, -448]
        assert codes[-1].isnan()

    @pytest.mark.parametrize("scheme", [*DYNAMIC, "token scale_dtype=float16"])
    @pytest.mark.parametrize("other_rows", [0.0, 3.0])
    def test_zero_amax(self, backend, scheme, other_rows):
        x = torch.full((3, 16), other_rows, device=DEVICE)
        x[1] = 0
        codes, scales, _ = run(backend, x, scheme)
        assert (codes[1].float() == 0).all()
        assert (scales > 0).all() and scales.isfinite().all()

    @pytest.mark.parametrize("poison", [math.nan, math.inf])
    def test_a_non_finite_value_spoils_its_own_scale_only(self, backend, poison):
        x = torch.ones(2, 16, device=DEVICE)
        x[1, 3] = poison
        codes, scales, _ = run(backend, x, "token")
        assert scales[:, 0].tolist() == pytest.approx([1 / 448, poison], nan_ok=True)
        assert (codes[0].float() == 448).all()
        assert (codes[1].float() * scales[1]).isnan().all()

    def test_an_upper_bound_caps_the_amax(self, backend):
        x = torch.tensor([[2.0, 1.0], [896.0, 7.0]], device=DEVICE)
        codes, scales, _ = run(backend, x, "token", 448.0)
        assert codes.float().tolist() == [[448, 224], [448, 7]]
        assert scales[:, 0].tolist() == pytest.approx([2 / 448, 1])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cuda"])
class TestOnGpu:
    @pytest.mark.parametrize("granularity", ["tensor", "token", "group"])
    def test_offsets_beyond_32_bits(self, backend, granularity):
        x = torch.randn(524289, 4096, device="cuda", dtype=torch.bfloat16)
        x[-1, -1] = 30
        codes, scales = fa_fused.quantize_fp8(x, granularity=granularity, backend=backend)
        last = programs.dequantized(codes[-1], scales[-1] if scales.dim() else scales)
        assert numerics.relative_error(last, x[-1]) < numerics.FP8_OUTPUT

    def test_a_graph_on_another_stream_reads_the_scale_anew(self, backend):
        x, scale = torch.full((4, 64), 8.0, device="cuda"), torch.ones((), device="cuda")
        fa_fused.quantize_fp8(x, scale, backend=backend)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            codes, _ = fa_fused.quantize_fp8(x, scale, backend=backend)
        scale.fill_(4), graph.replay()
        assert (codes.float() == 2).all()

    def test_a_new_thread(self, backend):
        x = torch.full((4, 64), 8.0, device="cuda")
        fa_fused.quantize_fp8(x, backend=backend)
        with ThreadPoolExecutor(1) as thread:
            codes, _ = thread.submit(fa_fused.quantize_fp8, x, backend=backend).result()
        assert (codes.float() == 448).all()


@kernels
def test_a_gate_with_other_strides_than_its_input(backend):
    x, wide = (torch.randn(5, width, device=DEVICE).bfloat16() for width in (96, 192))
    for pair in ((x, wide[:, :96]), (wide[:, :96], x)):
        arguments = pair[0], "group group_size=48", None, Producer("silu"), pair[1]
        ours, expected = run(backend, *arguments), run("reference", *arguments)
        torch.testing.assert_close(ours.scales, expected.scales, rtol=0.01, atol=0)
