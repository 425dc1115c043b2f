"""Kernels on generated inputs, against float64.

What a kernel is compiled for is fixed in each test, so that its examples share their binaries.
On a CPU, a few small examples run under Triton's interpreter.
"""

import math
import random

import hypothesis
import pytest
import torch

import fa_fused
from fa_kernels.quant.dispatch import plan_quant
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.quant.spec import QuantInputs, empty_quant_outputs
from support import numerics, paging, planning, routes
from support.compiling import DEVICE, random_qkv
from support.programs import E4M3, dequantized
from support.properties import for_examples

LONGEST = 700 if DEVICE == "cuda" else 150
BF16, FP16 = torch.bfloat16, torch.float16
# The worst row's error, where logits have a spread of 1. Rows vary more than their mean does.
ROW_LIMITS = {2: 2 * numerics.MODEL_DTYPE, 1: 3 * numerics.FP8_ATTENTION}


def variants(routes, count, **options):
    """``count`` for each route. A CPU takes the first of each Triton route."""
    chooser, found = random.Random(0), []
    for route in routes:
        shuffled = {name: chooser.sample(values, len(values)) for name, values in options.items()}
        for index in range(count):
            variant = {name: values[index % len(values)] for name, values in shuffled.items()}
            marks = (
                [pytest.mark.hopper] if route[0] != "triton" else [pytest.mark.gpu] * (index > 0)
            )
            name = "-".join(str(x).removeprefix("torch.") for x in (*route, index))
            found.append(pytest.param(route, variant, marks=marks, id=name))
    return pytest.mark.parametrize(("route", "variant"), found)


def check_examples(request, check):
    def seeded(pick):
        torch.manual_seed(pick.between(0, 1 << 20))
        check(pick)

    for_examples(request, *((3, 36) if DEVICE == "cuda" else (2, 20)), seeded)


def length(pick, least=1):
    """Often at the edge of a tile."""
    near_edge = pick(16, 64, 128, 256, 512) + pick(0, 1, -1)
    return min(max(pick(pick.between(1, LONGEST), near_edge, 1), least), LONGEST)


def assert_rows_close(out, exact, limit):
    """A row that averages many keys is small by chance, so the mean row sets a floor."""
    errors, norms = (x.cpu().norm(dim=-1) for x in (out.cpu().double() - exact.cpu(), exact))
    assert (errors <= limit * norms.clamp(min=norms.mean())).all(), (errors / norms).max()
    assert (errors[norms == 0] == 0).all()


def random_mask(pick, kind, batch, heads, q_len, kv_len):
    """The options for it, and the same as one plain mask."""
    keys = torch.arange(kv_len, device=DEVICE)
    edges = torch.randint(-3, kv_len + 4, (batch, pick(1, q_len), 2), device=DEVICE).sort().values
    in_range = ((keys >= edges[..., :1]) & (keys < edges[..., 1:]))[:, None]
    if kind == "ranges":
        return {"bounds": edges.int()}, in_range
    rows = (1, 1) if kind == "keys" else (pick(1, heads), q_len)
    mask = torch.rand(batch, *rows, kv_len, device=DEVICE) < pick(1.0, 0.5, 0.02)
    mask &= in_range[:, :, : rows[1]]
    if kind == "bias":
        mask = torch.randn(mask.shape, device=DEVICE).where(mask, -math.inf).half()
    return {"mask": mask}, mask


DENSE = [("triton", None, False), ("triton", E4M3, False), ("triton", None, True)]
DENSE += [("triton", torch.int8, False), ("cuda", E4M3, False), ("cuda", torch.int8, False)]


@variants(
    DENSE,
    5,
    dtype=[BF16, FP16],
    dim=[64, 128, 40, 96, 256],
    heads=[(4, 2), (3, 1), (2, 2), (8, 1)],
    mask=[None, "ranges", "keys", "bool", "bias"],
    causal=[False, True, False],
    softcap=[None, None, None, 2.0],
    has_sinks=[False, False, True],
)
def test_dense_attention(route, variant, request):
    backend, query_dtype, is_decode = route
    heads, kv_heads = variant["heads"]
    kind = None if (backend, variant["mask"]) == ("cuda", "bias") else variant["mask"]

    def check(pick):
        batch, q_len = pick(2, 3), pick(1, 3) if is_decode else length(pick, 17)
        kv_len, size = length(pick, 2), pick(1.0, 1e-2, 3e3)
        hypothesis.note(f"{variant}, {batch=}, {q_len=}, {kv_len=}, {size=}")
        q, k, v = random_qkv(
            batch, heads, kv_heads, q_len, kv_len, variant["dim"], variant["dtype"]
        )
        options = {name: variant[name] for name in ("causal", "softcap")}
        if variant["has_sinks"]:
            options["sinks"] = torch.randn(heads, device=DEVICE)
        elif not variant["softcap"]:
            k += torch.randn_like(k[:, :, :1]) * pick(0, 8)  # a bias, as Qwen2 has
        q, v = q * pick(1.0, 0.1, 0.0), v * size
        if pick(False, True):
            q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
        given, mask = random_mask(pick, kind, batch, heads, q_len, kv_len) if kind else ({}, None)
        out = routes.run(backend, q, k, v, query_dtype=query_dtype, **given, **options).out
        exact = numerics.exact_attention(q, k, v, mask, **options)
        assert_rows_close(out, exact, ROW_LIMITS[(query_dtype or BF16).itemsize])

    check_examples(request, check)


PAGED = [("triton", E4M3, False), ("triton", FP16, False), ("triton", E4M3, True)]
PAGED += [("cuda", E4M3, False), ("cuda", E4M3, True)]


@variants(
    PAGED,
    4,
    shape=[(4, 2, 64), (7, 1, 128), (20, 1, 64), (2, 2, 128)],
    page_size=[16, 64, 48],
    softcap=[None, None, 2.0],
    has_sinks=[False, True],
)
def test_paged_attention(route, variant, request):
    backend, dtype, is_ragged = route
    heads, kv_heads, dim = variant["shape"]

    def check(pick):
        lengths = [length(pick)] + [length(pick) * pick(1, 1, 0) for _ in range(pick(1, 2, 6))]
        counts = [min(pick(1, 5, n, 0), n) if is_ragged else 1 for n in lengths]
        counts[0] = max(counts[0], 1)
        options = {"window": pick(None, pick.between(1, 300)), "softcap": variant["softcap"]}
        hypothesis.note(f"{variant}, {lengths=}, {counts=}, {options}")
        options["sinks"] = torch.randn(heads, device=DEVICE) if variant["has_sinks"] else None
        codes = [torch.randn(2, n, kv_heads, dim).to(E4M3).float().unbind() for n in lengths]
        q = torch.randn(sum(counts), heads, dim).to(DEVICE, FP16)
        v_scale = pick(1.0, 1e-2, 300.0)
        out = paging.run(
            backend,
            q,
            *paging.paged(codes, variant["page_size"], dtype, width=48),
            cu_seqlens_q=paging.running_count(counts) if is_ragged else None,
            v_scale=torch.tensor([v_scale], device=DEVICE),
            **options,
        )
        exact = paging.exact(q, codes, counts, **options) * v_scale
        assert_rows_close(out, exact, ROW_LIMITS[dtype.itemsize])

    check_examples(request, check)


@variants(
    [(backend, kind) for backend in ("triton", "cuda") for kind in ("tensor", "token", "group")],
    3,
    dtype=[BF16, FP16, torch.float32],
    width=[576, 40, 4104],
)
def test_quant(route, variant, request):
    (backend, granularity), width = route, variant["width"]
    size = math.gcd(width, 64)

    def check(pick):
        rows, offset = length(pick) // (1 if DEVICE == "cuda" else 16) + 1, pick(0, 1)
        x = torch.randn(rows, width + offset, device=DEVICE)
        x *= 10.0 ** torch.randint(-4, 4, (rows, 1), device=DEVICE) * (
            torch.rand_like(x) < pick(1, 0.1)
        )
        x = x.to(variant["dtype"])[:, offset:]
        if DEVICE == "cuda":
            codes, scales = fa_fused.quantize_fp8(
                x, granularity=granularity, group_size=size, backend=backend
            )
        else:
            scheme = QuantScheme(granularity, group_size=size * (granularity == "group"))
            codes, scales, _ = outputs = empty_quant_outputs(
                x.new_empty, QuantInputs(x), scheme, None
            )
            planning.run(plan_quant, outputs, QuantInputs(x), scheme, None, backend)
        groups = x.double().reshape(scales.numel(), -1)
        steps = (groups.abs().amax(1, True) / 448).clamp(min=2.0**-126)
        torch.testing.assert_close(scales.double().view(-1, 1), steps, rtol=2**-23, atol=0)
        # Half the gap between two codes, which is 2**-9 among the smallest.
        halves = torch.exp2((groups.abs() / steps).log2().floor().clamp(min=-6) - 4) * steps
        errors = (dequantized(codes, scales).reshape(groups.shape) - groups).abs()
        assert (errors <= halves * 1.0001).all()

    check_examples(request, check)
