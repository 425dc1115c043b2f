"""Attention that is not four-dimensional, or that lies inside torch's own modules."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import numerics, programs
from support.compiling import DEVICE, explain, random_qkv

sdpa = F.scaled_dot_product_attention


def future(q):
    positions = torch.arange(q.shape[-2], device=q.device)
    return positions[None] > positions[:, None]


def by_bmm(q, k, v):
    weights = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT * 0.2).softmax(-1)
    return torch.bmm(weights, v.flatten(0, 1)).view(q.shape)


def like_bloom(q, k, v):
    alibi = k[..., 0].flatten(0, 1)[:, None]
    logits = alibi.baddbmm(q.flatten(0, 1), k.flatten(0, 1).mT, beta=0.5, alpha=0.2)
    logits = logits.view(*q.shape[:3], -1).masked_fill(future(q), -math.inf)
    return torch.bmm(logits.softmax(-1).flatten(0, 1), v.flatten(0, 1)).view(q.shape)


def with_an_ignored_bias(q, k, v):
    q3, k3, v3 = (x.flatten(0, 1) for x in (q, k, v))
    unset = q3.new_full((1, 1, 1), math.nan)
    return (torch.baddbmm(unset, q3, k3.mT, beta=0, alpha=0.2).softmax(-1) @ v3).view(q.shape)


def grouped(q, k, v):
    q5, k, v = q.unflatten(1, (2, 2)), k[:, :2], v[:, :2]
    logits = torch.einsum("bkgid,bkjd->bkgij", q5, k).masked_fill(future(q), -math.inf) / 5
    return torch.einsum("bkgij,bkjd->bkgid", logits.softmax(-1), v).flatten(1, 2)


def tokens_first(q, k, v):
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    weights = (torch.einsum("bihd,bjhd->bhij", q, k) / 5).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", weights, v).transpose(1, 2)


def one_head_of_keys(q, k, v):
    return (q @ k[:, :1].mT / 5).softmax(-1) @ v[:, :1]


def as_sums_of_products(q, k, v):
    """How Inductor spells the matmuls of a decode step under coordinate descent tuning."""

    def product(a, b):
        return (a.float().unsqueeze(-1) * b.float().unsqueeze(1)).sum(dim=2).to(a.dtype)

    q3, k3, v3 = (x.flatten(0, 1) for x in (q, k, v))
    return product((product(q3, k3.mT) / 5).softmax(-1), v3).view(q.shape)


def sdpa_of_rank_3(q, k, v):
    return sdpa(*(x.flatten(0, 1) for x in (q, k, v)), ~future(q)).view(q.shape)


def sdpa_of_rank_5(q, k, v):
    q5, k5, v5 = (x.unflatten(1, (2, 2)) for x in (q, k, v))
    return sdpa(q5, k5, v5, k5[:, :, :1, None, :, 0]).flatten(1, 2)


PROGRAMS = {
    by_bmm: "none",
    like_bloom: "additive",
    with_an_ignored_bias: "none",
    grouped: "causal",
    tokens_first: "none",
    one_head_of_keys: "none",
    as_sums_of_products: "none",
    sdpa_of_rank_3: "causal",
    sdpa_of_rank_5: "additive",
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_it_fuses(program, dynamic):
    inputs = random_qkv(batch=3, q_len=24)
    report = explain(program, *inputs, dynamic=dynamic, strict=True)
    assert [(site.fused, site.mask) for site in report.sites] == [(True, PROGRAMS[program])]
    assert not report.unmatched
    assert "exp(" not in report.graphs[0]
    expected = program(*(x.float() for x in inputs))
    assert numerics.relative_error(report.output, expected) < numerics.MODEL_DTYPE


@pytest.mark.parametrize(("batch", "kv_heads"), [(4, 4), (2, 2), (3, 2), (1, 2)])
@pytest.mark.parametrize("logits_dtype", [torch.bfloat16, torch.float32])
def test_head_counts_that_are_quotients_of_dynamic_sizes(batch, kv_heads, logits_dtype):
    """A batch that equals the head count shares its symbol, and torch then divides by it."""

    def attention(q, k, v):
        group = q.shape[1] // k.shape[1]
        k, v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
        logits = q.to(logits_dtype) @ k.to(logits_dtype).mT / 5
        return torch.einsum("bhij,bhjd->bhid", logits.softmax(-1).to(v.dtype), v)

    inputs = random_qkv(batch=batch, kv_heads=kv_heads, q_len=24)
    report = explain(attention, *inputs, dynamic=True, strict=True)
    assert [site.fused for site in report.sites] == [True]
    assert numerics.relative_error(report.output, attention(*inputs)) < numerics.MODEL_DTYPE


def test_written_out_attention_beside_sdpa_of_rank_3_with_dynamic_sizes():
    def both(q, k, v):
        group = q.shape[1] // k.shape[1]
        k, v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
        weights = (q @ k.mT / 5).softmax(-1)
        first = weights.flatten(0, 1).bmm(v.flatten(0, 1))
        return sdpa(first, k.flatten(0, 1), v.flatten(0, 1))

    inputs = random_qkv(batch=3, kv_heads=2, q_len=24)
    report = explain(both, *inputs, dynamic=True, strict=True)
    assert [site.fused for site in report.sites] == [True, True]
    assert numerics.relative_error(report.output, both(*inputs)) < numerics.MODEL_DTYPE


@pytest.mark.parametrize("program", [by_bmm, like_bloom, sdpa_of_rank_3])
def test_heads_are_told_from_the_batch_so_that_a_quant_by_token_fuses(program):
    def quantized(*qkv):
        return programs.per_token(program(*qkv).transpose(1, 2).flatten(2))

    inputs = random_qkv()
    report = explain(quantized, *inputs, fp8_attention="never")
    assert report.sites[0].output_quant.granularity == "token"
    ours, eager = (programs.dequantized(*x) for x in (report.output, quantized(*inputs)))
    assert numerics.relative_error(ours, eager) < numerics.FP8_OUTPUT


@pytest.mark.parametrize(
    "program",
    [
        lambda q, k, v: sdpa(q[0, 0], k[0, 0], v[0, 0], is_causal=True),
        lambda q, k, v: sdpa(q[0], k[0], v[0], k[1, :, None, :, 0]),
        lambda q, k, v: sdpa(q[0], k[0, :2], v[0, :2], enable_gqa=True),
    ],
    ids=["rank 2", "a mask for each entry", "grouped"],
)
def test_sdpa_without_a_batch(program):
    inputs = random_qkv()
    report = explain(program, *inputs, strict=True)
    assert [site.fused for site in report.sites] == [True]
    assert numerics.relative_error(report.output, program(*inputs)) < numerics.MODEL_DTYPE


def masks(kind):
    padding = torch.arange(24, device=DEVICE) >= torch.tensor([[24], [17]], device=DEVICE)
    causal = nn.Transformer.generate_square_subsequent_mask(24, DEVICE, torch.bfloat16)
    return {
        "none": {},
        "padding": {"src_key_padding_mask": padding},
        "causal": {"mask": causal, "is_causal": True},
        "both": {"mask": causal.isinf(), "src_key_padding_mask": padding, "is_causal": False},
    }[kind]


@pytest.mark.parametrize(
    ("mask", "norm_first", "activation"),
    [("none", 0, "relu"), ("padding", 1, "gelu"), ("causal", 0, "gelu"), ("both", 1, "relu")],
)
def test_the_fast_path_of_transformer_encoder(mask, norm_first, activation):
    layer = nn.TransformerEncoderLayer(
        64, 2, 32, activation=activation, batch_first=True, norm_first=bool(norm_first)
    )
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)
    model = model.to(DEVICE, torch.bfloat16).eval()
    x, options = torch.randn(2, 24, 64).to(DEVICE, torch.bfloat16), masks(mask)
    report = explain(lambda x: model(x, **options), x, strict=True)
    assert [(site.layer[:8], site.fused) for site in report.sites] == [
        ("layers.0", True),
        ("layers.1", True),
    ]
    assert numerics.relative_error(report.output, model(x, **options)) < 3 * numerics.MODEL_DTYPE


def test_multihead_attention_whose_weights_are_dropped():
    model = nn.MultiheadAttention(64, 2).to(DEVICE, torch.bfloat16).eval()
    x, padding = torch.randn(24, 2, 64).to(DEVICE, torch.bfloat16), masks("padding")

    def program(x):
        return model(x, x, x, key_padding_mask=padding["src_key_padding_mask"])[0]

    report = explain(program, x, strict=True)
    assert [site.fused for site in report.sites] == [True]
    assert numerics.relative_error(report.output, program(x)) < numerics.MODEL_DTYPE
