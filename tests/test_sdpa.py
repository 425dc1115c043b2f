"""`fa_fused.scaled_dot_product_attention`, called eagerly, beside torch's function."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import fa_fused
from fa_fused import scaled_dot_product_attention as sdpa
from fa_kernels.attention import sdpa_op
from fa_kernels.runtime.target import NAMED_TARGETS, target_of
from support import numerics, planning
from support.compiling import DEVICE, random_qkv
from support.masks import mask_options

GPU = target_of(torch.device(DEVICE))
IS_8_BIT = GPU is not None and GPU.has_fp8
LIMIT = numerics.FP8_ATTENTION if IS_8_BIT else numerics.MODEL_DTYPE


def random(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def in_float64(*args, **options):
    wide = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    return F.scaled_dot_product_attention(*wide, **options)


@pytest.mark.parametrize("qk_format", ["fp8", "int8"])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kind", [None, "keys", "bool", "bias"])
def test_masks(kind, is_causal, qk_format):
    q, k, v = random_qkv(2, 2, 1, 300, 300, 64)
    mask = mask_options(kind, 300, 300)[1] if kind else None
    out = sdpa(q, k, v, mask, 0.0, is_causal, enable_gqa=True, qk_format=qk_format)
    assert numerics.relative_error(out, numerics.exact_attention(q, k, v, mask, is_causal)) < LIMIT


@pytest.mark.parametrize(
    ("q", "kv", "mask"),
    [
        ((), (), ()),
        ((3,), (3,), (3,)),
        ((2, 3, 4), (2, 3, 4), (3, 1)),
        ((2, 3, 4), (2, 3, 4), ()),
        ((2, 4), (1, 4), (2, 1)),
        ((2, 4), (), (4,)),
        ((1,), (2, 4), ()),
        ((), (1,), ()),
        ((2, 1), (2, 4), ()),
        ((2, 4), (2, 1), ()),
    ],
)
def test_any_rank_and_broadcasting(q, kv, mask):
    tensors = random(*q, 40, 64), random(*kv, 50, 64), random(*kv, 50, 48)
    mask = random(*mask, 40, 50) > -1
    out, lse = sdpa(*tensors, mask, scale=0.1, return_lse=True)
    assert numerics.relative_error(out, in_float64(*tensors, mask, scale=0.1)) < LIMIT
    logits = (tensors[0].double() @ tensors[1].double().mT * 0.1).masked_fill(~mask, -math.inf)
    assert numerics.relative_error(lse, logits.logsumexp(-1)) < 0.01


@pytest.mark.parametrize("kv_heads", [4, 2, 1])
def test_a_plain_call_runs_one_op(kv_heads):
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs):
            ops.append(op)
            return op(*args, **kwargs)

    ops, tensors = [], random_qkv(2, 4, kv_heads, 40, 50, 64)
    with Ops():
        sdpa(*tensors, enable_gqa=True)
    assert ops == [sdpa_op.SDPA]


@pytest.mark.parametrize("mask_shape", [(50,), (40, 1), ()])
def test_masks_that_broadcast_over_queries_or_keys(mask_shape):
    tensors, mask = random_qkv(2, 2, 2, 40, 50, 64), random(*mask_shape) > -1
    exact = numerics.exact_attention(*tensors, mask.expand(40, 50))
    assert (sdpa(*tensors, mask) - exact).norm() <= LIMIT * exact.norm()


def test_halves_of_the_keys_merge_by_their_log_sum_exp():
    q, k, v = random_qkv(1, 2, 2, 200, 400, 64)
    k[:, :, 200:] += 0.5  # each half loses another centre
    halves = [
        sdpa(q, *kv, return_lse=True) for kv in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
    ]
    outs, lses = map(torch.stack, zip(*halves, strict=True))
    merged = (outs * lses.softmax(0)[..., None]).sum(0)
    assert numerics.relative_error(merged, numerics.exact_attention(q, k, v)) < LIMIT


@pytest.mark.parametrize("qk_format", ["fp8", "int8"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_on_hopper_even_a_short_call_takes_the_8_bit_kernel(is_causal, qk_format):
    def planner(plan, *buffers):
        options = {"is_causal": is_causal, "scale": None, "returns_lse": False}
        return sdpa_op._plan(plan, *buffers, None, qk_format=qk_format, **options)

    plan, _ = planning.plan_of(planner, *random_qkv(dim=64), target=NAMED_TARGETS["sm90"])
    assert planning.kernel_names(plan)[-1] == "prefill.cu"
    wanted = torch.int8 if qk_format == "int8" else torch.float8_e4m3fn
    assert plan.steps[-1][0].constants["Code"] == wanted


@pytest.mark.parametrize("by_token", [False, True])
def test_the_output_has_the_querys_memory_order(by_token):
    q = random(2, 40, 4, 64).transpose(1, 2) if by_token else random(2, 4, 40, 64)
    assert sdpa(q, q, q).stride() == q.stride()


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (lambda x: x.float(), {}, "torch's own"),
        (lambda x: x[..., :20], {}, "torch's own"),
        (lambda x: x, {"scale": -0.2}, "torch's own"),
        (lambda x: x, {"dropout_p": 0.5}, "dropout is on"),
    ],
)
def test_what_no_kernel_takes_is_left_to_torch(change, options, reason, caplog):
    tensors, results = [change(x) for x in random_qkv(dim=64)], []
    for function in (sdpa, F.scaled_dot_product_attention):
        torch.manual_seed(1)
        results.append(function(*tensors, **options))
    torch.testing.assert_close(*results, atol=0, rtol=0, equal_nan=True)
    assert reason in caplog.text


def test_gradients_flow_even_in_place_of_torchs_function(monkeypatch, caplog):
    q, k, v = (x.requires_grad_() for x in random_qkv(dim=64))
    with torch.enable_grad():
        (expected,) = torch.autograd.grad(F.scaled_dot_product_attention(q, k, v).sum(), v)
        monkeypatch.setattr(F, "scaled_dot_product_attention", sdpa)
        torch.testing.assert_close(torch.autograd.grad(sdpa(q, k, v).sum(), v)[0], expected)
        with pytest.raises(ValueError, match="gradients are needed"):
            sdpa(q, k, v, return_lse=True)
    assert "no_grad" in caplog.text
    assert numerics.relative_error(sdpa(q, k, v), numerics.exact_attention(q, k, v)) < LIMIT


def test_autocast():
    q, k, v = random_qkv(dim=64)
    with torch.autocast(DEVICE, torch.bfloat16):
        out = sdpa(q.float(), k.float(), v)
    assert torch.equal(out, sdpa(q, k, v))


@pytest.mark.parametrize(("q_len", "kv_len"), [(0, 5), (5, 0)])
def test_empty_inputs(q_len, kv_len):
    kv = random(2, 4, kv_len, 64)
    out, lse = sdpa(random(2, 4, q_len, 64), kv, kv, return_lse=True)
    assert out.shape == (2, 4, q_len, 64) and (out == 0).all() and (lse == -math.inf).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"qk_format": "fp4"}, "invalid qk_format"),
        ({"k": random(2, 4, 24, 32)}, r"must be \[..., queries, d\]"),
        ({"v": random(2, 4, 23, 64)}, r"must be \[..., queries, d\]"),
        ({"k": random(2, 2, 24, 64), "v": random(2, 2, 24, 64)}, "pass enable_gqa=True"),
        ({"q": random(2, 7, 24, 64), "enable_gqa": True}, "7 query heads do not divide"),
        ({"v": random(2, 4, 24, 64).half()}, "must have one dtype"),
        ({"attn_mask": random(24, 25)}, "attn_mask must broadcast"),
        ({"attn_mask": random(24, 24).long()}, "attn_mask must be"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        sdpa(**dict.fromkeys("qkv", random(2, 4, 24, 64)) | change)


@pytest.mark.parametrize("backend", ["inductor", fa_fused.backend()], ids=["stock", "ours"])
def test_it_compiles_into_one_graph(backend):
    def program(q, k, v, mask):
        out, lse = sdpa(q, k, v, mask, is_causal=True, enable_gqa=True, return_lse=True)
        return out * 2, lse + 1

    compiled = torch.compile(program, backend=backend, fullgraph=True, dynamic=True)
    for length in (150, 210):
        inputs = *random_qkv(2, 4, 2, length, length, 64), random(2, 1, 1, length) > -9
        for ours, eager in zip(compiled(*inputs), program(*inputs), strict=True):
            assert numerics.relative_error(ours, eager) < LIMIT


@pytest.mark.gpu
def test_a_cuda_graph_replays_it():
    q, k, v = random_qkv(2, 4, 4, 300, 300, 64)
    mask, graph = mask_options("bool", 300, 300)[1].clone(), torch.cuda.CUDAGraph()
    sdpa(q, k, v, mask)
    with torch.cuda.graph(graph):
        out = sdpa(q, k, v, mask)
    k.normal_(), mask.logical_not_(), graph.replay()
    assert numerics.relative_error(out, numerics.exact_attention(q, k, v, mask)) < LIMIT
