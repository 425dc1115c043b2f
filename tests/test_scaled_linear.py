"""`ScaledLinear` where ``_scaled_mm`` would refuse it."""

import pytest
import torch

from fa_fused import scaled_linear
from fa_fused.scaled_linear import E4M3, ScaledLinear
from support import numerics
from support.compiling import DEVICE


def linear_of(granularity, depth=512, width=256):
    by_block = -(-width // 128), -(-depth // 128)
    shape = {"group": by_block, "token": (width, 1)}.get(granularity, ())
    parts = torch.randn(width, depth).to(E4M3), torch.rand(shape) + 0.5, torch.randn(width)
    static = torch.tensor(0.01) if granularity == "static" else None
    linear = ScaledLinear(*parts, "tensor" if granularity == "static" else granularity, static)
    return linear.to(DEVICE, torch.bfloat16)


@pytest.mark.parametrize("granularity", ["static", "tensor", "token", "group"])
def test_without_fp8_it_gives_the_same_and_inductor_sees_no_fp8_op(granularity, monkeypatch):
    linear, x = linear_of(granularity), torch.randn(2, 5, 512, device=DEVICE).bfloat16()
    expected, graphs = linear(x), []
    monkeypatch.setattr(scaled_linear, "has_fp8", lambda device: False)
    monkeypatch.setattr(scaled_linear, "_HAS_BLOCK_GEMM", False)
    result = torch.compile(linear, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)(x)
    assert numerics.relative_error(result, expected) < numerics.MODEL_DTYPE
    assert "_scaled_mm" not in graphs[0].code and "e4m3" not in graphs[0].code


def test_the_op_that_hides_the_casts():
    x = torch.randn(4, 6, device=DEVICE).T
    torch.library.opcheck(torch.ops.fa_fused_fallback.through_fp8.default, (x,))


@pytest.mark.gpu
@pytest.mark.parametrize("refusal", ["sm80", "CUDA 12.8"])
def test_a_gpu_that_would_refuse_is_not_asked(refusal, monkeypatch):
    linear = linear_of("token" if refusal == "sm80" else "group")
    x = torch.randn(8, 512, device=DEVICE).bfloat16()
    expected = linear(x)
    if refusal == "sm80":
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (8, 0))
    else:
        monkeypatch.setattr(scaled_linear, "_HAS_BLOCK_GEMM", False)
    monkeypatch.setattr(scaled_linear, "scaled_mm", None)
    assert numerics.relative_error(linear(x), expected) < numerics.MODEL_DTYPE


@pytest.mark.parametrize("granularity", ["tensor", "token", "group"])
def test_any_size_and_no_rows(granularity):
    linear, x = linear_of(granularity, 200, 130), torch.randn(7, 200, device=DEVICE).bfloat16()
    expected = x.float() @ (linear.weight.float() * linear.by_element()).T + linear.bias
    assert numerics.relative_error(linear(x), expected) < numerics.FP8_OUTPUT
    assert linear(x[:0]).shape == (0, 130)
