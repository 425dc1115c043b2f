"""FP8 linears as users write them, and their products in float64."""

from unittest import mock

import torch
import torch.nn.functional as F

from support import programs
from support.compiling import DEVICE

FORMS = ("static", "tensor", "row", "block")


def scale_shape(form, rows, depth, block_rows=1):
    if form == "block":
        return -(-rows // block_rows), -(-depth // 128)
    return (rows if form == "row" else 1), 1


def random_codes(rows, depth, form, block_rows=1, dtype=programs.E4M3, device=DEVICE):
    """With scales that differ enough for a wrong one to show."""
    scale = 2 ** torch.empty(scale_shape(form, rows, depth, block_rows)).uniform_(-9, -6)
    codes = (torch.randn(rows, depth, device=device) * 40).to(dtype)
    return codes, scale.to(device)


def random_weight(width, depth, form, **options):
    codes, scale = random_codes(width, depth, form, 128, **options)
    return codes, scale * (8 / depth**0.5)


def exact(x, codes, scale_a, scale_b, bias=None, out_dtype=torch.float64, **_):
    """Takes what ``torch._scaled_mm`` does. Shares no code with `reference`."""

    def real(codes, scale):
        scale = torch.atleast_2d(scale).double()
        rows, columns = (torch.arange(size, device=codes.device) for size in codes.shape)
        indices = [
            index if count == len(index) else index // 128 if count > 1 else index * 0
            for index, count in zip((rows, columns), scale.shape, strict=True)
        ]
        return codes.double() * scale[indices[0][:, None], indices[1]]

    product = real(x, scale_a) @ real(codes, scale_b)
    return (product if bias is None else product + bias).to(out_dtype)


def eagerly(program, *arguments):
    """Not every torch has these products on a CPU."""
    with mock.patch("torch._scaled_mm", exact):
        return program(*arguments)


def operands(x, weight, form):
    """Quantizes ``x``, and lays everything out as cuBLAS wants it."""
    rows, (codes, scale) = x.flatten(0, -2), weight
    if form == "block":
        x, x_scale = programs.per_group(rows, 128)
        x = F.pad(x.view(torch.uint8), (0, 0, 0, -len(x) % 4)).view(programs.E4M3)
        x_scale = F.pad(x_scale, (0, 0, 0, len(x) - len(x_scale))).T.contiguous().T
    elif form == "static":
        x, x_scale = programs.static(rows, torch.full((1, 1), 0.02, device=x.device))
    else:
        x, x_scale = (programs.per_token if form == "row" else programs.per_tensor)(rows)
    return x, codes.T, x_scale, scale.T.reshape(()) if x_scale.ndim == 0 else scale.T


def linear(x, weight, form="row", bias=None, **options):
    product = torch._scaled_mm(*operands(x, weight, form), bias, out_dtype=x.dtype, **options)
    return product[: x.numel() // x.shape[-1]].unflatten(0, x.shape[:-1])
