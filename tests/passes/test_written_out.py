"""Attention that is written out as matmul, softmax and matmul."""

import math

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from support import numerics, programs
from support.compiling import DEVICE, explain, explain_on_cpu, random_qkv


def future(q):
    positions = torch.arange(q.shape[2], device=q.device)
    return positions[None] > positions[:, None]


def in_place(q, k, v):
    logits = q.matmul(k.transpose(-1, -2))
    logits *= q.shape[-1] ** -0.5
    logits.masked_fill_(future(q), -math.inf)
    return F.dropout(logits.softmax(-1), 0.1, training=False) @ v


def by_einsum(q, k, v):
    logits = torch.einsum("bhid,bhjd->bhij", q, k) / math.sqrt(q.shape[-1])
    return torch.einsum("bhij,bhjd->bhid", torch.softmax(logits.float(), 3).to(v.dtype), v)


def capped(q, k, v):
    logits = 2.0 * (q @ k.mT * 0.2 / 2.0).tanh()
    return torch.where(future(q), torch.finfo(q.dtype).min, logits).softmax(dim=-1) @ v


def with_sinks(q, k, v):
    sinks = (v[0, :, 0, 0] + 3).view(1, -1, 1, 1).expand(*q.shape[:3], 1)
    logits = torch.cat([q @ k.mT * 0.2, sinks], -1)
    return (logits - logits.amax(-1, keepdim=True)).softmax(-1)[..., :-1] @ v


def with_bias(q, k, v):
    return (k[..., 0][:, :, None] + (q * 0.2) @ k.mT).softmax(-1) @ v


def empty_rows(q, k, v):
    hidden = future(q) | (torch.arange(q.shape[2], device=q.device) < 3)
    return (q @ k.mT * 0.2).masked_fill(hidden, -1e9).softmax(-1) @ v


SPELLINGS = {
    in_place: "causal",
    by_einsum: "none",
    capped: "causal",
    with_sinks: "none",
    with_bias: "additive",
    empty_rows: "additive",
}


def error(report, program, *inputs):
    return numerics.relative_error(report.output, program(*(x.float() for x in inputs)))


@pytest.mark.parametrize("program", SPELLINGS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_spellings(program, dynamic):
    inputs = random_qkv()
    report = explain(program, *inputs, dynamic=dynamic, strict=True)
    assert [(site.fused, site.mask) for site in report.sites] == [(True, SPELLINGS[program])]
    assert "bmm" not in report.graphs[0]
    assert error(report, program, *inputs) < numerics.MODEL_DTYPE


def changed_query(q, k, v):
    q = q.clone()
    weights = (q @ k.mT * 0.2).softmax(-1)
    q.zero_()
    return weights @ v + q


NEAR_MISSES = {
    "another dimension": lambda q, k, v: (q @ k.mT * 0.2).softmax(-2) @ v,
    "transposed weights": lambda q, k, v: (q @ k.mT * 0.2).softmax(-1).mT @ v,
    "summed otherwise": lambda q, k, v: torch.einsum(
        "bhji,bhjd->bhid", (q @ k.mT / 9).softmax(-1), v
    ),
    "scaled mask": lambda q, k, v: ((q @ k.mT + q) * 0.2).softmax(-1) @ v,
    "mild fill": lambda q, k, v: (q @ k.mT * 0.2).masked_fill(future(q), -1).softmax(-1) @ v,
    "dropped key": lambda q, k, v: (q @ k.mT * 0.2).softmax(-1)[..., :-1] @ v[:, :, 1:],
    "squared": lambda q, k, v: (q @ k.mT * 0.1).square().softmax(-1) @ v,
    "changed query": changed_query,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_as_eager(name):
    inputs = random_qkv(2, 16, 16, 16, 16, 16)
    report = explain(NEAR_MISSES[name], *inputs)
    assert error(report, NEAR_MISSES[name], *inputs) < 2 * numerics.MODEL_DTYPE
    assert "marked" not in str(report.graphs)


@pytest.mark.parametrize("settings", [{}, {"skip_layers": "*"}], ids=["fused", "left alone"])
def test_k_that_is_permuted_otherwise_is_taken_as_it_is(settings):
    def program(q, k, v):
        q, k, v = (x.permute(0, 2, 1, 3) for x in (q, k, v))
        return (q @ k.transpose(1, 3) / 5).softmax(-1) @ v

    inputs = random_qkv(2, 16, 16, 16, 16, 16)
    report = explain(program, *inputs, strict=True, **settings)
    assert error(report, program, *inputs) < 2 * numerics.MODEL_DTYPE


def test_weights_that_are_returned_keep_the_original_ops():
    def program(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    (site,) = explain(program, *random_qkv()).sites
    assert (site.fused, site.reason) == (False, "the attention weights or logits are used too")


def ramp(like, slope, dtype=torch.float32):
    keys = like.shape[2]
    return torch.arange(1 - keys, 1, device=like.device).to(dtype) * slope


def alibi(like):
    return ramp(like, 1 / 2 ** torch.arange(1.0, 5, device=like.device).view(4, 1, 1))


def filled(logits, q):
    """As under left padding, the first rows see no key, and so average all."""
    hidden = future(q) | (torch.arange(q.shape[2], device=q.device) < 3)
    return logits.masked_fill(hidden, torch.finfo(torch.float16).min)


# The bias makes the logits fp32, where fp16's lowest number absorbs nothing.
BESIDE_A_BIAS = {
    "alibi": (lambda x, q: filled(x + alibi(q), q), True),
    "subtracted": (lambda x, q: filled(x - ramp(q, -0.25), q), True),
    "added to the fill": (lambda x, q: filled(x.float(), q) + alibi(q), False),
    "as low as the fill": (lambda x, q: filled(x + (ramp(q, 0.01) - 65504), q), False),
    "subtracted down to it": (lambda x, q: filled(x - (ramp(q, 0.01) + 65504), q), False),
    "two that add up to it": (lambda x, q: filled(x + (y := ramp(q, 0.01) - 32752) + y, q), False),
    "a reciprocal around zero": (lambda x, q: filled(x + 1 / (ramp(q, 1) + 4.5), q), False),
    "integers that wrap": (lambda x, q: filled(x + ramp(q, 9, torch.int8).float(), q), False),
    "from an input": (lambda x, q: filled(x + q[:, :, None, :, 0].float(), q), False),
}


@pytest.mark.parametrize("name", BESIDE_A_BIAS)
def test_a_small_fill_needs_a_bias_that_is_proven_to_lie_above_it(name):
    masked, fuses = BESIDE_A_BIAS[name]

    def program(q, k, v):
        return masked(q @ k.mT * 0.2, q).softmax(-1).to(v.dtype) @ v

    inputs = random_qkv(dtype=torch.float16)
    report = explain(program, *inputs)
    assert [site.fused for site in report.sites] == [True] * fuses
    assert ["need a lower value" in x.reason for x in report.unmatched] == [True] * (not fuses)
    if name != "integers that wrap":  # which they do not in stock Inductor's GPU kernels
        assert error(report, program, *inputs) < numerics.MODEL_DTYPE


def test_mpt_in_fp16_with_left_padding():
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 96, "n_heads": 3, "n_layers": 1, "vocab_size": 64}
    config = transformers.MptConfig(initializer_range=0.1, **sizes)
    model = transformers.MptModel(config).to(DEVICE, torch.float16).eval()
    tokens = torch.randint(64, (2, 40), device=DEVICE)
    mask = (torch.arange(40) >= torch.tensor([[0], [7]])).to(DEVICE, torch.int64)

    def run(tokens, mask):
        return model(tokens, attention_mask=mask, use_cache=False)[0]

    report = explain(run, tokens, mask, strict=True)
    assert [(site.fused, site.mask) for site in report.sites] == [(True, "additive")]
    assert numerics.relative_error(report.output, run(tokens, mask)) < numerics.MODEL_DTYPE


def test_snapshot():
    def program(q, k, v):
        k, v = programs.repeat_kv(k, 2), programs.repeat_kv(v, 2)
        return programs.per_token(capped(q, k, v).transpose(1, 2).flatten(2))

    report = explain_on_cpu(program, *random_qkv(kv_heads=2, device="cpu"), target="sm90")
    assert_expected_inline(
        report.graphs[0],
        """\
in0: bf16[2,4,40,32]
in1: bf16[2,2,40,32]
in2: bf16[2,2,40,32]
t0: e4m3[2,4,40,32], f32[2,40,1] = fa_fused.attention(in0, in1, in2, scale=0.2, backend='triton', query_dtype=bf16, causal=True, output_quant='token scale_min=2.232142857142857e-15', emulate='sm90', softcap=2)
return view(t0[0]), t0[1]""",
    )
