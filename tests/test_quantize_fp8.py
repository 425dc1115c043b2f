"""The public `quantize_fp8`."""

import pytest
import torch
import torch.nn.functional as F

import fa_fused
from support import numerics
from support.compiling import DEVICE, explain
from support.programs import dequantized


@pytest.mark.parametrize(
    ("shape", "granularity", "scale_shape"),
    [
        ((2, 3, 256), "tensor", ()),
        ((2, 3, 256), "token", (2, 3, 1)),
        ((2, 3, 256), "group", (2, 3, 2)),
        ((17,), "token", (1,)),
        ((), "tensor", ()),
        ((0, 128), "tensor", ()),
        ((0, 128), "token", (0, 1)),
        ((0, 128), "group", (0, 1)),
        ((3, 0), "token", (3, 1)),
    ],
)
def test_shapes(shape, granularity, scale_shape):
    x = torch.randn(shape, device=DEVICE, requires_grad=True)
    codes, scales = fa_fused.quantize_fp8(x, granularity=granularity)
    assert (codes.shape, scales.shape, scales.dtype) == (shape, scale_shape, torch.float32)
    assert (scales > 0).all()
    if x.numel():
        assert numerics.relative_error(dequantized(codes, scales), x) < numerics.FP8_OUTPUT


def test_a_given_scale_e5m2_and_a_bound():
    x = torch.tensor([[3.0, -80000.0]], device=DEVICE)
    codes, scale = fa_fused.quantize_fp8(x, 0.5)
    assert (codes.float().tolist(), scale.item()) == ([[6, -448]], 0.5)
    codes, scale = fa_fused.quantize_fp8(x, scale_ub=57344, dtype=torch.float8_e5m2)
    assert (codes.float().tolist(), scale.item()) == ([[3, -57344]], 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.ones(4, dtype=torch.int32)}, "x must be torch.bfloat16 or"),
        ({"granularity": "row"}, "valid: tensor, token, group"),
        ({"backend": "fast"}, "valid: auto, triton, cuda"),
        ({"dtype": torch.int8}, "invalid dtype"),
        ({"granularity": "group"}, "group_size 128 does not divide the width, 17"),
        ({"scale": 0.0}, "scale must be positive"),
        ({"scale": torch.ones(3)}, r"scale must have shape \[1\]"),
        ({"scale": torch.ones(1, device="meta")}, "scale is on device meta"),
        ({"scale": 1.0, "granularity": "token"}, "for the whole tensor"),
        ({"scale_ub": -1.0}, "scale_ub must be positive"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        fa_fused.quantize_fp8(**{"x": torch.ones(3, 17)} | arguments)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_calls_take_their_producer_and_are_shared(dynamic):
    def program(x):
        normed = F.rms_norm(x, (64,))
        return [fa_fused.quantize_fp8(normed, granularity="token") for _ in range(2)]

    x = torch.randn(2, 5, 64, device=DEVICE).bfloat16()
    report = explain(program, x, dynamic=dynamic, strict=True)
    assert [(quant.producer, quant.shared) for quant in report.quants] == [("rms_norm", 2)]
    for ours, eager in zip(report.output, program(x), strict=True):
        assert numerics.relative_error(dequantized(*ours), dequantized(*eager)) < 0.01
    assert report.output[0][0].data_ptr() != report.output[1][0].data_ptr()
