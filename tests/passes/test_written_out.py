"""Attention that is written out as matmul, softmax and matmul."""

import math

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from support import numerics, programs
from support.compiling import explain, explain_on_cpu, random_qkv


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
