"""Keys that a query cannot see leave its error within twice the clean one, on every 8-bit route."""

import math

import pytest
import torch

import fa_fused
from support import numerics, routes
from support.compiling import DEVICE, PLAN, explain, random_qkv
from support.programs import E4M3

# Triton's interpreter is slow, so a CPU takes short sequences.
LENGTH = 4096 if DEVICE == "cuda" else 384
KEYS = torch.arange(LENGTH, device=DEVICE)
CAUSAL = KEYS[:, None] >= KEYS
HALF = LENGTH // 2 - 21  # not on the edge of a tile
BACKENDS = ["reference", "imitation", "triton", pytest.param("cuda", marks=pytest.mark.hopper)]
on_every_backend = pytest.mark.parametrize("backend", BACKENDS)
in_both_formats = pytest.mark.parametrize("query_dtype", [E4M3, torch.int8], ids=["fp8", "int8"])


def inputs(dim=64):
    return random_qkv(1, 2, 1, LENGTH, dim=dim)


def biased(k, keys, sigma):
    k = k.clone()
    k[:, :, keys] += sigma * torch.randn_like(k[:, :, :1])
    return k


def attend(backend, *tensors, **options):
    if backend == "cuda" and options.get("mask", CAUSAL).is_floating_point():
        pytest.skip("the CUDA kernel takes no additive mask")
    route = {"imitates": "cuda"} if backend == "imitation" else {}
    return routes.run(backend, *tensors, **route, **options).out


def assert_unspoiled(run, qkv, changed_k, visible, row_sets):
    """Within each set of rows, the change may only shift whole rows of logits."""
    q, k, v = qkv
    outs = [run(q, keys, v) for keys in (k, changed_k)]
    exact = [
        numerics.exact_attention(q, keys.nan_to_num(0, 0, 0), v, visible) for keys in (k, changed_k)
    ]
    for rows in row_sets:
        clean, changed = (
            numerics.relative_error(out[:, :, rows], expected[:, :, rows])
            for out, expected in zip(outs, exact, strict=True)
        )
        assert clean < numerics.FP8_BOTH
        assert changed < 2 * clean, rows


def documents(edges, spelling):
    """The options for causal attention within each document, and the same as one plain mask."""
    edges = torch.tensor(edges, device=DEVICE)
    index = torch.bucketize(KEYS, edges, right=True)
    together = index == index[:, None]
    visible = (together if spelling == "not causal" else together & CAUSAL)[None, None]
    if spelling == "ranges":
        bounds = torch.stack([edges[index - 1], edges[index]], 1).int()[None]
        return {"bounds": bounds, "causal": True}, visible
    if spelling == "additive":
        return {"mask": torch.where(visible, 0, -math.inf).bfloat16()}, visible
    return {"mask": visible}, visible


@on_every_backend
@in_both_formats
@pytest.mark.parametrize(
    ("spelling", "edges", "sigmas"),
    [
        ("ranges", [0, LENGTH // 2, LENGTH], [0, 10]),
        ("bool", [0, HALF, LENGTH], [0, 30]),
        ("additive", [0, HALF, LENGTH], [30, 0]),
        ("not causal", [0, 70, 79, 110, 300, LENGTH], [30, 0, 30, 10, 0]),
    ],
)
def test_packed_documents(backend, query_dtype, spelling, edges, sigmas):
    qkv, (options, visible) = inputs(128 if spelling == "bool" else 64), documents(edges, spelling)
    parts, k = list(map(slice, edges, edges[1:])), qkv[1]
    for part, sigma in zip(parts, sigmas, strict=True):
        k = biased(k, part, sigma)

    def run(*tensors):
        return attend(backend, *tensors, query_dtype=query_dtype, **options)

    assert_unspoiled(run, qkv, k, visible, parts)


@on_every_backend
@pytest.mark.parametrize("case", ["later keys", "earlier keys", "window", "padding", "huge key"])
def test_one_sequence(backend, case):
    qkv, early, late = inputs(), slice(HALF), slice(HALF, None)
    k, options, visible, rows = biased(qkv[1], late, 30), {"causal": True}, CAUSAL, early
    if case == "earlier keys":  # here the later keys lack the bias, as padding on the right may
        k = biased(qkv[1], early, 30)
    elif case == "window":
        k, rows = biased(qkv[1], early, 30), slice(HALF + 100, None)
        options["bounds"] = torch.stack([KEYS - 99, KEYS + 1], 1).int()[None]
        visible = CAUSAL & (KEYS[:, None] - KEYS < 100)
    elif case == "padding":  # whose own rows see every key, as they do under any finite mask
        k, visible, rows = biased(qkv[1], early, 30), CAUSAL & (KEYS >= HALF), late
        options = {"mask": torch.where(visible, 0, -65504).bfloat16()[None, None]}
    elif case == "huge key":
        k, rows = qkv[1].clone(), slice(LENGTH - 128)
        k[:, :, -1] *= 1e7

    def run(*tensors):
        return attend(backend, *tensors, query_dtype=E4M3, **options)

    assert_unspoiled(run, qkv, k, visible, [rows])


@on_every_backend
@pytest.mark.parametrize(
    ("key", "factor", "softcap"),
    [(LENGTH - 1, 100, None), (LENGTH - 1, math.nan, None), (200, 1e4, 1e4), (200, math.inf, None)],
)
def test_a_later_outlier_under_int8(backend, key, factor, softcap):
    qkv, outs = inputs(128), []
    k = qkv[1].clone()
    k[:, :, key] *= factor

    def run(*tensors):
        outs.append(attend(backend, *tensors, query_dtype=torch.int8, causal=True, softcap=softcap))
        return outs[-1]

    assert_unspoiled(run, qkv, k, CAUSAL, [slice(key // 128 * 128, key)])
    assert (outs[1][:, :, key:].isfinite() == math.isfinite(factor)).all()


@on_every_backend
@in_both_formats
def test_a_query_that_joins_two_documents_keeps_their_difference(backend, query_dtype):
    """With a centre for each document, the last query would weigh both alike."""
    options, visible = documents([0, HALF, LENGTH], "bool")
    visible[..., -1, :] = True
    q, k, v = (torch.zeros_like(x) for x in inputs())
    q[..., 0], k[:, :, :HALF, 0], v[:, :, :HALF] = 8, 20, 1
    out = attend(backend, q, k, v, query_dtype=query_dtype, **options)
    assert out[:, :, -1].min().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("qk_format", ["fp8", "int8"])
@pytest.mark.parametrize("spelling", ["given", "from positions", "padded additive"])
def test_compiled_documents(spelling, qk_format):
    qkv, (_, visible) = inputs(), documents([0, HALF, LENGTH], "bool")
    given = torch.where(KEYS < HALF, KEYS, KEYS - HALF)[None]
    if spelling == "given":
        given = visible
    elif spelling == "padded additive":
        visible = visible & (KEYS[:, None] < LENGTH - 9)
        given = torch.where(visible, 0, torch.finfo(torch.bfloat16).min).bfloat16()

    def program(q, k, v, mask):
        if spelling == "from positions":
            keys, ids = torch.arange(LENGTH, device=DEVICE), (mask == 0).cumsum(1)
            mask = ((ids[:, None] == ids[:, :, None]) & (keys <= keys[:, None]))[:, None]
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    def run(*tensors):
        settings = {"strict": True, "fp8_attention": "always", "qk_format": qk_format}
        report = explain(program, *tensors, given, **settings)
        assert report.sites[0].query_dtype.itemsize == 1
        return report.output

    k = biased(qkv[1], slice(HALF, None), 30)
    assert_unspoiled(run, qkv, k, visible, [slice(HALF), slice(HALF, LENGTH - 9)])


def test_one_dynamic_graph_serves_any_documents():
    def program(q, k, v, mask):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)

    backend = fa_fused.backend(strict=True, fp8_attention="always", **PLAN)
    compiled = torch.compile(program, backend=backend, dynamic=True)
    for stance, batch, length, edge in (("default", 3, 200, 90), ("fail_on_recompile", 4, 333, 41)):
        q, k, v = random_qkv(batch, 2, 2, length, dim=64)
        is_late = torch.arange(length, device=DEVICE) >= edge
        mask = (is_late == is_late[:, None]).repeat(batch, 1, 1, 1)
        with torch.compiler.set_stance(stance):
            out = compiled(q, biased(k, slice(edge, None), 30), v, mask)
        exact = numerics.exact_attention(q, k, v, mask)
        assert (
            numerics.relative_error(out[:, :, :edge], exact[:, :, :edge]) < numerics.FP8_ATTENTION
        )
