"""The kernel for QK-norm, RoPE and cache writes, against `reference`."""

import pytest
import torch

from fa_kernels.heads_call import Rotation, Tables, Write
from fa_kernels.reference import heads as reference
from fa_kernels.triton import heads
from support import numerics
from support.compiling import DEVICE
from support.programs import E4M3

ROTATIONS = [
    Rotation(40),
    Rotation(40, compact=True, eps=0.5, weight_offset=1.0),
    Rotation(12, interleaved=True, eps=1e-6),
    Rotation(12, interleaved=True, compact=True),
]


@pytest.mark.parametrize("rotation", ROTATIONS, ids=str)
@pytest.mark.parametrize("place", ["same", "position", "slot"])
def test_against_reference(rotation, place):
    batch = 1 if place == "slot" else 2
    qkv = torch.randn(batch, 3, 15, 80, device=DEVICE).bfloat16().transpose(1, 2)
    tables = Tables(rotation, *torch.randn(2, batch, 1, 3, 80, device=DEVICE))
    weights = torch.randn(2, 80, device=DEVICE).bfloat16() if rotation.eps else (None, None)
    slots = torch.tensor([5, -1, 7 if place == "position" else 12], device=DEVICE)
    scale = torch.rand(3, device=DEVICE) + 0.1 if place == "slot" else None
    results = []
    for module in (heads, reference):
        q, k, v = qkv.split([9, 3, 3], 1)
        caches = torch.ones(2, 2, 3, 3 if place == "same" else 9, 80, device=DEVICE)
        out, caches = torch.zeros_like(q), caches.to(E4M3 if place == "slot" else q.dtype)
        module.write_heads(
            Write(q, out, "same", weight=weights[0]),
            Write(k, caches[0], place, scale, weights[1]),
            Write(v, caches[1], place, scale),
            slots,
            tables,
        )
        results.append((out, *caches.float()))
    for ours, expected in zip(*results, strict=True):
        assert numerics.relative_error(ours, expected) < 0.003
