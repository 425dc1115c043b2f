"""Attention's output times the sigmoid of a gate, which lies between the heads of Q."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from fa_fused.scaled_linear import ScaledLinear
from support import numerics, programs
from support.compiling import DEVICE, explain, explain_on_cpu
from support.programs import dequantized

QUANTS = {
    "static": lambda x: programs.static(x, 0.01),
    "tensor": programs.per_tensor,
    "token": programs.per_token,
    "group": programs.per_group,
}


def inputs(batch=2, tokens=24, dim=32, device=DEVICE):
    shapes = (batch, tokens, 4, 2 * dim), (batch, 4, 40, dim), (batch, 4, 40, dim)
    return [torch.randn(shape).to(device, torch.bfloat16) for shape in shapes]


def gated(combine=lambda out, gate: out * gate.sigmoid(), quant=programs.per_token, bmm=False):
    def program(projected, k, v):
        q, gate = projected.chunk(2, -1)
        q = q.transpose(1, 2)
        # Written out, attention has its heads first in memory.
        out = (q @ k.mT * 0.2).softmax(-1) @ v if bmm else F.scaled_dot_product_attention(q, k, v)
        return quant(combine(out.transpose(1, 2).flatten(2), gate.flatten(2)))

    return program


def check(program, *arguments, **settings):
    report = explain(program, *arguments, strict=True, **settings)
    eager = dequantized(*program(*arguments))
    assert numerics.relative_error(dequantized(*report.output), eager) < numerics.FP8_OUTPUT
    return report.quants[0]


@pytest.mark.parametrize("scheme", QUANTS)
def test_the_gate_joins_every_scheme(scheme):
    quant = check(gated(quant=QUANTS[scheme]), *inputs())
    assert (quant.backend, quant.producer) == ("cuda", "sigmoid * x")


@pytest.mark.parametrize(
    ("batch", "tokens", "dynamic"), [(1, 1, False), (3, 1, False), (1, 24, False), (2, 24, True)]
)
def test_other_sizes(batch, tokens, dynamic):
    arguments = inputs(batch, tokens)
    if dynamic:
        torch._dynamo.mark_dynamic(arguments[0], 1)
    assert check(gated(bmm=True), *arguments).producer == "sigmoid * x"


GATES = {
    "by hand": (lambda out, gate: 1 / (1 + (-gate).exp()) * out, "sigmoid * x"),
    "silu": (lambda out, gate: out * F.silu(gate), "silu * x"),
    "the other way round": (lambda out, gate: out.sigmoid() * gate, "sigmoid * x"),
    # Near misses, which Inductor fuses with the quant itself.
    "twice as large": (lambda out, gate: out * (2 * gate.sigmoid()), None),
    "negated": (lambda out, gate: out * (-gate).sigmoid(), None),
    "one for each token": (lambda out, gate: out * gate[..., :1].sigmoid(), None),
    "added": (lambda out, gate: out + gate.sigmoid(), None),
}


@pytest.mark.parametrize("name", GATES)
def test_gates(name):
    combine, producer = GATES[name]
    assert check(gated(combine), *inputs()).producer == producer


@pytest.mark.parametrize(
    ("dim", "quant"), [(24, programs.per_token), (48, lambda x: programs.per_group(x, 24))]
)
def test_a_gate_that_would_be_copied_stays_with_inductor(dim, quant):
    assert "not laid out in rows" in check(gated(quant=quant), *inputs(dim=dim)).reason
    forced = check(gated(quant=quant), *inputs(dim=dim), quant_backend="cuda")
    assert forced.producer == "sigmoid * x"


def test_qwen3_5():
    modeling = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    sizes = {"hidden_size": 128, "intermediate_size": 64, "head_dim": 64, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    layers = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    config = modeling.Qwen3_5TextConfig(initializer_range=0.05, **sizes, **heads, **layers)
    model = modeling.Qwen3_5TextModel(config).to(DEVICE, torch.bfloat16).eval()
    attention = model.layers[0].self_attn
    attention.o_proj = ScaledLinear.quantizing(attention.o_proj, "tensor")

    def run(tokens):
        return model(tokens, use_cache=False)[0]

    tokens = torch.randint(64, (2, 40), device=DEVICE)
    report = explain(run, tokens, strict=True)
    assert [(quant.backend, quant.producer) for quant in report.quants] == [("cuda", "sigmoid * x")]
    assert numerics.relative_error(report.output, run(tokens)) < numerics.FP8_OUTPUT


def test_snapshot():
    (graph,) = explain_on_cpu(gated(bmm=True), *inputs(device="cpu"), target="sm90").graphs
    assert_expected_inline(
        graph,
        """\
in0: bf16[2,24,4,64]
t0: bf16[2,24,4,32], bf16[2,24,4,32] = split(in0, 32, -1)
in1: bf16[2,4,40,32]
in2: bf16[2,4,40,32]
t1: bf16[2,4,24,32], f32[0] = fa_fused.attention(view(t0[0]), in1, in2, scale=0.2, backend='triton', query_dtype=bf16, heads_first=True, emulate='sm90')
t2: e4m3[48,128], f32[48,1], f32[0] = fa_fused.quantize(t0[1], other=view(t1[0]), scheme='token scale_min=2.232142857142857e-15', producer='sigmoid', backend='cuda', emulate='sm90')
return view(t2[0]), view(t2[1])""",
    )
