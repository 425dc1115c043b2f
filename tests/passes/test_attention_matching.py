"""Spellings of attention itself: repeats, scales, FP8 caches, and what is left alone."""

import pytest
import torch
import torch.nn.functional as F

from support import numerics, programs
from support.compiling import DEVICE, explain, random_qkv
from support.programs import E4M3, attend, repeat_kv

sdpa = F.scaled_dot_product_attention


def kv_heads_read(report):
    """How many heads the K of the first attention node has."""
    seen = []

    def note(graph):
        nodes = [node for node in graph.nodes if "fa_fused.attention" in str(node.target)]
        seen.append(nodes[0].args[1].meta["val"].shape[1])

    with torch._inductor.config.patch(post_grad_custom_post_pass=note):
        return report(), int(seen[0])


REPEATS = {
    "expand": (lambda x: repeat_kv(x, 3), 2),
    "repeat_interleave": (lambda x: x.repeat_interleave(3, 1), 2),
    "before the transpose": (
        lambda x: x.transpose(1, 2).repeat_interleave(3, 2).transpose(1, 2),
        2,
    ),
    "then cast": (lambda x: repeat_kv(x.float(), 3).bfloat16(), 2),
    "one head expanded": (lambda x: x[:, :1].expand(-1, 6, -1, -1), 1),
    "repeat in a new dimension": (lambda x: x[:, :, None].repeat(1, 1, 3, 1, 1).flatten(1, 2), 2),
    "tiled in a new dimension": (lambda x: x[:, None].repeat(1, 3, 1, 1, 1).flatten(1, 2), 6),
    "tiled, which is not GQA": (lambda x: x.repeat(1, 3, 1, 1), 6),
    "tiled by expand": (lambda x: x[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2), 6),
    "tokens repeated, then split": (lambda x: x.repeat_interleave(3, 2).view(2, 6, -1, 32), 6),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", REPEATS)
def test_repeated_heads(name, dynamic):
    repeat, heads = REPEATS[name]

    def program(q, k, v):
        return sdpa(q, repeat(k), repeat(v), is_causal=True)

    inputs = random_qkv(heads=6, kv_heads=2)
    report, read = kv_heads_read(lambda: explain(program, *inputs, dynamic=dynamic))
    assert read == heads
    assert numerics.relative_error(report.output, program(*inputs)) < numerics.MODEL_DTYPE


def test_k_and_v_repeated_differently_stay_repeated():
    def program(q, k, v):
        return sdpa(q, repeat_kv(k, 2), v.repeat(1, 2, 1, 1))

    inputs = random_qkv(kv_heads=2)
    report, read = kv_heads_read(lambda: explain(program, *inputs))
    assert read == 4
    assert numerics.relative_error(report.output, program(*inputs)) < numerics.MODEL_DTYPE


SCALES = {
    "argument": lambda q, k, v: sdpa(q, k, v, scale=0.3),
    "multiply": lambda q, k, v: sdpa(q * 0.25, k, v, scale=1.0),
    "divide": lambda q, k, v: sdpa(q / 4, k, v, scale=1),
    "symbolic": lambda q, k, v: sdpa(q, k, v, scale=q.shape[-1] ** -0.5),
    "keywords": lambda q, k, v: sdpa(value=v, key=k, query=q, is_causal=True),
}


@pytest.mark.parametrize("name", SCALES)
def test_softmax_scale(name):
    inputs = random_qkv()
    report = explain(SCALES[name], *inputs, dynamic=True)
    assert [site.fused for site in report.sites] == [True]
    assert numerics.relative_error(report.output, SCALES[name](*inputs)) < numerics.MODEL_DTYPE


@pytest.mark.parametrize("token_major", [False, True])
def test_the_output_keeps_its_strides(token_major):
    def program(q, k, v):
        out = sdpa(q, k, v, is_causal=True)
        return out, (out + 1).as_strided((64, 7), (7, 1))

    inputs = random_qkv()
    if token_major:
        inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs]
    report = explain(program, *inputs)
    for ours, theirs in zip(report.output, program(*inputs), strict=True):
        assert ours.stride() == theirs.stride()
        assert numerics.relative_error(ours, theirs) < numerics.MODEL_DTYPE


def test_autocast():
    def program(q, k, v, bias):
        with torch.autocast(DEVICE, torch.bfloat16):
            return sdpa(q, k, v, bias)

    inputs = *random_qkv(dtype=torch.float32), torch.randn(40, 40, device=DEVICE)
    if DEVICE == "cpu":  # a GPU's own kernels give an empty row something else than zeros
        inputs[3][:9] = torch.finfo(torch.float32).min
    report = explain(program, *inputs)
    assert (report.sites[0].fused, report.output.dtype) == (True, torch.bfloat16)
    assert numerics.relative_error(report.output, program(*inputs)) < numerics.MODEL_DTYPE


def test_attention_before_and_after_a_cache_write():
    def program(q, k, v):
        before = attend(q, k, v)
        v[:, :, 5:] = 0
        return programs.static(before, 0.01), attend(q, k, v)

    q, k, v = random_qkv()
    ours, theirs = v.clone(), v.clone()
    report = explain(program, q, k, ours, fp8_attention="never")
    (codes, _), after = program(q, k, theirs)
    assert [site.fused for site in report.sites] == [True, True]
    assert torch.equal(ours, theirs)
    assert numerics.relative_error(report.output[0][0].float(), codes.float()) < numerics.FP8_OUTPUT
    assert numerics.relative_error(report.output[1], after) < numerics.MODEL_DTYPE


@pytest.mark.parametrize("fp8_attention", ["auto", "never"])
@pytest.mark.parametrize("q_len", [1, 40])
def test_fp8_cache(q_len, fp8_attention):
    def program(q, k, v, k_scale, v_scale):
        k, v = k.to(q.dtype) * k_scale, (v.float() * v_scale).to(q.dtype)
        return sdpa(q, repeat_kv(k, 2), repeat_kv(v, 2))

    q, k, v = random_qkv(kv_heads=2, q_len=q_len, kv_len=300)
    k_scale = torch.tensor([0.5, 0.25], device=DEVICE, dtype=q.dtype)[:, None, None]
    inputs = q, (k * 3).to(E4M3), (v * 8).to(E4M3), k_scale, torch.tensor(0.1, device=DEVICE)
    report = explain(program, *inputs, fp8_attention=fp8_attention)
    is_fp8 = q_len == 1 and fp8_attention == "auto"
    assert report.sites[0].query_dtype == (E4M3 if is_fp8 else q.dtype)
    assert ("k_scale" in report.graphs[0] or "mul(" not in report.graphs[0]) == (q_len == 1)
    limit = numerics.FP8_OUTPUT if is_fp8 else numerics.MODEL_DTYPE
    assert numerics.relative_error(report.output, program(*inputs)) < limit


LEFT_ALONE = {
    "ranks differ": (lambda q, k, v: sdpa(q[0], k[0, 0], v[0, 0]), "not all [batch"),
    "batch broadcast": (lambda q, k, v: sdpa(q, k[:1], v[:1]), "broadcast"),
    "no queries": (lambda q, k, v: sdpa(q[:, :, :0], k, v), "empty"),
    "fp32": (lambda q, k, v: sdpa(q.float(), k.float(), v.float()), "not torch.float32"),
    "head size 20": (lambda q, k, v: sdpa(q[..., :20], k[..., :20], v[..., :20]), "head size 20"),
    "negative scale": (lambda q, k, v: sdpa(q, k, v, scale=-0.1), "not positive"),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_left_alone(name):
    program, reason = LEFT_ALONE[name]
    inputs = random_qkv()
    report = explain(program, *inputs)
    (site,) = report.sites
    assert (site.fused, site.backend) == (False, None)
    assert reason in site.reason
    assert "fa_fused" not in report.graphs[0]
    torch.testing.assert_close(
        report.output, program(*inputs), atol=0.02, rtol=0.02, equal_nan=True
    )


def test_dropout_is_left_alone():
    q, k, v = random_qkv()
    report = explain(lambda *qkv: sdpa(*qkv, dropout_p=0.5), q, k, torch.ones_like(v))
    assert (report.sites[0].fused, report.sites[0].reason) == (
        False,
        "dropout is on; call model.eval()",
    )
    assert report.output.float().std() > 0.05
