"""Faults that attention libraries have shipped, each with its right value, on every route."""

import functools
import math

import pytest
import torch

from fa_kernels.attention import schedule
from fa_kernels.attention.selection import BACKENDS
from fa_kernels.kv_cache.fp8_cache import centre_of
from fa_kernels.kv_cache.reference.fp8_cache import pack
from support import programs, routes
from support.compiling import DEVICE, explain
from support.programs import E4M3

DIM = 64
QUERY_DTYPES = {"16bit": None, "fp8": E4M3, "int8": torch.int8}
ROUTES = [
    *(f"triton-{p}-{s}" for p in ("16bit", "fp8") for s in ("decode", "unsplit", "prefill")),
    *(
        f"{b}-{p}-{s}"
        for b in ("reference", "compiled")
        for p in ("16bit", "fp8")
        for s in ("decode", "prefill")
    ),
    *("triton-int8-prefill", "reference-int8-prefill", "imitation-fp8-prefill"),
    *("triton-fp8-fp8cache", "reference-fp8-fp8cache"),
]
HOPPER_ROUTES = "cuda-fp8-prefill", "cuda-int8-prefill", "cuda-fp8-fp8cache", "cudnn-16bit-prefill"


def compiled(q, k, v, scale, query_dtype, bounds=None, mask=None, quant=None):
    """The whole way from a user's program. Returns what `routes.run` does."""

    def program(q, k, v, mask):
        if bounds is not None:
            keys = torch.arange(k.shape[2], device=DEVICE)
            mask = ((keys >= bounds[..., :1]) & (keys < bounds[..., 1:]))[:, None]
        out = programs.attend(q, k, v, mask, scale=scale)
        return programs.per_tensor(out) if quant else (out, None)

    fp8 = "always" if query_dtype else "never"
    out, scales = explain(program, q, k, v, mask, strict=True, fp8_attention=fp8).output
    return out[:, None], scales


def as_fp8_cache(q, k, v, options):
    is_masked = "bounds" in options or "mask" in options  # a cache would not hold their garbage
    centre = centre_of(k) * (not is_masked)
    (k, k_scale), (v, v_scale) = pack(k, centre), pack(v, None)
    options |= {"k_scale": k_scale, "v_scale": v_scale, "k_centre": centre}
    return q, k.view(E4M3), v.view(E4M3)


@pytest.fixture(
    params=[*ROUTES, *(pytest.param(r, marks=pytest.mark.hopper) for r in HOPPER_ROUTES)]
)
def attend(request, monkeypatch):
    """Attention of a query ``strength * e0`` to keys with these logits and values, as numbers."""
    backend, precision, shape = request.param.split("-")
    route = {"imitates": "cuda"} if backend == "imitation" else {}
    if shape == "unsplit":
        monkeypatch.setattr(schedule, "_MOST_SPLITS", 1)

    def run(logits, values, strength=1.0, scale=1.0, batch=1, **options):
        logits, values = (torch.as_tensor(x, device=DEVICE).float() for x in (logits, values))
        q = torch.zeros(batch, 1, 17 if shape == "prefill" else 1, DIM, device=DEVICE)
        k = torch.zeros(batch, 1, len(logits), DIM, device=DEVICE)
        q[..., 0], k[..., 0] = strength, logits
        v = values[:, None].expand_as(k)
        inputs = [x.half().contiguous() for x in (q, k, v)]
        inputs = as_fp8_cache(*inputs, options) if shape == "fp8cache" else inputs
        options |= {"scale": scale, "query_dtype": QUERY_DTYPES[precision], **route}
        if backend in BACKENDS:
            if reason := BACKENDS[backend].unsupported(routes.describe(*inputs, **options)):
                pytest.skip(reason)
        elif backend == "compiled" and "sinks" in options:
            pytest.skip("SDPA has no sinks")
        by = compiled if backend == "compiled" else functools.partial(routes.run, backend)
        out, scales = by(*inputs, **options)[:2]
        out = out.float() * scales if options.get("quant") else out.float()
        assert (out == out[:, :, :1, :1]).all(), out
        return out[:, 0, 0, 0].tolist()

    # 8-bit weights carry at most 2**-4 of rounding, and 8-bit values as much again.
    run.approx = lambda x: pytest.approx(
        x, rel=0.04 if request.param.endswith("8-prefill") else 0.003 + run.scale_rounding
    )
    run.scale_rounding = 2**-8 if shape == "fp8cache" else 0  # its scales are bf16
    run.backend = backend
    return run


def ranges(*pairs):
    return torch.tensor(pairs, dtype=torch.int32, device=DEVICE)[:, None]


def test_the_softmax_scale_is_part_of_every_plan(attend):
    assert attend([2, 0], [4, 0], strength=0.5) == attend.approx([2.924])
    assert attend([2, 0], [4, 0], strength=0.5, scale=3.0) == attend.approx([3.810])


@pytest.mark.parametrize("hot_key_first", [True, False])
def test_small_probabilities_do_not_vanish(attend, hot_key_first):
    logits, values = torch.zeros(4096), torch.ones(4096)
    hot = 0 if hot_key_first else -1
    logits[hot], values[hot] = 8, 0
    assert attend(logits, values) == pytest.approx([0.5787], abs=0.01)


@pytest.mark.parametrize("order", [1, -1])
def test_probabilities_do_not_clip(attend, order):
    logits, values = ([0] * 128 + [2.5] * 128)[::order], ([0] * 128 + [1] * 128)[::order]
    assert attend(logits, values) == pytest.approx([0.9241], abs=0.003 + attend.scale_rounding)


def test_large_key_bias(attend):
    assert attend([388, 380], [1, 0]) == pytest.approx([0.9997], abs=0.001 + attend.scale_rounding)


@pytest.mark.parametrize("value", [5e-4, 1000])
def test_no_scale_of_one_is_assumed(attend, value):
    assert attend([0] * 5, [value] * 5) == pytest.approx([value], rel=0.002 + attend.scale_rounding)


@pytest.mark.parametrize("splits", [2, 8])
def test_a_sink_counts_once(attend, splits, monkeypatch):
    monkeypatch.setattr(schedule, "_MOST_SPLITS", min(splits, schedule._MOST_SPLITS))
    sinks = torch.tensor([math.log(4096)], device=DEVICE)
    assert attend([0] * 4096, [1] * 4096, sinks=sinks) == attend.approx([0.5])


def test_window_edge(attend):
    assert attend([0] * 8, range(8), bounds=ranges((4, 8))) == attend.approx([5.5])


def test_empty_sequence_among_stale_buffers(attend):
    stale = [math.nan] * 295
    bounds = ranges((0, 5), (0, 5), (0, 5), (0, 0))
    out = attend([0] * 5 + stale, [1] * 5 + stale, batch=4, bounds=bounds, quant="tensor")
    assert out == pytest.approx([1, 1, 1, 0], rel=1e-6 + attend.scale_rounding)


@pytest.mark.parametrize("garbage", [math.nan, 60000.0])
@pytest.mark.parametrize("by", ["ranges", "mask"])
def test_hidden_keys_change_nothing(attend, by, garbage):
    logits, values = torch.full((2, 300), garbage)
    logits[140:142], values[140:142] = torch.tensor([1.0, 0.0]), torch.tensor([4.0, 0.0])
    visible = (torch.arange(300, device=DEVICE) // 2 == 70)[None, None, None]
    options = {"bounds": ranges((140, 142))} if by == "ranges" else {"mask": visible}
    assert attend(logits, values, **options) == attend.approx([2.924])


@pytest.mark.parametrize("tail_logit", [0, -12])
def test_sums_stay_exact_at_128k_keys(attend, tail_logit):
    if DEVICE == "cpu" and attend.backend == "triton":
        pytest.skip("needs a GPU: the interpreter has no short accumulator to expose")
    logits = torch.full((131072,), float(tail_logit))
    logits[0] = 0
    out = attend(logits, torch.full((131072,), 1.875))
    assert out == pytest.approx([1.875], rel=0.001 + attend.scale_rounding)


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("query_dtype", [None, E4M3])
class TestWholeRows:
    def test_causal_alignment(self, backend, query_dtype):
        v = torch.arange(5.0, device=DEVICE)[:, None].expand(1, 1, 5, DIM).half()
        q, k = v.new_zeros(1, 1, 2, DIM), v.new_zeros(1, 1, 5, DIM)
        out = routes.run(backend, q, k, v, causal=True, query_dtype=query_dtype).out
        assert out[0, 0, :, 0].tolist() == [0, 0.5]

    @pytest.mark.parametrize("length", [4, 20])
    def test_left_padding(self, backend, query_dtype, length):
        ones = torch.ones(1, 1, length, DIM, device=DEVICE).half()
        padding = (torch.arange(length, device=DEVICE) >= 2)[None, None, None]
        options = {"causal": True, "mask": padding, "query_dtype": query_dtype}
        out = routes.run(backend, ones, ones, ones, **options).out
        assert out[0, 0, :, 0].tolist() == [0, 0] + [1] * (length - 2)

    @pytest.mark.parametrize("first", [0, 9])
    def test_stale_fp8_cache(self, backend, query_dtype, first):
        cache = torch.full((1, 1, 300, DIM), 0x7F, dtype=torch.uint8, device=DEVICE).view(E4M3)
        cache[:, :, first:13] = 1
        q = torch.ones(1, 1, 1, DIM, device=DEVICE).half()
        options = {"bounds": ranges((first, 13)), "query_dtype": query_dtype}
        assert (routes.run(backend, q, cache, cache, **options).out == 1).all()
