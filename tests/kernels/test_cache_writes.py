"""The kernel for QK-norm, RoPE and cache writes, against `reference`."""

import pytest
import torch

from fa_kernels.kv_cache.reference import fp8_cache as reference_packing
from fa_kernels.kv_cache.reference import write as reference
from fa_kernels.kv_cache.spec import Rotation, Tables, Write
from fa_kernels.kv_cache.triton import centres
from fa_kernels.kv_cache.triton import fp8_cache as packing
from fa_kernels.kv_cache.triton import write as heads
from support import numerics, planning
from support.compiling import DEVICE
from support.programs import E4M3

ROTATIONS = [
    Rotation(40),
    Rotation(40, compact=True, eps=0.5, weight_offset=1.0),
    Rotation(12, interleaved=True, eps=1e-6),
    Rotation(12, interleaved=True, compact=True),
]


@pytest.mark.parametrize("rotation", ROTATIONS, ids=str)
@pytest.mark.parametrize("place", ["same", "position", "run", "slot"])
def test_against_reference(rotation, place):
    batch = 1 if place == "slot" else 2
    qkv = torch.randn(batch, 3, 15, 80, device=DEVICE).bfloat16().transpose(1, 2)
    tables = Tables(rotation, *torch.randn(2, batch, 1, 3, 80, device=DEVICE))
    weights = torch.randn(2, 80, device=DEVICE).bfloat16() if rotation.eps else (None, None)
    slots = torch.tensor([5, -1, 7 if place == "position" else 12], device=DEVICE)
    slots = slots[0] if place == "run" else slots
    scale = torch.rand(3, device=DEVICE) + 0.1 if place == "slot" else None
    results = []
    for write_heads in (planning.on_tensors(heads.write_heads), reference.write_heads):
        q, k, v = qkv.split([9, 3, 3], 1)
        caches = torch.ones(2, 2, 3, 3 if place == "same" else 9, 80, device=DEVICE)
        out, caches = torch.zeros_like(q), caches.to(E4M3 if place == "slot" else q.dtype)
        write_heads(
            Write(q, out, "same", weight=weights[0]),
            Write(k, caches[0], place, scale, weights[1]),
            Write(v, caches[1], place, scale),
            slots,
            tables,
        )
        results.append((out, *caches.float()))
    for ours, expected in zip(*results, strict=True):
        assert numerics.relative_error(ours, expected) < 0.003


@pytest.mark.parametrize(("start", "tokens"), [(0, 1), (4, 1), (0, 3), (None, 9)])
@pytest.mark.parametrize(
    ("dim", "rotation"),
    [(64, Rotation(32, eps=1e-6)), (256, Rotation(128, interleaved=True)), (96, None), (40, None)],
)
def test_packing_against_reference(dim, rotation, start, tokens):
    """Only a single token sets a centre, and at position 0 it frees the others."""
    k, v = (torch.randn(2, 2, tokens, 3, dim, device=DEVICE) + 1).bfloat16().transpose(2, 3)
    tables = rotation and Tables(rotation, *torch.randn(2, 2, 1, tokens, dim, device=DEVICE))
    place, slots = ("same", None) if start is None else ("run", torch.tensor(start, device=DEVICE))
    old_centre, results = torch.rand(2, 3, 3, dim, device=DEVICE) * 2, []
    old_centre[1, :, 1:] = 0
    by_triton = map(planning.on_tensors, (heads.write_heads, packing.unpack))
    for write_heads, unpack in (by_triton, (reference.write_heads, reference_packing.unpack_into)):
        codes = torch.zeros(2, 2, 3, 9, dim, device=DEVICE, dtype=torch.uint8)
        scales, centre = torch.zeros_like(codes[..., :1]).bfloat16(), old_centre.clone()
        stored = Write(k, codes[0], place, scales[0], centre=centre)
        write_heads(None, stored, Write(v, codes[1], place, scales[1]), slots, tables)
        in_use = {(0, 1): [1, 1], (4, 1): [3, 2]}.get((start, tokens), [3, 1])
        assert centre[:, 0].any(2).sum(1).tolist() == in_use
        assert torch.equal(centre[:, :, 0], old_centre[:, :, 0]) == ((start, tokens) != (0, 1))
        unpacked = torch.empty(codes.shape, device=DEVICE)
        unpack(unpacked[0], codes[0], scales[0], centre)
        unpack(unpacked[1], codes[1], scales[1], None)
        results.append((*unpacked, centre))
    for ours, expected in zip(*results, strict=True):
        assert numerics.relative_error(ours, expected) < 0.005
    assert torch.equal(results[0][1], results[1][1])
    assert (
        numerics.relative_error(unpacked[1].narrow(2, start or 0, tokens), v) < numerics.FP8_OUTPUT
    )


@pytest.mark.parametrize("tokens", [2, 3, 41])
@pytest.mark.parametrize("position", [None, 0, 7])
def test_centres_against_reference(tokens, position):
    """Each head has other centres set already, and some have keys far off at either end."""
    k = torch.randn(2, tokens, 8, 80, device=DEVICE).bfloat16().transpose(1, 2)
    k[0, ::2, :5] += 30
    k[1, :, -5:] -= 30
    k[0, 1, 0, 0], k[0, 1, -1, 1] = torch.nan, torch.inf
    is_set = torch.arange(8, device=DEVICE)[:, None] >> torch.arange(3, device=DEVICE) & 1
    ours = torch.randn(2, 8, 3, 80, device=DEVICE) * is_set[..., None]
    expected = ours.clone()
    position = None if position is None else torch.tensor(position, device=DEVICE)
    planning.run(centres.set_centres, k, ours, position)
    reference_packing.set_centres(k, expected, position)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
