"""The quant pass gives the same bytes and scales as `reference`."""

import math

import pytest
import torch

from fa_kernels.reference import quant as reference
from fa_kernels.scheme import QuantScheme
from fa_kernels.triton.attention import quantized_output
from support.compiling import DEVICE

DYNAMIC = ["tensor", "token", "group group_size=8"]


def by_triton(x, scheme, scale):
    """``x`` is ``[batch, tokens, heads, dim]``."""
    codes, scales = quantized_output(x.transpose(1, 2), scheme, scale)
    return codes.transpose(1, 2).flatten(2), scales


def by_reference(x, scheme, scale):
    return reference.quantize(x.flatten(2), scheme, scale)


def assert_same(x, scheme, scale=None):
    scheme = QuantScheme.parse(scheme)
    scale = None if scale is None else torch.tensor([scale], device=DEVICE)
    (codes, scales), expected = by_triton(x, scheme, scale), by_reference(x, scheme, scale)
    assert torch.equal(scales, expected[1])
    assert torch.equal(codes.view(torch.uint8), expected[0].view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("scheme", "scale"),
    [
        ("static", 0.3),
        ("static", 7.0),
        ("static inverse=True low=-100.0 high=240.0", 0.3),
        ("static dtype=float8_e5m2", 0.3),
        *((scheme, None) for scheme in DYNAMIC),
        ("token scale_dtype=bfloat16 scale_min=0.001 scale_max=2.0 scale_offset=1e-06", None),
    ],
)
def test_every_finite_value(scheme, scale, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=DEVICE).view(dtype)
    assert_same(values.nan_to_num(0, 0, 0).view(2, 64, 8, 64), scheme, scale)


@pytest.mark.parametrize("scheme", DYNAMIC)
def test_odd_sizes_and_strides(scheme):
    x = torch.randn(3, 5, 17, 24, device=DEVICE).bfloat16()
    assert_same(x, scheme)
    assert_same(x.transpose(1, 2)[:, 1:], scheme)


@pytest.mark.parametrize("quantize", [by_triton, by_reference])
class TestKnownAnswers:
    def test_rounding(self, quantize):
        x = [1.0625, 1.0625001, 400.2, 465, -1000, math.inf, -math.inf, math.nan]
        x, one = torch.tensor(x, device=DEVICE), torch.ones(1, device=DEVICE)
        codes = quantize(x.view(1, 1, 1, -1), QuantScheme("static"), one)[0].float().flatten()
        assert codes[:-1].tolist() == [1, 1.125, 416, 448, -448, 448, -448]
        assert codes[-1].isnan()

    @pytest.mark.parametrize("scheme", [*DYNAMIC, "token scale_dtype=float16"])
    @pytest.mark.parametrize("other_rows", [0.0, 3.0])
    def test_zero_amax(self, quantize, scheme, other_rows):
        x = torch.full((1, 3, 2, 8), other_rows, device=DEVICE)
        x[0, 1] = 0
        codes, scales = quantize(x, QuantScheme.parse(scheme), None)
        assert (codes[0, 1].float() == 0).all()
        assert (scales > 0).all() and scales.isfinite().all()

    def test_nan_reaches_its_own_scale_only(self, quantize):
        x = torch.ones(1, 2, 2, 8, device=DEVICE)
        x[0, 1, 0, 3] = math.nan
        assert quantize(x, QuantScheme("token"), None)[1].isnan().flatten().tolist() == [
            False,
            True,
        ]
