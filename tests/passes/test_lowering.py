"""Quants outside attention: which are lowered, with which producer, and why others are not."""

import math

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import fa_fused
from support import numerics, programs
from support.compiling import DEVICE, PLAN, explain, explain_on_cpu
from support.programs import dequantized

QUANTS = {
    "static": lambda x: programs.static(x, 0.02),
    "tensor": programs.per_tensor,
    "token": programs.per_token,
    "group": programs.per_group,
}


def inputs(device=DEVICE):
    x, other = torch.randn(2, 3, 5, 64).bfloat16()
    return x.to(device), other.to(device), torch.randn(64).to(device, torch.bfloat16)


def llama_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def gemma_norm(x, weight):
    wide = x.float()
    return (wide / ((wide * wide).mean(2, True) + 0.1).sqrt() * (1 + weight.float())).to(x.dtype)


def new_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def checked(program, *arguments, limit=numerics.FP8_OUTPUT, **settings):
    """``program`` returns codes and scales, then any other tensors."""
    report, eager = explain(program, *arguments, strict=True, **settings), program(*arguments)
    ours, theirs = dequantized(*report.output[:2]), dequantized(*eager[:2])
    assert numerics.relative_error(ours, theirs) < limit
    for result, expected in zip(report.output[2:], eager[2:], strict=True):
        assert numerics.relative_error(result, expected) < numerics.MODEL_DTYPE
    return report.quants


@pytest.mark.parametrize("scheme", QUANTS)
@pytest.mark.parametrize("producer", [None, "add + rms_norm", "silu * x"])
def test_every_scheme(producer, scheme):
    def program(x, other, weight):
        total = x + other
        made = {None: x, "add + rms_norm": llama_norm(total, weight), "silu * x": F.silu(x) * other}
        return *QUANTS[scheme](made[producer]), total

    (quant,) = checked(program, *inputs())
    assert (quant.backend, quant.scheme.granularity, quant.producer) == ("cuda", scheme, producer)


SPELLINGS = {
    "llama": (lambda x, y, w: llama_norm(x, w), "rms_norm"),
    "gemma": (lambda x, y, w: gemma_norm(x + y, w), "add + rms_norm"),
    "torch": (lambda x, y, w: F.rms_norm(x, (64,), w), "rms_norm"),
    "no weight, fp32": (lambda x, y, w: F.rms_norm(x.float(), (64,)), "rms_norm"),
    "sigmoid": (lambda x, y, w: y * (x * x.sigmoid()), "silu * x"),
    "chunks": (lambda x, y, w: F.silu(x[..., :32]) * x[..., 32:], "silu * x"),
    "gelu": (lambda x, y, w: F.gelu(x) * y, "gelu * x"),
    "tanh": (lambda x, y, w: F.gelu(x, approximate="tanh") * y, "gelu_tanh * x"),
    "by hand": (lambda x, y, w: new_gelu(x.float()), "gelu_tanh"),
    "layer norm": (lambda x, y, w: F.layer_norm(x, (64,)), "layer_norm"),
    # Near misses, which Inductor fuses with the quant itself.
    "quick gelu": (lambda x, y, w: x * (1.702 * x).sigmoid() * y, None),
    "clamped gate": (lambda x, y, w: F.silu(x.clamp(max=1)) * y, None),
    "broadcast gate": (lambda x, y, w: F.silu(x) * w, None),
    "norm over tokens": (lambda x, y, w: x * (x.pow(2).mean(1, True) + 1e-6).rsqrt(), None),
    "norm of another": (lambda x, y, w: x * (y.pow(2).mean(-1, True) + 1e-6).rsqrt(), None),
    "weight by token": (lambda x, y, w: F.rms_norm(x, (64,)) * w[:5, None], None),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_producers(name):
    produce, producer = SPELLINGS[name]
    (quant,) = checked(lambda *tensors: programs.per_token(produce(*tensors)), *inputs())
    assert (quant.producer, quant.backend) == (producer, "cuda" if producer else "inductor")
    assert producer or "Inductor fuses it with the" in quant.reason


def test_a_norm_that_has_another_use_stays_with_inductor():
    def program(x, _, weight):
        normed = llama_norm(x, weight)
        return *programs.per_token(normed), normed

    assert checked(program, *inputs())[0].backend == "inductor"


def test_a_scale_that_comes_from_the_residual():
    def program(x, other, weight):
        total = x + other
        return programs.static(llama_norm(total, weight), total[0, 0, 0].float().abs() + 0.02)

    (quant,) = checked(program, *inputs())
    assert "computed from one of its results" in quant.reason


def test_codes_that_are_dequantized_at_once_stay_with_inductor():
    (quant,) = checked(lambda x: (dequantized(*programs.per_token(x)), 1.0), inputs()[0])
    assert quant.reason == "Inductor fuses it with what uses its codes"


@pytest.mark.parametrize("backend", ["triton", "cuda", "inductor"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_setting_forces_a_backend(backend, dynamic):
    def program(x):
        return programs.per_token(x.relu().transpose(0, 1))

    x = inputs()[0]
    report = fa_fused.explain(program, quant_backend=backend, dynamic=dynamic, **PLAN)(x)
    assert report.quants[0].backend == backend
    assert report.output[0].stride() == program(x)[0].stride()
    error = numerics.relative_error(dequantized(*report.output), dequantized(*program(x)))
    assert error < numerics.FP8_OUTPUT


def test_a_backend_that_cannot_serve(caplog):
    settings = {"quant_backend": "cuda", "target": "sm80"}
    (quant,) = explain(programs.per_token, inputs()[0], **settings).quants
    assert quant.backend == "inductor"
    assert "the cuda backend cannot serve: sm80 has no FP8" in caplog.text
    with pytest.raises(Exception, match="cannot serve"):
        explain(programs.per_token, inputs()[0], strict=True, **settings)


def test_quants_that_differ_are_not_shared():
    def program(x):
        return *programs.static(x, 0.02), programs.static(x, 0.04)[0].T, *programs.per_token(x)

    quants = checked(program, inputs()[0][0])
    assert [(quant.backend, quant.shared) for quant in quants] == [("cuda", 1)] * 3


def test_the_quant_after_attention_that_is_left_alone_stays_too():
    def program(x):
        return programs.per_token(programs.attend(x, x, x))

    x = inputs()[0][None]
    assert explain(program, x, skip_layers="*", quant_backend="cuda").quants == []


def test_snapshot_of_a_shared_norm_and_a_gate():
    def program(x, other, weight):
        total = x + other
        normed = llama_norm(total, weight)
        twice = [programs.per_token(normed) for _ in range(2)]
        return total, *twice[0], twice[1][0], *programs.per_group(F.silu(x) * other)

    report = explain_on_cpu(program, *inputs("cpu"), target="sm90")
    assert_expected_inline(
        report.graphs[0],
        """\
in0: bf16[3,5,64]
in1: bf16[3,5,64]
in2: bf16[64]
t0: e4m3[15,64], f32[15,1], bf16[15,64] = fa_fused.quantize(view(in0), other=view(in1), weight=in2, scheme='token scale_min=2.232142857142857e-15', producer='rms_norm', eps=1e-05, backend='cuda', emulate='sm90')
t1: e4m3[3,5,64] = fa_fused.copy(view(t0[0]))
t2: e4m3[15,64], f32[15,4], f32[0] = fa_fused.quantize(view(in0), other=view(in1), scheme='group group_size=16', producer='silu', backend='cuda', emulate='sm90')
return view(t0[2]), view(t0[0]), view(t0[1]), t1, view(t2[0]), view(t2[1])""",
    )
    assert "token   2          cuda     add + rms_norm" in str(report)
