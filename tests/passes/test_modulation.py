"""The steps ahead of a diffusion model's quants, and quants that lie some way behind attention."""

import pytest
import torch
import torch.nn.functional as F

from support import numerics, programs
from support.compiling import DEVICE, explain, random_qkv
from support.programs import dequantized


def inputs(batch=3):
    """As many tokens as samples and channels, so that a broadcast along the wrong axis fits."""
    x, y = torch.randn(2, batch, 16, 16) + 1
    return [each.to(DEVICE, torch.bfloat16) for each in (x, y, torch.randn(batch, 3, 16))]


def norm(x):
    return F.layer_norm(x, (16,), eps=1e-6)


def modulated(x, m, norm=norm):
    return norm(x) * (1 + m[:, :1]) + m[:, 1:2]


def by_variance(x, **options):
    variance, mean = torch.var_mean(
        x.float(), **{"dim": -1, "correction": 0} | options, keepdim=True
    )
    return ((x - mean) * (variance + 1e-5).rsqrt()).to(x.dtype)


def in_fp32(x, y, m):
    total = (x.float() + y * m[:, 2:].float()).to(x.dtype)
    return modulated(total.float(), m.float()).to(x.dtype), total


def gated(x, y, m, **options):
    total = x + m[:, 2:] * y
    return modulated(total, m, **options), total


def rejoined(x, y, m, order=1):
    total = x + m[:, 2:] * y
    total = torch.cat([total[:, :5], total[:, 5:]][::order], 1)
    return modulated(total, m), total * 2


WHOLE = "gated add + layer_norm + shift"
# Each gives what is quantized, and then any other results.
PROGRAMS = {
    "gated": (gated, WHOLE),
    "in fp32": (in_fp32, WHOLE),
    "rms": (
        lambda x, y, m: gated(x, y, m, norm=lambda x: F.rms_norm(x, (16,), eps=1e-6)),
        "gated add + rms_norm + shift",
    ),
    "affine": (lambda x, y, m: [F.layer_norm(x + y, (16,), *m[0, :2])], "add + layer_norm + shift"),
    "by token": (lambda x, y, m: [norm(x) * y], "layer_norm"),
    "written out": (lambda x, y, m: [by_variance(x)], "layer_norm"),
    "rejoined": (rejoined, WHOLE),
    "rejoined in another order": (lambda *a: rejoined(*a, order=-1), "layer_norm + shift"),
    "a gate by position": (
        lambda x, y, m: (norm(total := x + y[0] * y), total),
        "layer_norm",
    ),
    "concat": (lambda x, y, m: [torch.cat([y, F.gelu(x)], 2)], "gelu + concat"),
    # Near misses, which Inductor fuses with the quant itself.
    "a weight by position": (lambda x, y, m: [norm(x) * y[0]], None),
    "a shift of whole tokens": (lambda x, y, m: [norm(x) + y[..., :1]], None),
    "a sample variance": (lambda x, y, m: [by_variance(x, correction=1)], None),
    "over the tokens": (lambda x, y, m: [by_variance(x, dim=1)], None),
    "over two axes": (lambda x, y, m: [F.layer_norm(x, (16, 16))], None),
    "a concat of tokens": (lambda x, y, m: [torch.cat([y, F.gelu(x)], 1)], None),
    "the activation first": (lambda x, y, m: [torch.cat([F.gelu(x), y], 2)], None),
    "an odd prefix": (lambda x, y, m: [torch.cat([y[..., :8], F.gelu(x)], 2)], None),
}


def check(made, arguments, **settings):
    def program(*arguments):
        first, *others = made(*arguments)
        return *programs.per_token(first), *others

    report = explain(program, *arguments, strict=True, **settings)
    exact, *others = made(*[x.double() for x in arguments])
    ours = dequantized(*report.output[:2]).view(exact.shape)
    assert numerics.relative_error(ours, exact) < numerics.FP8_OUTPUT
    for result, expected in zip(report.output[2:], others, strict=True):
        assert numerics.relative_error(result, expected) < numerics.MODEL_DTYPE
    return report.quants[0].producer


@pytest.mark.parametrize("name", PROGRAMS)
def test_producers(name):
    made, producer = PROGRAMS[name]
    assert check(made, inputs(16)) == producer


@pytest.mark.parametrize(("batch", "dynamic"), [(1, False), (3, True)])
def test_other_batches(batch, dynamic):
    assert check(gated, inputs(batch), dynamic=dynamic, quant_backend="cuda") == WHOLE


def test_a_linear_of_few_rows_takes_no_step_that_it_lacks():
    from fa_fused.scaled_linear import ScaledLinear

    linear = ScaledLinear.quantizing(torch.nn.Linear(16, 16).to(DEVICE, torch.bfloat16), "tensor")
    linear.input_scale = torch.tensor([[0.05]], device=DEVICE)

    def program(x, m):
        return linear(modulated(x, m, lambda x: F.rms_norm(x, (16,))))

    x, _, m = inputs(1)
    report = explain(program, x[:, :1], m, strict=True)
    assert (report.quants[0].producer, report.linears[0].fused_with) == ("rms_norm + shift", ())
    assert numerics.relative_error(report.output, program(x[:, :1], m)) < numerics.FP8_OUTPUT


def quantized(*tensors):
    return [part for x in tensors for part in programs.per_token(x)]


AFTER_ATTENTION = {
    "split": (lambda x: quantized(*x.split([8, 32], 1)), True),
    "a part that is dropped": (lambda x: quantized(x[:, 8:]), True),
    "concat": (lambda x: quantized(torch.cat([x, x.new_ones(2, 40, 16)], 2)), True),
    "gate": (lambda x: quantized(x * torch.arange(128.0).to(x).sigmoid()), True),
    "a part that stays wide": (lambda x: [*quantized(x[:, 8:]), x[:, :8]], False),
    "a residual add": (lambda x: quantized(x + 1), False),
    "a divisor": (lambda x: quantized(x.new_ones(128) / x[:, 8:]), False),
    "only an amax": (lambda x: [x[:, 8:].abs().amax()], False),
    "its magnitude": (lambda x: [*quantized(part := x[:, 8:]), part.abs().sum()], False),
}


@pytest.mark.parametrize("name", AFTER_ATTENTION)
def test_a_later_quant_allows_an_8_bit_query(name, monkeypatch):
    monkeypatch.setattr("fa_kernels.attention.triton.backend.unprofitable_8_bits", lambda *_: None)
    after, allows = AFTER_ATTENTION[name]

    def program(q, k, v):
        return after(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    qkv = random_qkv()
    report = explain(program, *qkv, strict=True)
    assert (report.sites[0].query_dtype == programs.E4M3) == allows
    if allows:
        ours, eager = (dequantized(*each[:2]) for each in (report.output, program(*qkv)))
        assert numerics.relative_error(ours, eager) < numerics.FP8_BOTH
