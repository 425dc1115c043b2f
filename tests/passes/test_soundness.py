"""Programs that differ from what a matcher knows in one detail still give what eager gives."""

import math
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import numerics, programs
from support.compiling import DEVICE, explain, explain_on_cpu, random_qkv
from support.custom_ops import halve_, softmax

sdpa = F.scaled_dot_product_attention
LARGEST = sys.maxsize


def check(program, *inputs, limit=numerics.MODEL_DTYPE, **settings):
    """Against eager in float32, which also shows any change to the inputs."""
    wide = [x.to(torch.float32 if x.is_floating_point() else x.dtype, copy=True) for x in inputs]
    report = explain(program, *inputs, strict=True, **settings)
    assert numerics.relative_error(report.output, program(*wide)) < limit
    for ours, eager in zip(inputs, wide, strict=True):
        assert torch.allclose(ours.to(eager.dtype), eager, rtol=0.02, atol=0.02)
    return report


def outcome(report):
    return [site.fused for site in report.sites], len(report.unmatched)


FUSED, UNMATCHED = ([True], 0), ([], 1)


def positions(q):
    steps = torch.arange(q.shape[2], device=q.device)
    return steps[:, None], steps


def future(q):
    i, j = positions(q)
    return j > i


def padding(q):
    return positions(q)[1] < torch.tensor([0, 5], device=q.device)[:, None, None, None]


def shaw(q, k, v):
    logits = torch.einsum("bhqd,qkd->bhqk", q, k[0, 0][None] * v[0, 0][:, None]) / 9
    logits += q @ k.mT / 5
    return logits.softmax(-1) @ v


def changed(change):
    def program(q, k, v):
        logits = q @ k.mT / 5
        change(logits)
        return logits.softmax(-1) @ v

    return program


def changed_constant(q, k, v):
    scale = torch.tensor(1.0, device=q.device)
    scale.mul_(0.2)
    return (q @ k.mT * scale).softmax(-1) @ v


def changed_operands(q, k, v):
    hidden = future(q)
    logits = (q @ k.mT / 5).masked_fill(hidden, -math.inf)
    q.mul_(2), k.zero_(), hidden.logical_not_()
    weights = logits.softmax(-1)
    v.add_(1)
    return weights @ v


def changed_weights(q, k, v):
    weights = (q @ k.mT / 5).softmax(-1)
    weights.flatten(2)[..., ::3] = 0
    return weights @ v


def by_logits(steps):
    return lambda q, k, v: steps(q @ k.mT / 5, q).softmax(-1) @ v


LOGITS = {
    "an operand that is changed in place": (shaw, FUSED),
    "a module that works in place": (changed(nn.Hardtanh(inplace=True)), UNMATCHED),
    "a custom op that works in place": (changed(halve_), UNMATCHED),
    "a change through a view": (changed(lambda s: s[:, 1].mul_(3)), UNMATCHED),
    "a change through an alias": (changed(lambda s: s.detach().mul_(3)), FUSED),
    "a change by out=": (changed(lambda s: torch.mul(s, 3, out=s)), FUSED),
    "a constant that is changed": (changed_constant, FUSED),
    "operands that are changed after use": (changed_operands, FUSED),
    "weights that are changed": (changed_weights, UNMATCHED),
    "masked softmax": (
        lambda q, k, v: torch.masked.softmax(q @ k.mT / 5, -1, mask=~future(q)) @ v,
        FUSED,
    ),
    "another function named softmax": (lambda q, k, v: softmax(q @ k.mT / 15, -1) @ v, ([], 0)),
    "a rounding division": (
        by_logits(lambda s, q: s.float().sign().div(2, rounding_mode="floor").to(q.dtype)),
        UNMATCHED,
    ),
    "alpha": (by_logits(lambda s, q: s.add(q[..., :24], alpha=3)), UNMATCHED),
    "a difference": (by_logits(lambda s, q: s - q[..., :24]), FUSED),
    "a reversed difference": (by_logits(lambda s, q: q[..., :24] - s), UNMATCHED),
    "the same bias twice": (by_logits(lambda s, q: s + (b := q[..., :24] / 2) + b), FUSED),
    "a computed scale": (by_logits(lambda s, q: s / torch.tensor(4.0).sqrt()), FUSED),
    "a scale for each head": (by_logits(lambda s, q: s * q[:, :, :1, :1]), UNMATCHED),
    "equal to zero": (by_logits(lambda s, q: s.masked_fill(future(q).float() == 0, -1e9)), FUSED),
    "expand_as": (by_logits(lambda s, q: s.masked_fill(future(q).expand_as(s), -1e9)), FUSED),
}


@pytest.mark.parametrize("name", LOGITS)
def test_logits(name):
    program, expected = LOGITS[name]
    assert outcome(check(program, *random_qkv(q_len=24), limit=0.012)) == expected


@pytest.mark.gpu
def test_a_triton_kernel_of_the_user_that_changes_the_logits():
    import triton
    import triton.language as tl

    @triton.jit
    def triple(x):
        at = x + tl.program_id(0) * 64 + tl.arange(0, 64)
        tl.store(at, tl.load(at) * 3)

    program = changed(lambda logits: triple[(logits.numel() // 64,)](logits))
    assert outcome(check(program, *random_qkv(q_len=24), limit=0.03)) == UNMATCHED


def fills(*steps):
    """Each step is a mask's function with its fill, or with None for a bias."""

    def masked(logits, q):
        for make, fill in steps:
            logits = logits + make(q) if fill is None else logits.masked_fill(make(q), fill)
        return logits

    return by_logits(masked)


def bias(q):
    return q[..., :24]


def padding_bias(q):
    return padding(q).to(q.dtype) * -1e30


# Left padding leaves the first rows with no ordinary key, and there the fills' order counts.
FILLS = {
    "-inf, then -1e9": fills((future, -math.inf), (padding, -1e9)),
    "-1e9, then -inf": fills((padding, -1e9), (future, -math.inf)),
    "-1e9, then -1e4": fills((future, -1e9), (padding, -1e4)),
    "-1e4, then lower": fills((future, -1e4), (padding, -1e35)),
    "one fill twice": fills((future, -1e9), (padding, -1e9)),
    "a bias, then -1e9": fills((bias, None), (future, -math.inf), (padding, -1e9)),
    "-1e9, then a bias": fills((future, -1e9), (padding, -1e9), (bias, None)),
    "a bias below the fill": fills((padding_bias, None), (future, -1e9)),
    "the same, after it": fills((future, -1e9), (padding_bias, None)),
    "a scale after a fill": by_logits(lambda s, q: s.masked_fill(padding(q) | future(q), -1e9) / 2),
}


@pytest.mark.parametrize("name", FILLS)
def test_fills(name):
    assert outcome(check(FILLS[name], *random_qkv(q_len=24))) == FUSED


def test_a_fill_that_a_bias_would_show_through_is_declined():
    def program(q, k, v):
        logits = (q.float() @ k.float().mT / 5).masked_fill(padding(q) | future(q), -1e4)
        return (logits + bias(q)).softmax(-1).to(v.dtype) @ v

    assert outcome(check(program, *random_qkv(q_len=24))) == UNMATCHED


@pytest.mark.parametrize(("kind", "size"), [(torch.bfloat16, 1), (torch.float16, 1e5)])
def test_q_and_k_keep_their_precision(kind, size):
    def program(q, k, v):
        return (q @ k.mT / size).softmax(-1).to(v.dtype) @ v

    q, k, v = random_qkv(q_len=24, dtype=torch.float32)
    report = check(program, q * size / 5, k + 100, v.to(kind))
    assert outcome(report) == UNMATCHED
    assert "differ in dtype" in report.unmatched[0].reason


def test_q_and_k_that_were_only_widened_fuse():
    def program(q, k, v):
        return (q.float() / 5 @ k.float().mT).softmax(-1).to(v.dtype) @ v

    assert outcome(check(program, *random_qkv())) == FUSED


# `at` holds each query's position, and `big` is [2 ** 63 - 1, 2 ** 62, -2 ** 63].
INTEGERS = {
    "a window without end": lambda i, j, at, big: j - at < LARGEST,
    "the same, inclusive": lambda i, j, at, big: (at - j <= LARGEST) & (j - at <= LARGEST),
    "a window without start": lambda i, j, at, big: (j - at > -LARGEST) & (j <= at),
    "a limit on the device": lambda i, j, at, big: j <= big[0],
    "a window on the device": lambda i, j, at, big: (j - at <= big[0]) & (j - at >= big[2]),
    "large terms that cancel": lambda i, j, at, big: j + big[1] <= at + (2**62 + 3),
    "a limit that wraps": lambda i, j, at, big: (j > at + big[0]) | (j == 0),
    "blocks": lambda i, j, at, big: j <= i // 8 * 8 + 7,
    "no limit": lambda i, j, at, big: (j <= LARGEST) & (i - j < LARGEST),
    "blocks without end": lambda i, j, at, big: (j - i // 8 < LARGEST) & (j + i // 8 >= i // 2),
    "int32 lengths": lambda i, j, at, big: j <= at.int() * 2**28 * 16 + 3,
}


# Inductor's code does not always wrap arithmetic on `arange`, so these graphs are interpreted.
CONSTANT_INTEGERS = {
    "a constant that wraps": lambda i, j, at, big: j + (LARGEST - 9) > i,
    "a product that wraps": lambda i, j, at, big: j - 30 <= i * 2**60,
    "int32 that wraps": lambda i, j, at, big: j.int() + (2**31 - 10) > i.int(),
    "a cast that wraps": lambda i, j, at, big: j <= (i + 2**32).int(),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", INTEGERS | CONSTANT_INTEGERS)
def test_integers(name, dynamic):
    seen = (INTEGERS | CONSTANT_INTEGERS)[name]
    device, run = (DEVICE, explain) if name in INTEGERS else ("cpu", explain_on_cpu)

    def program(q, k, v, at, big):
        return sdpa(q, k, v, seen(*positions(q), at, big).expand(q.shape[2], -1))

    q, k, v = random_qkv(q_len=24, device=device)
    at, big = positions(q)[0].clone(), torch.tensor([LARGEST, 2**62, -LARGEST - 1], device=device)
    plan = {"target": "sm90"} if device == "cpu" else {}
    report = run(program, q, k, v, at, big, dynamic=dynamic, strict=True, **plan)
    expected = numerics.exact_attention(q, k, v, seen(*positions(q), at, big))
    assert outcome(report) == FUSED
    assert numerics.relative_error(report.output, expected) < numerics.MODEL_DTYPE


@pytest.mark.parametrize("window", [5, LARGEST - 1])
def test_a_window_that_is_an_int_input_may_be_any_int(window):
    def program(q, k, v, window):
        i, j = positions(q)
        return sdpa(q, k, v, (j - i <= window) & (i - j <= window))

    inputs = random_qkv(q_len=24)
    report = explain(program, *inputs, window, dynamic=True, strict=True)
    assert report.sites[0].mask == "ranges"
    assert numerics.relative_error(report.output, program(*inputs, window)) < numerics.MODEL_DTYPE


def turned(x):
    return torch.cat([-x[..., 16:], x[..., :16]], -1)


def rope(x, cos, sin):
    return x * cos + turned(x) * sin


ROPES = {
    "as it is": (rope, "rope"),
    "a term twice": (lambda x, cos, sin: rope(x, cos, sin) + x * cos, None),
    "alpha": (lambda x, cos, sin: torch.add(x * cos, turned(x) * sin, alpha=2), None),
}


@pytest.mark.parametrize("name", ROPES)
def test_rope(name):
    rotate, prologue = ROPES[name]

    def program(q, k, v, cos, sin):
        return sdpa(rotate(q, cos, sin), rotate(k, cos, sin), v, scale=0.05)

    tables = torch.rand(2, 24, 32).to(DEVICE, torch.bfloat16)
    assert check(program, *random_qkv(q_len=24), *tables).sites[0].prologue == prologue


def test_heads_that_are_joined_from_two_inputs():
    def program(q, k, v, extra):
        return sdpa(torch.cat([extra, q], -1), torch.cat([extra, k], -1), v)

    assert outcome(check(program, *random_qkv(), random_qkv()[0])) == FUSED


CACHES = {
    "plain": (lambda buffer: buffer[0], "rope + cache write"),
    "expanded": (lambda buffer: buffer[0, :1].expand(2, -1, -1, -1), None),
    "overlapping": (lambda x: x.as_strided(x.shape[1:], (32, 64, 32, 1)), None),
    "at an offset": (lambda buffer: buffer[1], None),
}


@pytest.mark.parametrize("name", CACHES)
def test_a_write_that_is_not_in_place(name):
    view, prologue = CACHES[name]

    def program(q, k, v, cos, sin, keys, values, at):
        keys = view(keys).index_copy(2, at, rope(k, cos, sin))
        return sdpa(rope(q, cos, sin), keys, view(values).index_copy(2, at, v))

    tables = torch.rand(2, 24, 32).to(DEVICE, torch.bfloat16)
    caches = [torch.randn(2, 2, 4, 30, 32).to(DEVICE, torch.bfloat16) for _ in range(2)]
    at = torch.arange(24, device=DEVICE) + 6
    report = check(program, *random_qkv(q_len=24), *tables, *caches, at)
    assert report.sites[0].prologue == prologue


def test_new_values_that_come_from_the_cache_itself():
    def program(q, k, keys, values, cos, sin, at):
        keys = keys.index_copy(2, at, rope(k, cos, sin))
        return sdpa(rope(q, cos, sin), keys, values.index_copy(2, at, values[:, :, :24]))

    tables = torch.rand(2, 24, 32).to(DEVICE, torch.bfloat16)
    at = torch.arange(24, device=DEVICE) + 6
    report = check(program, *random_qkv(q_len=24)[:2], *random_qkv(q_len=30)[:2], *tables, at)
    assert report.sites[0].prologue == "rope"


PRODUCERS = {
    "silu": (lambda x: x / (1 + (-x).exp()), "silu"),
    "a narrow bump": (lambda x: F.silu(x) + 9 * (-((x - 0.25) * 200).square()).exp(), None),
    "a rounding division": (lambda x: x.div(1 + (-x).exp(), rounding_mode="trunc"), None),
}


@pytest.mark.parametrize("name", PRODUCERS)
def test_activations(name):
    activation, producer = PRODUCERS[name]

    def program(x):
        return programs.per_token(activation(x))

    x = (torch.randn(8, 64, device=DEVICE) * 8).round() / 4
    report = explain(program, x, quant_backend="triton")
    assert [quant.producer for quant in report.quants] == [producer]
    ours = programs.dequantized(*report.output)
    assert numerics.relative_error(ours, activation(x)) < numerics.FP8_OUTPUT


def test_an_elementwise_maximum_is_no_amax():
    def program(x, floor):
        scale = torch.max(x.abs(), floor) / 448
        return programs.to_fp8(x / scale).float() * scale

    x, floor = torch.randn(8, 64, device=DEVICE), torch.tensor(0.5, device=DEVICE)
    check(program, x, floor, limit=numerics.FP8_OUTPUT)
