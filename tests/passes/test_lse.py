"""Attention whose log-sum-exp is used, and the graphs of our own attention function."""

import functools
import math

import pytest
import torch
from expecttest import assert_expected_inline

import fa_fused
from support import numerics
from support.compiling import DEVICE, PLAN, explain, explain_on_cpu, random_qkv
from support.programs import dequantized, per_token

aten = torch.ops.aten
OPS = {
    "cudnn": lambda q, k, v, bias, causal: aten._scaled_dot_product_cudnn_attention(
        q, k, v, bias, True, 0.0, causal
    ),
    "efficient": lambda q, k, v, bias, causal: aten._scaled_dot_product_efficient_attention(
        q, k, v, bias, True, 0.0, causal
    ),
    "flash": lambda q, k, v, bias, causal: aten._scaled_dot_product_flash_attention(
        q, k, v, 0.0, causal
    ),
    "cpu": lambda q, k, v, bias, causal: aten._scaled_dot_product_flash_attention_for_cpu(
        q, k, v, 0.0, causal, attn_mask=bias
    ),
}
own = fa_fused.scaled_dot_product_attention


def exact_lse(q, k, bias):
    return (q.double() @ k.double().mT * q.shape[3] ** -0.5 + bias).logsumexp(-1)


def run(op, program, *inputs, **settings):
    """The report, and the real op's results where there is a kernel for it."""
    if op == "cpu":
        inputs = [x.cpu() for x in inputs]
        return explain_on_cpu(program, *inputs, target="sm90", **settings), program(*inputs)
    return explain(program, *inputs, **settings), program(*inputs) if DEVICE == "cuda" else None


@pytest.mark.parametrize(("precision", "dynamic"), [("never", True), ("always", False)])
@pytest.mark.parametrize("op", OPS)
def test_the_lse_has_the_ops_own_layout(op, precision, dynamic):
    def program(*qkv):
        return OPS[op](*qkv, None, True)[:2]

    q, k, v = random_qkv(dim=64)
    k += 1  # so that its centre matters
    report, real = run(op, program, q, k, v, fp8_attention=precision, dynamic=dynamic, strict=True)
    assert [site.fused for site in report.sites] == [True]
    (out, lse), traced = report.output, program(*(x.to("meta") for x in (q, k, v)))[1]
    assert (lse.shape, lse.stride(), lse.dtype) == (traced.shape, traced.stride(), traced.dtype)
    limit = numerics.MODEL_DTYPE if precision == "never" else numerics.FP8_ATTENTION
    assert numerics.relative_error(out, numerics.exact_attention(q, k, v, causal=True)) < limit
    exact = exact_lse(q, k, q.new_full((40, 40), -math.inf).triu(1))
    for expected in (exact, *([real[1].flatten(2)[..., :40]] if real else [])):
        assert numerics.relative_error(lse.flatten(2)[..., :40], expected) < limit / 2
    assert (lse.flatten(2)[..., 40:] == math.inf).all()


@pytest.mark.parametrize("op", ["cpu", "efficient"])
def test_a_row_that_sees_nothing_has_the_ops_own_lse(op):
    (q, k, v), bias = random_qkv(q_len=64), torch.randn(2, 4, 64, 64).to(DEVICE, torch.bfloat16)
    bias[:, :, 7] = -math.inf
    report, real = run(op, lambda *x: OPS[op](*x, False)[:2], q, k, v, bias, strict=True)
    assert [site.fused for site in report.sites] == [True]
    for expected in (exact_lse(q, k, bias).nan_to_num(neginf=0), *(real[1:] if real else [])):
        assert numerics.relative_error(report.output[1], expected) < numerics.MODEL_DTYPE


def test_cudnns_lse_under_a_bias_is_left_alone():
    inputs = *random_qkv(device="meta"), torch.empty(2, 4, 40, 40, device="meta").bfloat16()
    report = fa_fused.explain(lambda *x: OPS["cudnn"](*x, False)[:2], target="sm90")(*inputs)
    (site,) = report.sites
    assert not site.fused and "cuDNN does not define" in site.reason


def merged(q, k, v, extra=lambda out, q: out):
    halves = zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
    (a, a_lse), (b, b_lse) = (OPS["flash"](q, *half, None, False)[:2] for half in halves)
    weight = (a_lse - b_lse).sigmoid()[..., None]
    return per_token(extra(a * weight + b * (1 - weight), q).transpose(1, 2).flatten(2))


@pytest.mark.parametrize(
    ("extra", "consents"),
    [
        (lambda out, q: out, True),
        (lambda out, q: out + q, False),
        (lambda out, q: out.exp(), False),
    ],
)
def test_a_quant_after_the_merge_is_consent(extra, consents):
    inputs = torch.empty(3, 1, 32, 8192, 128, dtype=torch.bfloat16, device="meta").unbind()
    report = fa_fused.explain(lambda *x: merged(*x, extra), target="sm90")(*inputs)
    expected = torch.float8_e4m3fn if consents else torch.bfloat16
    assert [site.query_dtype for site in report.sites] == [expected] * 2


class Layer(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.attend = functools.partial(own, enable_gqa=True, **options)

    def forward(self, q, k, v):
        i, j = (torch.arange(x.shape[2], device=x.device) for x in (q, k))
        return self.attend(q, k, v, (j <= i[:, None]) & (j > i[:, None] - 9))


def windowed(q, k, v):
    return numerics.exact_attention(q, k, v, q.new_ones(40, 40, dtype=torch.bool).tril().triu(-8))


@pytest.mark.parametrize(
    ("qk_format", "settings", "query_dtype"),
    [
        ("fp8", {"qk_format": "int8"}, torch.float8_e4m3fn),
        ("int8", {"dynamic": True}, torch.int8),
        ("int8", {"fp8_attention": "never"}, torch.bfloat16),
    ],
)
def test_our_own_function_picks_its_format(qk_format, settings, query_dtype):
    model, inputs = (
        torch.nn.ModuleDict({"mine": Layer(qk_format=qk_format)}),
        random_qkv(kv_heads=2),
    )
    (site,) = (report := explain(lambda *x: model.mine(*x), *inputs, **settings)).sites
    assert (site.layer, site.mask, site.query_dtype) == ("mine", "causal + ranges", query_dtype)
    limit = numerics.MODEL_DTYPE if query_dtype == torch.bfloat16 else numerics.FP8_ATTENTION
    assert numerics.relative_error(report.output, windowed(*inputs)) < limit


def test_our_own_function_runs_as_in_eager_where_it_is_skipped():
    model, inputs = torch.nn.ModuleDict({"mine": Layer()}), random_qkv(kv_heads=2)
    report = explain(lambda *x: model.mine(*x), *inputs, skip_layers="mine", strict=True)
    (site,) = report.sites
    assert not site.fused and site.query_dtype == (torch.bfloat16 if PLAN else torch.float8_e4m3fn)
    assert torch.equal(report.output, model.mine(*inputs))


def test_snapshot_of_our_own_function_with_a_quant_and_the_lse():
    def program(q, k, v):
        out, lse = own(q, k, v, is_causal=True, return_lse=True)
        return *per_token(out.transpose(1, 2).flatten(2)), lse

    q, k, v = random_qkv(device="cpu")
    report = explain_on_cpu(program, q, k, v, target="sm90")
    *quantized, lse = report.output
    exact = numerics.exact_attention(q, k, v, causal=True).transpose(1, 2).flatten(2)
    assert numerics.relative_error(dequantized(*quantized), exact) < numerics.FP8_BOTH
    exact = exact_lse(q, k, q.new_full((40, 40), -math.inf).triu(1))
    assert numerics.relative_error(lse, exact) < numerics.FP8_OUTPUT
    assert_expected_inline(
        report.graphs[0],
        """\
in0: bf16[2,4,40,32]
in1: bf16[2,4,40,32]
in2: bf16[2,4,40,32]
t0: e4m3[2,4,40,32], f32[2,40,1], f32[2,4,40] = fa_fused.attention_with_lse(in0, in1, in2, scale=0.176777, backend='triton', query_dtype=e4m3, causal=True, output_quant='token scale_min=2.232142857142857e-15', emulate='sm90')
return view(t0[0]), t0[1], t0[2]""",  # noqa: E501
    )
