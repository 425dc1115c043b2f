"""Which quants fuse, as which scheme, and that the others still give eager's result."""

import pytest
import torch
import torch.nn.functional as F

from support import numerics, programs
from support.compiling import DEVICE, explain, random_qkv
from support.programs import E4M3, attend, dequantized, to_fp8


def amax(x, dim=-1):
    return x.abs().amax(dim, keepdim=True).float()


def divided(x, scale):
    return to_fp8(x.float() / scale), scale


def by_reciprocal(x):
    inverse = 448 / amax(x).clamp(min=1e-4)
    return to_fp8(x * inverse), inverse.reciprocal()


def scale_returned_apart(x):
    largest = amax(x)
    return to_fp8(x * (448 / largest)), largest / 448


def groups_with_repeated_scale(x):
    scale = amax(x.unflatten(-1, (-1, 64))).squeeze(-1) / 448
    return to_fp8(x / scale.repeat_interleave(64, -1)), scale


def groups_as_rows(x):
    codes, scale = programs.per_token(x.reshape(-1, 32))
    return codes.view(x.shape), scale.view(*x.shape[:-1], -1)


def scale_used_again(x):
    codes, scale = programs.per_token(x)
    return codes, scale * 2 - scale


def e5m2(x):
    scale = amax(x) / 57344
    return (x / scale).clamp(-57344, 57344).to(torch.float8_e5m2), scale


SPELLINGS = {
    "python scalar": (lambda x: programs.static(x, 0.01), "static"),
    "multiply": (lambda x: (to_fp8(x.float() * 64), 1 / 64), "static inverse=True"),
    "bare cast": (lambda x: (x.to(E4M3), 1.0), "static"),
    "narrow clamp": (
        lambda x: ((x.float() * 256).clamp(-100, 240).to(E4M3), 1 / 256),
        "static low=-100.0 high=240.0 inverse=True",
    ),
    "token": (programs.per_token, f"token scale_min={1e-12 / 448}"),
    "tensor": (programs.per_tensor, "tensor"),
    "tensor by dims": (lambda x: divided(x, amax(x, (0, 1, 2)) / 448), "tensor"),
    "group": (programs.per_group, "group group_size=16"),
    "group over two heads": (groups_with_repeated_scale, "group group_size=64"),
    "groups as rows": (groups_as_rows, f"group group_size=32 scale_min={1e-12 / 448}"),
    "max with indices": (
        lambda x: divided(x, x.abs().max(-1, keepdim=True).values.float() / 448),
        "token",
    ),
    "amax unsqueezed": (lambda x: divided(x, x.abs().amax(-1).float()[..., None] / 448), "token"),
    "times 1/448": (lambda x: divided(x, amax(x) * (1 / 448)), "token"),
    "margin": (lambda x: divided(x, amax(x) / 224), "token divisor=224.0"),
    "epsilon": (lambda x: divided(x, amax(x) / 448 + 0.001), "token scale_offset=0.001"),
    "upper bound": (
        lambda x: divided(x, amax(x).clamp(max=0.875) / 448),
        f"token scale_max={2**-9}",
    ),
    "bf16 scale": (
        lambda x: divided(x, (x.abs().amax(-1, keepdim=True) / 448).float()),
        "token scale_dtype=bfloat16",
    ),
    "reciprocal": (by_reciprocal, f"token scale_min={1e-4 / 448}"),
    "scale returned apart": (scale_returned_apart, "token"),
    "scale used again": (scale_used_again, f"token scale_min={1e-12 / 448}"),
    "e5m2": (e5m2, "token dtype=float8_e5m2 divisor=57344.0"),
}


def assert_same_quant(result, expected):
    for ours, theirs in zip(result, expected, strict=True):
        if isinstance(theirs, torch.Tensor):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            assert ours.is_contiguous() == theirs.is_contiguous()
    scales = torch.as_tensor(result[1]), torch.as_tensor(expected[1])
    assert numerics.relative_error(*scales) < numerics.MODEL_DTYPE
    limit = numerics.FP8_OUTPUT * (2 if expected[0].dtype == torch.float8_e5m2 else 1)
    assert numerics.relative_error(dequantized(*result), dequantized(*expected)) < limit


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling_fuses_as_its_scheme(name):
    quantize, scheme = SPELLINGS[name]

    def program(q, k, v):
        return quantize(attend(q, k, v, is_causal=True))

    inputs = random_qkv()
    report = explain(program, *inputs, fp8_attention="never")
    assert str(report.sites[0].output_quant) == scheme
    assert "clamp" not in report.graphs[0]
    assert_same_quant(report.output, program(*inputs))


VIEWS = {
    "contiguous view": lambda o: o.transpose(1, 2).contiguous().view(o.shape[0], o.shape[2], -1),
    "float first": lambda o: o.float().permute(0, 2, 1, 3).flatten(2),
    "2-D": lambda o: o.transpose(1, 2).reshape(o.shape[0] * o.shape[2], -1),
    "sequence first": lambda o: o.permute(2, 0, 1, 3).flatten(2),
    "channels before heads": lambda o: o.permute(0, 2, 3, 1).flatten(2),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_views_before_the_quant_lose_no_fusion(name, dynamic):
    def program(q, k, v):
        return programs.per_token(VIEWS[name](F.scaled_dot_product_attention(q, k, v)))

    inputs = random_qkv(batch=3)
    report = explain(program, *inputs, fp8_attention="never", dynamic=dynamic)
    assert [site.output_quant.granularity for site in report.sites] == ["token"]
    assert_same_quant(report.output, program(*inputs))


@pytest.mark.parametrize("quantize", [programs.per_tensor, programs.per_group, groups_as_rows])
def test_other_granularities_fuse_with_dynamic_shapes(quantize):
    def program(q, k, v):
        return quantize(attend(q, k, v))

    inputs = random_qkv(batch=3)
    report = explain(program, *inputs, fp8_attention="never", dynamic=True)
    assert report.sites[0].output_quant is not None
    assert_same_quant(report.output, program(*inputs))


def test_a_scale_for_each_head_and_token_is_a_group():
    def program(q, k, v):
        return programs.per_token(F.scaled_dot_product_attention(q, k, v))

    inputs = random_qkv()
    report = explain(program, *inputs, fp8_attention="never")
    assert report.sites[0].output_quant.group_size == 32
    assert_same_quant(report.output, program(*inputs))


def test_a_static_scale_may_be_computed_after_attention():
    def program(q, k, v, amax):
        out = attend(q, k, v)
        return programs.static(out, amax.sum() / 448)

    inputs = *random_qkv(), torch.ones(3, device=DEVICE)
    report = explain(program, *inputs, fp8_attention="never")
    assert report.sites[0].output_quant.granularity == "static"
    assert_same_quant(report.output, program(*inputs))


def test_a_static_scale_may_be_a_cpu_scalar():
    def program(q, k, v, scale):
        return programs.static(attend(q, k, v), scale)

    inputs = *random_qkv(), torch.tensor(0.01)
    report = explain(program, *inputs, fp8_attention="never")
    assert report.sites[0].output_quant.granularity == "static"
    assert_same_quant(report.output, program(*inputs))


# With all sizes equal, only the dataflow tells these from a per-token quant.
LOOK_ALIKES = {
    "amax over tokens": (lambda o: divided(o, amax(o, 2) / 448), "the amax is not over"),
    "amax over heads": (lambda o: divided(o, amax(o, 1) / 448), "the amax is not over"),
    "amax over a sequence": (lambda o: divided(o, amax(o, (1, 2, 3)) / 448), "several tokens"),
    "reshape without transpose": (
        lambda o: programs.per_token(o.reshape(2, 16, 256)),
        "the amax is not over",
    ),
    "scale transposed": (lambda o: divided(o, amax(o).mT / 448), "applied to other elements"),
    "scale on the wrong axis": (
        lambda o: divided(o, amax(o).transpose(1, 2) / 448),
        "applied to other elements",
    ),
    "root of the amax": (lambda o: divided(o, amax(o).sqrt() / 200), "not a clamped"),
    "multiplied by the scale": (lambda o: (to_fp8(o * (amax(o) * 8)), 1.0), "not a clamped"),
    "mean for amax": (
        lambda o: divided(o, o.abs().mean(-1, keepdim=True).float() / 64),
        "not taken from one amax",
    ),
    "static by channel": (
        lambda o: divided(o, torch.linspace(0.01, 0.02, 16, device=o.device)),
        "not one number",
    ),
    "amax returned": (lambda o: (to_fp8(o / ((top := amax(o)) / 448)), top), "another use"),
    "max without abs": (lambda o: divided(o, o.amax().float() / 448), "also used by `"),
    "scale divided by x": (lambda o: (to_fp8(0.1 / o.float().clamp(min=0.1)), 1.0), "no FP8 quant"),
    "rounded first": (lambda o: (to_fp8((o.float() * 400).round()), 1.0), "no FP8 quant"),
    "sliced first": (
        lambda o: programs.per_token(o[..., :8]),
        "not split into plain runs of tokens",
    ),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alike_keeps_its_own_quant(name):
    quantize, reason = LOOK_ALIKES[name]

    def program(q, k, v):
        return quantize(F.scaled_dot_product_attention(q, k, v))

    inputs = random_qkv(heads=16, q_len=16, dim=16)
    report = explain(program, *inputs, fp8_attention="never")
    assert report.sites[0].fused
    assert report.sites[0].output_quant is None
    assert reason in report.sites[0].reason
    assert_same_quant(report.output, program(*inputs))


def test_output_used_twice_keeps_the_model_dtype():
    def program(q, k, v):
        out = attend(q, k, v)
        return out, programs.per_token(out)

    inputs = random_qkv()
    report = explain(program, *inputs, attention_backend="reference")
    (site,) = report.sites
    assert (site.query_dtype, site.output_quant) == (torch.bfloat16, None)
    assert "also returned" in site.reason
    out, quantized = program(*inputs)
    assert numerics.relative_error(report.output[0], out) < numerics.MODEL_DTYPE
    assert_same_quant(report.output[1], quantized)


@pytest.mark.parametrize("quantize", [programs.per_tensor, programs.per_group, by_reciprocal])
def test_zero_output_gives_zeros_and_a_positive_scale(quantize):
    q, k, v = random_qkv()
    report = explain(lambda *qkv: quantize(attend(*qkv)), q, k, v * 0, fp8_attention="always")
    codes, scale = report.output
    assert (codes.float() == 0).all()
    assert (scale > 0).all() and scale.isfinite().all()


class Quantizer(torch.nn.Module):
    """Under ``dynamic=True``, Dynamo may turn float attributes into inputs of the graph."""

    def __init__(self, is_static):
        super().__init__()
        self.is_static, self.limit, self.epsilon, self.scale = is_static, 448.0, 1e-6, 0.01

    def forward(self, q, k, v):
        x = attend(q, k, v).float()
        scale = self.scale if self.is_static else (amax(x) + self.epsilon) / self.limit
        return (x / scale).clamp(-self.limit, self.limit).to(E4M3), scale


@pytest.mark.parametrize("is_static", [False, True])
def test_constants_may_be_float_attributes(is_static):
    model, inputs = Quantizer(is_static), random_qkv(batch=3)
    with torch.inference_mode():
        report = explain(model, *inputs, fp8_attention="never", dynamic=True)
    # A static scale is read at run time anyway. A dynamic scheme's constants have to be known.
    assert (report.sites[0].output_quant is not None) == is_static
    assert_same_quant(report.output, model(*inputs))
