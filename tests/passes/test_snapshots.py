"""Rewritten graphs in normal form, each checked numerically too.

They are planned on CPU tensors, so that they read the same on any machine.
To update them: EXPECTTEST_ACCEPT=1 pytest tests/passes/test_snapshots.py
"""

import torch
from expecttest import assert_expected_inline

from support import numerics, programs
from support.compiling import explain_on_cpu, random_qkv
from support.programs import attend, dequantized, repeat_kv


def snapshot(quantize, *extra, mask=lambda i, j, *_: j <= i, q_len=40, **settings):
    """A layer as transformers spells it: repeated K and V, and a mask made from positions."""

    def program(q, k, v, *extra):
        i, j = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
        return quantize(attend(q, repeat_kv(k, 2), repeat_kv(v, 2), mask(i, j, *extra)), *extra)

    inputs = *random_qkv(kv_heads=2, q_len=q_len, kv_len=40, device="cpu"), *extra
    report = explain_on_cpu(
        program, *inputs, **{"target": "sm90", "fp8_attention": "always"} | settings
    )
    (site,) = report.sites
    error = numerics.relative_error(dequantized(*report.output), dequantized(*program(*inputs)))
    assert error < (
        numerics.FP8_OUTPUT if site.query_dtype == torch.bfloat16 else numerics.FP8_BOTH
    )
    return f"{report.graphs[0]}\n# {site.reason or 'fully fused'}"


def by_token(x, *_):
    scale = (x.abs().amax(-1, keepdim=True) / 448).float()
    return programs.to_fp8(x.float() / scale), scale


SCALE = torch.tensor([0.01])


def test_static():
    graph = snapshot(programs.static, SCALE)
    assert_expected_inline(
        graph,
        """\
in0: bf16[2,4,40,32]
in1: bf16[2,2,40,32]
in2: bf16[2,2,40,32]
in3: f32[1]
t0: e4m3[2,4,40,32], f32[0] = fa_fused.attention(in0, in1, in2, out_scale=in3, scale=0.176777, backend='triton', query_dtype=e4m3, causal=True, output_quant='static', emulate='sm90')
return view(t0[0])
# fully fused""",
    )


def test_per_tensor():
    graph = snapshot(programs.per_tensor)
    assert_expected_inline(
        graph,
        """\
in0: bf16[2,4,40,32]
in1: bf16[2,2,40,32]
in2: bf16[2,2,40,32]
t0: e4m3[2,4,40,32], f32[] = fa_fused.attention(in0, in1, in2, scale=0.176777, backend='triton', query_dtype=e4m3, causal=True, output_quant='tensor', emulate='sm90')
return view(t0[0]), t0[1]
# fully fused""",
    )


def test_per_token():
    graph = snapshot(by_token)
    assert_expected_inline(
        graph,
        """\
in0: bf16[2,4,40,32]
in1: bf16[2,2,40,32]
in2: bf16[2,2,40,32]
t0: e4m3[2,4,40,32], f32[2,40,1] = fa_fused.attention(in0, in1, in2, scale=0.176777, backend='triton', query_dtype=e4m3, causal=True, output_quant='token scale_dtype=bfloat16', emulate='sm90')
return view(t0[0]), t0[1]
# fully fused""",
    )


def test_per_group():
    graph = snapshot(programs.per_group)
    assert_expected_inline(
        graph,
        """\
in0: bf16[2,4,40,32]
in1: bf16[2,2,40,32]
in2: bf16[2,2,40,32]
t0: e4m3[2,4,40,32], f32[2,40,8] = fa_fused.attention(in0, in1, in2, scale=0.176777, backend='triton', query_dtype=e4m3, causal=True, output_quant='group group_size=16', emulate='sm90')
return view(t0[0]), view(t0[1])
# fully fused""",
    )


def test_dynamic_shapes():
    graph = snapshot(by_token, dynamic=True)
    assert_expected_inline(
        graph,
        """\
in0: bf16[2,4,s0,32]
in1: bf16[2,2,s0,32]
in2: bf16[2,2,s0,32]
t0: e4m3[2,4,s0,32], f32[2,s0,1] = fa_fused.attention(in0, in1, in2, scale=0.176777, backend='triton', query_dtype=e4m3, causal=True, output_quant='token scale_dtype=bfloat16', emulate='sm90')
return view(t0[0]), t0[1]
# fully fused""",
    )


def test_int8_query():
    graph = snapshot(by_token, qk_format="int8")
    assert_expected_inline(
        graph,
        """\
in0: bf16[2,4,40,32]
in1: bf16[2,2,40,32]
in2: bf16[2,2,40,32]
t0: e4m3[2,4,40,32], f32[2,40,1] = fa_fused.attention(in0, in1, in2, scale=0.176777, backend='triton', query_dtype=int8, causal=True, output_quant='token scale_dtype=bfloat16', emulate='sm90')
return view(t0[0]), t0[1]
# fully fused""",
    )


def test_padding_is_summarised():
    padding = torch.arange(40) < torch.tensor([[40], [25]])
    graph = snapshot(by_token, padding, mask=lambda i, j, p: (j <= i) & p[:, None, None])
    assert_expected_inline(
        graph,
        """\
in0: bf16[2,4,40,32]
in1: bf16[2,2,40,32]
in2: bf16[2,2,40,32]
in3: bool[2,40]
t0: i32[10], bool[2,40] = fa_fused.summarize_mask(view(in3), 64, 128)
t1: i32[2,71] = fa_fused.group_keys(mask=view(in3), q_len=40, kv_len=40, causal=True)
t2: e4m3[2,4,40,32], f32[2,40,1] = fa_fused.attention(in0, in1, in2, mask=view(in3), tiles=t0[0], key_mask=t0[1], key_groups=t1, scale=0.176777, backend='triton', query_dtype=e4m3, causal=True, output_quant='token scale_dtype=bfloat16', emulate='sm90')
return view(t2[0]), t2[1]
# fully fused""",
    )


def test_decode_at_a_position_on_the_device():
    graph = snapshot(
        by_token, torch.tensor(20), mask=lambda i, j, at: j <= i + at, q_len=1, fp8_attention="auto"
    )
    assert_expected_inline(
        graph,
        """\
in0: bf16[2,4,1,32]
in1: bf16[2,2,40,32]
in2: bf16[2,2,40,32]
in3: i64[]
t0: i64[1,1,1,1] = clamp_min(view(in3), -1073741824)
t1: i64[1,1,1,1] = clamp_max(t0, 1073741824)
t2: i64[1,1,1,1] = add(t1, 1)
t3: i64[1,1,1,1] = minimum(2147483647, t2)
t4: i64[1,1,1,1] = maximum(t3, 0)
t5: i32[1,1,1,1] = cast(t4)
t6: i32[1,1,1,2] = cat([0, t5], 3)
t7: i64[1,1] = amin(0, [1, 2])
t8: i32[1,1] = cast(t7)
t9: i64[1,1] = amax(t4, [1, 2])
t10: i32[1,1] = cast(t9)
t11: i32[1,2] = cat([t8, t10], 1)
t12: e4m3[2,4,1,32], f32[2,1,1] = fa_fused.attention(in0, in1, in2, bounds=view(t6), span=t11, scale=0.176777, backend='triton', query_dtype=bf16, output_quant='token scale_dtype=bfloat16', emulate='sm90')
return view(t12[0]), t12[1]
# an 8-bit query would not be faster: decode is bound by reading its 16-bit K and V (fp8_attention='always' forces one)""",
    )


def test_dtype_restored_for_a_backend_without_fp8():
    graph = snapshot(by_token, attention_backend="cudnn")
    assert_expected_inline(
        graph,
        """\
in0: bf16[2,4,40,32]
in1: bf16[2,2,40,32]
in2: bf16[2,2,40,32]
t0: e4m3[2,4,40,32], f32[2,40,1] = fa_fused.attention(in0, in1, in2, scale=0.176777, backend='cudnn', query_dtype=bf16, causal=True, output_quant='token scale_dtype=bfloat16', emulate='sm90')
return view(t0[0]), t0[1]
# the query is back in the model dtype: torch's kernels take no 8-bit operands""",
    )


def test_left_alone():
    graph = snapshot(programs.static, SCALE, mask=lambda *_: None, target=None)
    assert_expected_inline(
        graph,
        """\
in0: bf16[2,4,40,32]
in1: bf16[2,2,40,32]
in2: bf16[2,2,40,32]
t0: bf16[2,4,40,32], f32[2,4,40] = _scaled_dot_product_flash_attention_for_cpu(in0, view(in1), view(in2))
t1: f32[2,40,128] = cast(view(t0[0]))
in3: f32[1]
t2: f32[2,40,128] = div(t1, in3)
t3: f32[2,40,128] = clamp_min(t2, -448)
t4: f32[2,40,128] = clamp_max(t3, 448)
t5: e4m3[2,40,128] = cast(t4)
return t5
# the tensors are not on an NVIDIA GPU""",
    )


def test_reference():
    graph = snapshot(by_token, attention_backend="reference", fp8_attention="auto", target=None)
    assert_expected_inline(
        graph,
        """\
in0: bf16[2,4,40,32]
in1: bf16[2,2,40,32]
in2: bf16[2,2,40,32]
t0: e4m3[2,4,40,32], f32[2,40,1] = fa_fused.attention(in0, in1, in2, scale=0.176777, backend='reference', query_dtype=e4m3, causal=True, output_quant='token scale_dtype=bfloat16')
return view(t0[0]), t0[1]
# fully fused""",
    )


def test_sm80():
    graph = snapshot(programs.static, SCALE, target="sm80")
    assert_expected_inline(
        graph,
        """\
in0: bf16[2,4,40,32]
in1: bf16[2,2,40,32]
in2: bf16[2,2,40,32]
t0: bf16[2,4,40,32], f32[0] = fa_fused.attention(in0, in1, in2, scale=0.176777, backend='flash', query_dtype=bf16, causal=True, heads_first=True, emulate='sm80')
t1: f32[2,40,128] = cast(view(t0[0]))
in3: f32[1]
t2: f32[2,40,128] = div(t1, in3)
t3: f32[2,40,128] = clamp_min(t2, -448)
t4: f32[2,40,128] = clamp_max(t3, 448)
t5: e4m3[2,40,128] = cast(t4)
return t5
# the output quant is not fused: sm80 has no FP8 instructions; the query is back in the model dtype: sm80 has no FP8 instructions""",
    )


def test_sm89():
    graph = snapshot(by_token, target="sm89")
    assert_expected_inline(
        graph,
        """\
in0: bf16[2,4,40,32]
in1: bf16[2,2,40,32]
in2: bf16[2,2,40,32]
t0: e4m3[2,4,40,32], f32[2,40,1] = fa_fused.attention(in0, in1, in2, scale=0.176777, backend='triton', query_dtype=e4m3, causal=True, output_quant='token scale_dtype=bfloat16', emulate='sm89')
return view(t0[0]), t0[1]
# fully fused""",
    )


def test_sm100():
    graph = snapshot(by_token, target="sm100")
    assert_expected_inline(
        graph,
        """\
in0: bf16[2,4,40,32]
in1: bf16[2,2,40,32]
in2: bf16[2,2,40,32]
t0: e4m3[2,4,40,32], f32[2,40,1] = fa_fused.attention(in0, in1, in2, scale=0.176777, backend='triton', query_dtype=e4m3, causal=True, output_quant='token scale_dtype=bfloat16', emulate='sm100')
return view(t0[0]), t0[1]
# fully fused""",
    )


def test_sm120():
    graph = snapshot(by_token, target="sm120")
    assert_expected_inline(
        graph,
        """\
in0: bf16[2,4,40,32]
in1: bf16[2,2,40,32]
in2: bf16[2,2,40,32]
t0: e4m3[2,4,40,32], f32[2,40,1] = fa_fused.attention(in0, in1, in2, scale=0.176777, backend='triton', query_dtype=e4m3, causal=True, output_quant='token scale_dtype=bfloat16', emulate='sm120')
return view(t0[0]), t0[1]
# fully fused""",
    )
