"""A table of blocks: hidden ones are skipped, full ones are whole, and ranges cut the others."""

import math

import pytest
import torch

from fa_kernels.attention.selection import BACKENDS
from support import numerics, routes
from support.compiling import DEVICE, random_qkv
from support.programs import E4M3

backends = pytest.mark.parametrize(
    "backend", ["reference", pytest.param("cuda", marks=pytest.mark.hopper)]
)


def block_options(blocks, ranges, q_len, kv_len):
    """The options of a call, and the same as one plain mask."""
    keys = torch.arange(kv_len, device=DEVICE)
    states = blocks.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :q_len, :kv_len]
    cut = True if ranges is None else (keys >= ranges[..., :1]) & (keys < ranges[..., 1:])
    mask = (states == 2) | ((states == 1) & cut)
    seen = mask.any(1)
    hull = torch.stack([keys.where(seen, kv_len).amin(2), (keys + 1).where(seen, 0).amax(2)], 2)
    options = {"blocks": blocks, "block_bounds": ranges, "bounds": hull.int()}
    return options | {"key_mask": (states > 0).any(2).any(1)}, mask


@backends
@pytest.mark.parametrize("query_dtype", [E4M3, torch.int8], ids=["fp8", "int8"])
@pytest.mark.parametrize("has_ranges", [False, True])
@pytest.mark.parametrize(("q_len", "kv_len"), [(400, 600), (5, 4300)])
@pytest.mark.parametrize("leading", [(2, 4), (1, 1)])
def test_random_tables(backend, leading, q_len, kv_len, has_ranges, query_dtype):
    shape = *leading, -(-q_len // 128), -(-kv_len // 128)
    blocks = torch.randint(3, shape, device=DEVICE, dtype=torch.uint8)
    blocks[..., 0, -1] = 2  # full, though it lies outside the ranges and the keys end within it
    i = torch.arange(q_len, device=DEVICE)
    ranges = torch.stack([i - 100, i + 60], 1).int()[None] if has_ranges else None
    options, mask = block_options(blocks, ranges, q_len, kv_len)
    inputs = random_qkv(2, 4, 2, q_len, kv_len, 64)
    routes.check(backend, inputs, mask, query_dtype=query_dtype, **options)


@backends
@pytest.mark.parametrize("garbage", [math.nan, 1e30])
def test_blocks_that_no_row_lists_may_hold_anything(backend, garbage):
    blocks = torch.tensor([[[[2, 0, 1], [0, 0, 0]]]], device=DEVICE, dtype=torch.uint8)
    options, mask = block_options(blocks, None, 256, 384)
    q, k, v = random_qkv(1, 2, 2, 256, 384, 64)
    exact = numerics.exact_attention(q, k, v, mask)
    k[:, :, 128:256] = v[:, :, 128:256] = garbage
    out = routes.run(backend, q, k, v, query_dtype=E4M3, **options).out
    assert numerics.relative_error(out, exact) < numerics.FP8_ATTENTION
    assert (out[:, :, 128:] == 0).all()


@pytest.mark.parametrize("query_dtype", [None, E4M3])
def test_no_other_kernel_takes_a_table(query_dtype):
    blocks = torch.ones(1, 1, 1, 1, dtype=torch.uint8)
    spec = routes.describe(*random_qkv(dim=64), query_dtype=query_dtype, blocks=blocks)
    takers = {name for name, backend in BACKENDS.items() if not backend.beyond_kernels(spec)}
    assert takers == ({"cuda", "reference"} if query_dtype else {"reference"})
