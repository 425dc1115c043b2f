"""Which keys share a centre, and which centre they get."""

import math

import pytest
import torch

from fa_kernels.attention.numerics import key_group_slots
from fa_kernels.attention.reference import key_groups as reference
from fa_kernels.attention.reference.centres import key_centres
from fa_kernels.attention.spec import DenseInputs
from fa_kernels.attention.triton import key_groups
from support import numerics, planning, routes
from support.compiling import DEVICE, random_qkv
from support.programs import E4M3

in_both_modules = pytest.mark.parametrize("module", [reference, key_groups])


def grouped(module, bounds, mask, q_len, kv_len, causal=False):
    batch = max(len(x) for x in (bounds, mask) if x is not None)
    size = kv_len + 1 + 3 * key_group_slots(kv_len)
    groups = torch.zeros(batch, size, dtype=torch.int32, device=DEVICE)
    fill = module.group_keys if module is reference else planning.on_tensors(module.group_keys)
    fill(groups, bounds, mask, q_len, kv_len, causal)
    return groups


@in_both_modules
def test_format(module):
    # Two ranges that overlap, a lone key, two ranges that only touch, and an empty one.
    ranges = [[1, 3], [2, 5], [5, 6], [6, 8], [8, 99], [7, 2]]
    bounds = torch.tensor([ranges], dtype=torch.int32, device=DEVICE)
    groups = grouped(module, bounds, None, 6, 10)[0].tolist()
    assert groups[:11] == [0, 0, 0, 0, 0, 0, 1, 1, 2, 2, 3]
    assert groups[11:23] == [*(1, 2, 5), *(6, 6, 8), *(8, 8, 10), *(0, 0, 0)]


@pytest.mark.parametrize("kind", ["ranges", "keys", "bool", "-inf", "finfo.min"])
@pytest.mark.parametrize("mean_length", [3, 60], ids=["more groups than slots", "long groups"])
def test_triton_equals_reference_and_no_query_sees_two_groups(kind, mean_length, monkeypatch):
    monkeypatch.setattr(key_groups, "_CHUNK_KEYS", 8)
    monkeypatch.setattr(key_groups, "_MASK_ENTRIES", 2048)
    keys = torch.arange(200, device=DEVICE)
    ids = (torch.rand(2, 200, device=DEVICE) < 1 / mean_length).cumsum(1)
    bounds = torch.stack([torch.searchsorted(ids, ids, right=r) for r in (False, True)], 2).int()
    visible, mask = (ids[:, None] == ids[:, :, None])[:, None], None
    if kind == "keys":
        mask = (keys >= 30)[None, None, None]
        visible = visible & mask
    elif kind != "ranges":
        visible = visible & (torch.rand(2, 2, 200, 200, device=DEVICE) < 0.7)
        hiding = -math.inf if kind == "-inf" else torch.finfo(torch.bfloat16).min
        bounds, mask = (
            None,
            visible if kind == "bool" else torch.where(visible, 0, hiding).bfloat16(),
        )
    ours, expected = (grouped(m, bounds, mask, 200, 200, True) for m in (key_groups, reference))
    assert torch.equal(ours, expected)
    assert ours[:, 200].max() > 1
    visible, group = visible & (keys <= keys[:, None]), ours[:, None, None, :200]
    assert (group.where(visible, -1).amax(3) <= group.where(visible, 200).amin(3)).all()


def test_a_bias_that_rope_turns_keeps_the_mean_as_its_centre():
    q, k, v = random_qkv(1, 2, 2, 4096, dim=64, dtype=torch.float32)
    angles = torch.linspace(0, 2, 4096, device=DEVICE)
    k[..., :2] += 100 * torch.stack([angles.cos(), angles.sin()], 1)
    spec, used = routes.describe(q, k, v, causal=True), torch.ones_like(k[..., :1]).bool()
    centres = key_centres(spec, DenseInputs(q, k, v), k, used)
    torch.testing.assert_close(centres, k.mean(2, True))


def test_a_window_does_not_follow_a_bias_that_only_its_ends_have():
    q, k, v = random_qkv(1, 2, 2, 384, dim=64)
    keys = torch.arange(384, device=DEVICE)
    k[:, :, (keys < 40) | (keys >= 320)] += 30 * torch.randn_like(k[:, :, :1])
    bounds = torch.stack([keys - 59, keys + 1], 1).int()[None]
    exact = numerics.exact_attention(
        q, k, v, (keys >= bounds[0, :, :1]) & (keys < bounds[0, :, 1:])
    )
    for backend in ("reference", "triton"):
        out = routes.run(backend, q, k, v, bounds=bounds, query_dtype=E4M3).out
        # The mean lies 8 sigma from the middle keys, and the ends lie 30 sigma from them.
        assert numerics.relative_error(out[:, :, 100:320], exact[:, :, 100:320]) < 0.3
