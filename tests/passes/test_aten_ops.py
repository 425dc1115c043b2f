"""`FusionPass` sees no markers, only the aten ops. The GPU's are traced here on meta tensors."""

import pytest
import torch
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.fx.experimental.proxy_tensor import make_fx

import fa_fused
from fa_fused.graph.render import render
from support import numerics
from support.compiling import random_qkv
from support.programs import per_token, repeat_kv

aten = torch.ops.aten
OPS = {
    "cudnn": lambda q, k, v, causal, bias: aten._scaled_dot_product_cudnn_attention(
        q, k, v, bias, False, 0.0, causal, scale=0.3
    ),
    "efficient": lambda q, k, v, causal, bias: aten._scaled_dot_product_efficient_attention(
        q, k, v, bias, False, 0.0, causal, scale=0.3
    ),
    "flash": lambda q, k, v, causal, bias: aten._scaled_dot_product_flash_attention(
        q, k, v, 0.0, causal, scale=0.3
    ),
    "cpu": lambda q, k, v, causal, bias: aten._scaled_dot_product_flash_attention_for_cpu(
        q, k, v, 0.0, causal, attn_mask=bias, scale=0.3
    ),
}


def rewritten(program, inputs):
    """The CPU has no kernel for the GPU's ops, so the result only runs if they are gone."""
    module = make_fx(program, select_decomp_table(), tracing_mode="fake")(*inputs)
    view_to_reshape(module)
    fa_fused.FusionPass(target="sm90", fp8_attention="never")(module.graph)
    module.recompile()
    return module, render(module.graph)


@pytest.mark.parametrize("op", OPS)
def test_op_fuses_with_its_repeats_and_quant(op):
    def program(q, k, v):
        out = OPS[op](q, repeat_kv(k, 2), repeat_kv(v, 2), True, None)[0]
        return per_token(out.transpose(1, 2).flatten(2))

    inputs = random_qkv(kv_heads=2, device="cpu")
    module, text = rewritten(program, inputs)
    assert "fa_fused.attention(in0, in1, in2" in text and "output_quant='token" in text
    codes, scale = module(*inputs)
    expected = numerics.exact_attention(*inputs, causal=True, scale=0.3).transpose(1, 2).flatten(2)
    assert numerics.relative_error(codes.float() * scale, expected) < numerics.FP8_OUTPUT


@pytest.mark.parametrize(("offset", "is_proven"), [(0, True), (1, False)])
@pytest.mark.parametrize("op", ["cudnn", "efficient"])
def test_a_finite_fill_is_a_mask_only_if_no_row_is_empty(op, offset, is_proven):
    def bias():
        i = torch.arange(40)
        zero, hidden = (torch.full([], x, dtype=torch.bfloat16) for x in (0.0, -65536.0))
        return torch.where(i <= i[:, None] - offset, zero, hidden).expand(2, 4, 40, 40)

    inputs = random_qkv(device="cpu")
    module, text = rewritten(lambda *qkv: (OPS[op](*qkv, False, bias())[0],), inputs)
    assert ("summarize_mask" not in text) == is_proven
    expected = numerics.exact_attention(*inputs, bias(), scale=0.3)
    assert numerics.relative_error(module(*inputs)[0], expected) < numerics.MODEL_DTYPE


def test_bias_and_is_causal_together():
    bias = torch.randn(2, 4, 40, 40).bfloat16()
    bias[..., -1] = 60000  # it must hide nothing in the rows that do not see it
    inputs = *random_qkv(device="cpu"), bias
    module, _ = rewritten(lambda q, k, v, b: (OPS["efficient"](q, k, v, True, b)[0],), inputs)
    expected = numerics.exact_attention(*inputs, causal=True, scale=0.3)
    assert numerics.relative_error(module(*inputs)[0], expected) < numerics.MODEL_DTYPE


def test_a_bias_for_each_key_is_not_spread_over_all_queries(caplog):
    def program(q, k, v, bias):
        return (OPS["efficient"](q, k, v, True, bias.expand(2, 4, 256, 256))[0],)

    inputs = *random_qkv(q_len=256, device="cpu"), torch.randn(2, 4, 1, 256).bfloat16()
    _, text = rewritten(program, inputs)
    assert "fa_fused" not in text
    assert "S x S" in caplog.text


@pytest.mark.parametrize(
    ("program", "q_len", "reason"),
    [
        (lambda *qkv: OPS["flash"](*qkv, False, None)[0:7:6], 40, "other than its output"),
        (lambda *qkv: OPS["cudnn"](*qkv, False, None)[:2], 40, "does not ask for it"),
        (lambda *qkv: OPS["flash"](*qkv, True, None)[:1], 8, "aligns a causal mask"),
    ],
)
def test_op_is_left_alone(program, q_len, reason, caplog):
    _, text = rewritten(program, random_qkv(q_len=q_len, kv_len=40, device="cpu"))
    assert "fa_fused" not in text
    assert reason in caplog.text
