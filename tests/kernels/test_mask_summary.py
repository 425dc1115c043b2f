import math

import pytest
import torch

from fa_kernels.attention.mask import SUMMARIZE_MASK
from fa_kernels.attention.reference import mask as reference
from fa_kernels.attention.triton import mask_summary
from support import planning
from support.compiling import DEVICE


def summarize(module, mask, rows, keys):
    tiles, key_mask = (x.fill_(1) for x in SUMMARIZE_MASK(mask, rows, keys))
    fill = (
        module.summarize_mask if module is reference else planning.on_tensors(module.summarize_mask)
    )
    fill(tiles, key_mask, mask, rows, keys)
    return tiles, key_mask


def meaningful(tiles, key_tiles):
    """Each summary, without the unused end of its list."""
    rows = tiles.view(-1, 2 * key_tiles + 3).tolist()
    return [row[: key_tiles + 3 + row[key_tiles + 2]] for row in rows]


@pytest.mark.parametrize("module", [reference, mask_summary])
def test_format(module):
    # Six tiles: partly visible, hidden, visible, visible, hidden, and a short one that is visible.
    keys = torch.arange(5 * 16 + 3, device=DEVICE)
    mask = torch.isin(keys // 16, torch.tensor([2, 3, 5], device=DEVICE)) | (keys == 4)
    tiles, key_mask = summarize(module, mask[None, None, None], 64, 16)
    assert meaningful(tiles, 6) == [[2, 4, *(0, 1, 1, 2, 3, 3, 4), *(0, 2, 3, 5)]]
    assert torch.equal(key_mask[0], mask)


@pytest.mark.parametrize("kind", ["bool", "-inf", "finfo.min"])
@pytest.mark.parametrize("shape", [(2, 1, 1, 9000), (2, 3, 70, 1100)])
def test_triton_equals_reference(shape, kind):
    """Long enough for several strips, with runs of tiles that cross from one to the next."""
    batch, heads, q_len, kv_len = shape
    blocks = torch.rand(batch, 1, 1, kv_len // 200 + 1, device=DEVICE) < 0.7
    mask = blocks.repeat_interleave(200, -1)[..., :kv_len].repeat(1, heads, q_len, 1)
    mask[0, -1, -1] = False
    if kind != "bool":
        mask = torch.where(mask, 0, -math.inf if kind == "-inf" else -65504).half()
    (tiles, key_mask), expected = (summarize(m, mask, 64, 64) for m in (mask_summary, reference))
    key_tiles = -(-kv_len // 64)
    assert meaningful(tiles, key_tiles) == meaningful(expected[0], key_tiles)
    assert torch.equal(key_mask, expected[1])
