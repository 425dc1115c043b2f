"""What each mask is proven to be, and that the result is right whatever was proven."""

import math

import pytest
import torch
import torch.nn.functional as F

from support import numerics
from support.compiling import DEVICE, explain, random_qkv

LOWEST = torch.finfo(torch.bfloat16).min


def additive(visible, fill=-math.inf):
    return torch.zeros_like(visible, dtype=torch.bfloat16).masked_fill(~visible, fill)


def ones(i, j):
    return torch.ones(i.shape[0], j.shape[0], dtype=torch.bool, device=i.device)


def same_sequence(i, j, positions):
    ids = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1)
    rows = torch.arange(ids.shape[0], device=i.device)[:, None, None, None]
    return (ids[rows, i] == ids[rows, j]) & (j <= i)


def padding(data):
    return data["padding"][:, None, None]


# i is a column of query positions, and j a row of key positions.
MASKS = {
    "causal": (lambda i, j, d: j <= i, "causal"),
    "causal, negated": (lambda i, j, d: ~(j > i), "causal"),
    "causal, by difference": (lambda i, j, d: i - j + 1 > 0, "causal"),
    "tril": (lambda i, j, d: ones(i, j).tril(), "causal"),
    "tril of floats": (lambda i, j, d: ones(i, j).float().tril() != 0, "causal"),
    "not triu": (lambda i, j, d: ~ones(i, j).triu(1), "causal"),
    "all true": (lambda i, j, d: ones(i, j), "none"),
    "window wider than the keys": (lambda i, j, d: (j <= i) & (j > i - 500), "causal"),
    "strictly causal": (lambda i, j, d: j < i, "ranges"),
    "one ahead": (lambda i, j, d: ones(i, j).tril(1), "ranges"),
    "anticausal": (lambda i, j, d: j >= i, "ranges"),
    "transposed causal": (lambda i, j, d: (j <= i).mT, "ranges"),
    "window": (lambda i, j, d: (j <= i) & (j > i - 7), "causal + ranges"),
    "window by De Morgan": (lambda i, j, d: ~((j > i) | (j <= i - 7)), "causal + ranges"),
    "band": (lambda i, j, d: (i - j).abs() <= 5, "ranges"),
    "offset on the device": (lambda i, j, d: j <= i + d["offset"], "ranges"),
    "lengths": (lambda i, j, d: j < d["lengths"][:, None, None, None], "ranges"),
    "chunks": (lambda i, j, d: (j <= i) & (j >= i // 16 * 16), "causal + ranges"),
    "twice the slope": (lambda i, j, d: j <= 2 * i, "ranges"),
    "unpacked positions": (lambda i, j, d: same_sequence(i, j, j[None].expand(2, -1)), "causal"),
    "packed positions": (lambda i, j, d: same_sequence(i, j, d["positions"]), "causal + ranges"),
    "padding": (lambda i, j, d: padding(d), "padding"),
    "causal and padding": (lambda i, j, d: (j <= i) & padding(d), "causal + padding"),
    "padded rows too": (lambda i, j, d: padding(d) & padding(d).mT, "ranges + padding"),
    "stride": (lambda i, j, d: (j <= i) & (j % 2 == 0), "causal + padding"),
    "half the slope": (lambda i, j, d: 2 * j <= i, "dense"),
    "outside a band": (lambda i, j, d: (i - j).abs() > 5, "dense"),
    "prefix or causal": (lambda i, j, d: (j <= i) | (j < 9), "ranges"),
    "prefix or window": (lambda i, j, d: (j <= i) & (j > i - 7) | (j < 9), "dense"),
    "prefix or causal, negated": (lambda i, j, d: ~((j > i) & (j >= d["offset"])), "ranges"),
    "either end, an empty row": (
        lambda i, j, d: additive((j < i) | (j < 2 * i - 9), LOWEST),
        "additive",
    ),
    "unsorted ids": (lambda i, j, d: d["ids"][i] == d["ids"][j], "dense"),
    "length by head": (lambda i, j, d: j <= d["ids"][:4, None, None] * 9 + i, "dense"),
    "causal with one hole": (lambda i, j, d: (j <= i) & ((i != 30) | (j != 3)), "causal + dense"),
    "wrapping int8": (lambda i, j, d: (j + d["offset"] + 110).to(torch.int8) <= i, "dense"),
    "input": (lambda i, j, d: d["dense"], "dense"),
    "input, transposed": (lambda i, j, d: d["dense"].mT, "dense"),
    "slice of a buffer": (lambda i, j, d: d["buffer"][3 : 3 + len(i), : len(j)], "dense"),
    "-inf": (lambda i, j, d: additive(j <= i), "causal"),
    "triu of -inf": (lambda i, j, d: (additive(~ones(i, j))).triu(1), "causal"),
    "sum of masks": (lambda i, j, d: additive(j <= i) + additive(padding(d)), "causal + padding"),
    "finfo.min": (lambda i, j, d: additive(j <= i, LOWEST), "causal"),
    "finfo.min, an empty row": (lambda i, j, d: additive(j < i, LOWEST), "additive"),
    "finfo.min, padding": (lambda i, j, d: additive((j <= i) & padding(d), LOWEST), "additive"),
    "a soft penalty": (lambda i, j, d: additive(j <= i, -2.0), "additive"),
    "alibi": (lambda i, j, d: additive(j <= i) + ((j - i) / 8).bfloat16(), "additive"),
}


def mask_data(length):
    data = {
        "offset": torch.tensor(-3),
        "lengths": torch.tensor([0, length - 11]),
        "positions": torch.arange(length).expand(2, -1) % torch.tensor([[13], [29]]),
        "padding": torch.arange(length) >= torch.tensor([[0], [17]]),
        "ids": torch.randint(3, (length,)),
        "dense": torch.rand(2, 1, length, length) < 0.3,
        "buffer": torch.rand(64, 64) < 0.5,
    }
    return {name: tensor.to(DEVICE) for name, tensor in data.items()}


def positions(q, k):
    i, j = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    return i[:, None], j


def check(make_mask, inputs, **settings):
    def program(q, k, v, data):
        return F.scaled_dot_product_attention(q, k, v, make_mask(*positions(q, k), data))

    data = mask_data(inputs[1].shape[2])
    report = explain(program, *inputs, data, **settings)
    expected = numerics.exact_attention(*inputs, make_mask(*positions(*inputs[:2]), data))
    assert numerics.relative_error(report.output, expected) < numerics.MODEL_DTYPE
    return report


@pytest.mark.parametrize("name", MASKS)
def test_mask(name):
    make_mask, structure = MASKS[name]
    report = check(make_mask, random_qkv())
    assert report.sites[0].mask == structure
    if "dense" not in structure and "additive" not in structure:
        assert "40,40]" not in report.graphs[0], "a proven mask is never built"


@pytest.mark.parametrize(
    "name",
    [
        *("tril", "window", "offset on the device", "unpacked positions", "packed positions"),
        *("causal and padding", "slice of a buffer", "finfo.min", "chunks", "lengths", "band"),
    ],
)
def test_mask_with_dynamic_shapes(name):
    make_mask, structure = MASKS[name]
    assert check(make_mask, random_qkv(), dynamic=True).sites[0].mask == structure


@pytest.mark.parametrize(
    ("q_len", "make_mask", "structure"),
    [
        (5, lambda i, j, d: j <= i, "causal"),
        (5, lambda i, j, d: j <= i + 35, "ranges"),
        (1, lambda i, j, d: j <= i + 39, "none"),
        (1, lambda i, j, d: j <= i, "causal"),
        (1, lambda i, j, d: j <= i + d["offset"] + 20, "ranges"),
        (50, lambda i, j, d: j <= i, "causal"),
        (50, lambda i, j, d: additive(j > i - 4, LOWEST), "additive"),
    ],
)
def test_mask_with_unequal_lengths(q_len, make_mask, structure):
    assert check(make_mask, random_qkv(q_len=q_len, kv_len=40)).sites[0].mask == structure


@pytest.mark.parametrize("q_len", [1, 40])
@pytest.mark.parametrize(
    ("pairs", "dtype", "columns", "is_taken"),
    [
        ([[3, 30]], torch.int32, (0, 1), True),
        ([[-(2**31), 2**31 - 1], [5, 6], [9, 9], [30, 2], [-9, -2]], torch.int32, (0, 1), True),
        ([[3, 30], [0, 2**32 + 5]], torch.int64, (0, 1), False),
        ([[30, 3], [40, 0]], torch.int32, (1, 0), False),
        ([[3, 30, 9], [0, 40, 9]], torch.int32, (0, 1), False),
    ],
)
def test_key_ranges_that_are_given_take_no_kernel(q_len, pairs, dtype, columns, is_taken):
    def mask(q, k, pairs):
        first, end = (pairs[:, None, None, column, None] for column in columns)
        j = positions(q, k)[1]
        return (j >= first) & (j < end)

    def program(q, k, v, pairs):
        return F.scaled_dot_product_attention(q, k, v, mask(q, k, pairs))

    q, k, v = random_qkv(len(pairs), q_len=q_len, kv_len=40)
    pairs = torch.tensor(pairs, dtype=dtype, device=DEVICE)
    expected = numerics.exact_attention(q, k, v, mask(q, k, pairs))
    for setting, limit in (("never", numerics.MODEL_DTYPE), ("always", numerics.FP8_ATTENTION)):
        report = explain(program, q, k, v, pairs, fp8_attention=setting)
        assert numerics.relative_error(report.output, expected) < limit
        assert report.sites[0].mask == "ranges" and ("cat(" not in report.graphs[0]) == is_taken


def test_layers_share_one_summary():
    def program(q, k, v, mask):
        for _ in range(3):
            q = F.scaled_dot_product_attention(q, k, v, mask)
        return q

    made = []

    def count_summaries(graph):
        made.extend(node for node in graph.nodes if "summarize_mask" in str(node.target))

    with torch._inductor.config.patch(post_grad_custom_post_pass=count_summaries):
        report = explain(program, *random_qkv(), mask_data(40)["dense"])
    assert [site.mask for site in report.sites] == ["dense"] * 3
    assert len(made) == 1
