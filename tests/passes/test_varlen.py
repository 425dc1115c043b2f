"""`varlen_attn` becomes one dense sequence with ranges."""

import inspect
import itertools
import math

import pytest
import torch
from expecttest import assert_expected_inline
from torch.nn.attention.varlen import AuxRequest, varlen_attn

import fa_fused
from support import numerics
from support.compiling import DEVICE, PLAN, explain, explain_on_cpu
from support.programs import dequantized, per_token

OP = torch.ops.torch_attn._varlen_attn.default
ALWAYS = {"fp8_attention": "always", "strict": True}
IS_NEW = "seqused_k" in inspect.signature(varlen_attn).parameters


def exact_varlen(q, k, v, cu_q, cu_k, max_q, max_k, causal=False, scale=None, window=None, *_):
    """Each sequence by itself, in float64. FlashAttention's lse of an empty row is +inf."""
    left, right = window or (-1, -1)
    right, scale = 0 if causal else right, scale or q.shape[2] ** -0.5
    out, lse = torch.zeros_like(q), q.new_full(q.shape[1::-1], math.inf, dtype=torch.float32)
    pairs = (itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in (cu_q, cu_k))
    for rows, keys in zip(*pairs, strict=True):
        qs, ks, vs = (x.transpose(0, 1).double() for x in (q[rows], k[keys], v[keys]))
        sees = q.new_ones(qs.shape[1], ks.shape[1], dtype=torch.bool)
        diagonal = ks.shape[1] - qs.shape[1]
        sees = sees.tril(diagonal + right) if right >= 0 else sees
        sees = sees.triu(diagonal - left) if left >= 0 else sees
        exact = numerics.exact_attention(qs[None], ks[None], vs[None], sees, scale=scale)
        out[rows] = exact[0].transpose(0, 1)
        logits = qs @ ks.repeat_interleave(len(qs) // len(ks), 0).mT * scale
        lse[:, rows] = logits.masked_fill(~sees, -math.inf).logsumexp(-1)
    return out, lse.masked_fill(lse == -math.inf, math.inf), torch.zeros(2, dtype=torch.uint64)


torch.library.register_kernel(OP, "cpu", exact_varlen)  # torch has none


def packed(q_lens, kv_lens=None, kv_heads=4, spare=0, device=DEVICE):
    cu_q = torch.tensor([0, *itertools.accumulate(q_lens)], dtype=torch.int32, device=device)
    cu_k = cu_q.new_tensor([0, *itertools.accumulate(kv_lens)]) if kv_lens else cu_q
    sizes = (cu_q, 4), (cu_k, kv_heads), (cu_k, kv_heads)
    qkv = [torch.randn(int(cu[-1]) + spare, n, 64).to(device, torch.bfloat16) for cu, n in sizes]
    return *qkv, cu_q, cu_k, max(q_lens), max(kv_lens or q_lens)


def assert_fused(report, layers=1):
    outcomes = [(site.fused, site.mask, site.query_dtype.itemsize) for site in report.sites]
    assert outcomes == [(True, "ranges", 1)] * layers
    assert "torch_attn" not in report.graphs[0] and not report.unmatched


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (20, 0), (3, 5), (7, -1), (-3, 2), (900, 0)])
@pytest.mark.parametrize(
    "lengths", [([130, 0, 1, 57, 200],), ([50, 0, 90, 30, 9], [170, 12, 20, 0, 9])], ids=str
)
def test_windows_line_up_with_each_sequences_last_key(lengths, window):
    def program(*inputs):
        return varlen_attn(*inputs, window_size=window, scale=0.1, return_aux=AuxRequest(lse=True))

    inputs = packed(*lengths)
    report = explain(program, *inputs, **ALWAYS)
    assert_fused(report)
    out, lse = report.output
    for expected in (exact_varlen(*inputs, False, 0.1, window), program(*inputs)):
        assert numerics.relative_error(out, expected[0]) < numerics.FP8_ATTENTION
        is_seen = expected[1].isfinite()
        assert torch.equal(lse == math.inf, ~is_seen)
        assert numerics.relative_error(lse[is_seen], expected[1][is_seen]) < numerics.FP8_OUTPUT


def test_is_causal_closes_a_window_on_the_right_and_gqa_is_read():
    def program(*inputs):
        return OP(*inputs, True, None, [9, 30])[0]

    inputs = packed([70, 100], kv_heads=2)
    report = explain(program, *inputs, **ALWAYS)
    assert_fused(report)
    assert numerics.relative_error(report.output, program(*inputs)) < numerics.FP8_ATTENTION


def test_tokens_outside_all_sequences_may_hold_anything():
    q, k, v, cu, _, *longest = packed([11, 70, 100], spare=20)
    for x in (q, k, v):
        x[:11] = x[-20:] = math.nan

    def program(q, k, v, cu):
        return varlen_attn(q, k, v, cu[1:], cu[1:], *longest)

    report = explain(program, q, k, v, cu, **ALWAYS)
    assert_fused(report)
    expected = exact_varlen(q, k, v, cu[1:], cu[1:], *longest)[0][11:-20]
    assert numerics.relative_error(report.output[11:-20], expected) < numerics.FP8_ATTENTION


def causal_and_quant(*inputs):
    return per_token(varlen_attn(*inputs, window_size=(-1, 0)).flatten(1))


def test_one_graph_serves_all_lengths_and_counts():
    """Through Inductor's code on a CPU too."""
    compiled = torch.compile(
        causal_and_quant, backend=fa_fused.backend(**PLAN, **ALWAYS), dynamic=True
    )
    for index, lengths in enumerate(([50, 130, 7, 1], [300, 2], [3, 4, 7])):
        inputs = packed(lengths)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            result = dequantized(*compiled(*inputs))
        error = numerics.relative_error(result, dequantized(*causal_and_quant(*inputs)))
        assert numerics.MODEL_DTYPE < error < numerics.FP8_BOTH


def test_layers_share_their_ranges():
    def program(q, *others):
        return varlen_attn(varlen_attn(q, *others), *others)

    report = explain(program, *packed([70, 100]), **ALWAYS)
    assert_fused(report, layers=2)
    assert report.graphs[0].count("searchsorted") == 1


def test_rope_ahead_of_it_fuses():
    def program(q, k, v, cos, sin, *others):
        q, k = (x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin for x in (q, k))
        return varlen_attn(q, k, v, *others)

    q, k, v, *others = packed([70, 100])
    angles = torch.randn(170, 1, 32, device=DEVICE).repeat(1, 1, 2)
    inputs = q, k, v, angles.cos().bfloat16(), angles.sin().bfloat16(), *others
    report = explain(program, *inputs, **ALWAYS)
    assert [site.prologue for site in report.sites] == ["rope"]
    assert numerics.relative_error(report.output, program(*inputs)) < numerics.FP8_ATTENTION


def test_the_flash_op_behind_it_fuses_too():
    def program(*inputs):
        options = {"window_size_left": 12, "window_size_right": 4}
        return torch.ops.aten._flash_attention_forward(*inputs, 0.0, False, False, **options)[0]

    inputs = packed([70, 100])
    report = explain(program, *inputs, **ALWAYS)
    assert_fused(report)
    expected = exact_varlen(*inputs, window=(12, 4))[0]
    assert numerics.relative_error(report.output, expected) < numerics.FP8_ATTENTION


@pytest.mark.parametrize(
    ("lengths", "window", "settings", "reason"),
    [
        (([70, 100],), (-1, 0), {}, "neither the output nor the cache is FP8"),
        (([70, 100],), (-1, 0), {"fp8_attention": "never"}, "'never'"),
        (([7, 9],), (-1, 0), ALWAYS, "decode"),
        (([70, 100], [20, 30]), (5, -1), ALWAYS, "depends on max_k"),
    ],
)
def test_the_stock_op_stays_by_choice(lengths, window, settings, reason, caplog):
    def program(*inputs):
        return varlen_attn(*inputs, window_size=window)

    inputs = packed(*lengths)
    report = explain(program, *inputs, **{"strict": True} | settings)
    (site,) = report.sites
    assert not site.fused and reason in site.reason and not caplog.text
    assert torch.equal(report.output, program(*inputs))


@pytest.mark.skipif(not IS_NEW, reason="this torch has no seqused_k")
def test_an_argument_that_we_do_not_read_declines():
    inputs = packed([70, 100])
    used = inputs[3].new_tensor([5, 9])
    (site,) = explain(lambda *x: varlen_attn(*x, seqused_k=used), *inputs, **ALWAYS).sites
    assert not site.fused and "seqused_k" in site.reason


@pytest.mark.parametrize(("longest", "is_fused"), [(8192, True), (256, False)])
def test_auto_judges_the_gain_by_the_longest_sequence(longest, is_fused):
    qkv = torch.empty(3, 16384, 32, 128, dtype=torch.bfloat16, device="meta")
    cu = torch.empty(16384 // longest + 1, dtype=torch.int32, device="meta")
    report = fa_fused.explain(causal_and_quant, target="sm90")(*qkv, cu, cu, longest, longest)
    (site,) = report.sites
    assert (site.fused, site.output_quant is not None) == (is_fused, is_fused)
    assert is_fused or "too short" in site.reason


def test_snapshot():
    inputs = packed([70, 100], device="cpu")
    report = explain_on_cpu(causal_and_quant, *inputs, target="sm90", **ALWAYS)
    expected = dequantized(*causal_and_quant(*inputs))
    assert numerics.relative_error(dequantized(*report.output), expected) < numerics.FP8_BOTH
    assert_expected_inline(
        report.graphs[0],
        """\
in0: bf16[170,4,64]
in1: bf16[170,4,64]
in2: bf16[170,4,64]
t0: i64[2] = iota(2, start=0, step=1)
t1: bool[2] = eq(t0, 0)
in3: i32[3]
t2: i32[170] = iota(170, start=0, step=1)
t3: i64[1,170,2] = searchsorted(in3, view(t2), right=True)
t4: i64[1,170,2] = clamp_min(t3, 1)
t5: i64[1,170,2] = minimum(t4, 2)
t6: i64[1,170,2] = sub(t5, 1)
t7: i32[1,170,2] = index(in3, [t6])
t8: i64[1,170,2] = cast(t7)
t9: bool[1,170,2] = eq(t3, t5)
t10: i32[1,170,2] = index(in3, [t5])
t11: i64[1,170,2] = cast(t10)
t12: i64[1,170,2] = sub(t11, t11)
t13: i64[1,170,2] = add(t12, view(t2))
t14: i64[1,170,2] = add(t13, 1)
t15: i64[1,170,2] = minimum(t11, t14)
t16: i64[1,170,2] = where(t9, t15, 0)
t17: bool[1,170,2] = lt(t8, t16)
t18: i64[1,170,2] = neg(t8)
t19: i64[1,170,2] = where(t1, t18, t16)
t20: i64[2] = where(t1, -2147483647, 0)
t21: i64[1,170,2] = where(t17, t19, t20)
t22: i64[1,170,2] = neg(t21)
t23: i64[1,170,2] = where(t1, t22, t21)
t24: i32[1,170,2] = cast(t23)
t25: i32[340] = inductor_force_stride_order(view(t24), [1])
t26: i64[1,2] = amax(t21, [1])
t27: i64[1,2] = neg(t26)
t28: i64[1,2] = where(t1, t27, t26)
t29: i32[1,2] = cast(t28)
t30: i32[1,225] = fa_fused.group_keys(view(t25), q_len=170, kv_len=170, causal=False)
t31: e4m3[1,4,170,64], f32[1,170,1] = fa_fused.attention(view(in0), view(in1), view(in2), bounds=view(t25), span=t29, key_groups=t30, scale=0.125, backend='cuda', query_dtype=e4m3, output_quant='token scale_min=2.232142857142857e-15', emulate='sm90', strict=True)
return view(t31[0]), view(t31[1])""",  # noqa: E501
    )
