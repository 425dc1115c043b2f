"""`paged_attention` on each backend: against float64, and on faults that others have shipped."""

import math

import pytest
import torch

import fa_fused
from fa_kernels.attention import schedule
from fa_kernels.attention.cuda.schedule import decode_schedule
from fa_kernels.attention.paged_op import describe_paged
from fa_kernels.attention.spec import PagedInputs
from fa_kernels.quant.reference import quantize
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.target import target_of
from support import numerics, paging
from support.compiling import DEVICE
from support.paging import E4M3, paged, running_count

ON_GPU = pytest.mark.gpu
CUDA = pytest.param("cuda", marks=ON_GPU)
OURS = pytest.mark.parametrize("backend", ["triton", CUDA])
CACHES = {
    "triton": (E4M3, torch.float16),
    "reference": (E4M3, torch.float16),
    "cuda": (E4M3,),
    "trtllm": (E4M3, torch.float16),
    "cudnn": (torch.float16,),
}
ROUTES = pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        pytest.param(name, dtype, id=f"{name}-{8 * dtype.itemsize}", marks=[ON_GPU] * (index > 1))
        for index, name in enumerate(CACHES)
        for dtype in CACHES[name]
    ],
)


def random_case(lengths, counts, heads=4, kv_heads=2, dim=64):
    # Values that FP8 holds exactly, so that any error is attention's own.
    sequences = [torch.randn(2, n, kv_heads, dim).to(E4M3).float().unbind() for n in lengths]
    return torch.randn(sum(counts), heads, dim).to(DEVICE, torch.float16), sequences


def check(backend, dtype, lengths, counts=None, page_size=16, shape=(), **options):
    ragged = {"cu_seqlens_q": running_count(counts)} if counts else {}
    counts = counts or [1] * len(lengths)
    q, sequences = random_case(lengths, counts, *shape)
    out = paging.run(backend, q, *paged(sequences, page_size, dtype), **ragged, **options)
    error = numerics.relative_error(out, paging.exact(q, sequences, counts, **options))
    # All round the query over an FP8 cache, and these two round the weights as well.
    rounds_twice = backend == "trtllm" or (backend == "cuda" and ragged)
    fp8_limit = numerics.FP8_ATTENTION if rounds_twice else numerics.FP8_OUTPUT
    assert error < (fp8_limit if dtype == E4M3 else numerics.MODEL_DTYPE)


@ROUTES
@pytest.mark.parametrize("page_size", [16, 48, 256])
def test_decode(backend, dtype, page_size):
    check(backend, dtype, [1, 300, 0, 77], page_size=page_size)


FEATURES = {"window": 40, "softcap": 1.5, "sinks": torch.linspace(-1, 4, 4, device=DEVICE)}


@ROUTES
@pytest.mark.parametrize("feature", FEATURES)
def test_decode_features(backend, dtype, feature):
    check(backend, dtype, [1, 300, 0, 77], **{feature: FEATURES[feature]})


@ROUTES
@pytest.mark.parametrize("counts", [[1, 3, 0, 2], [1, 70, 0, 77]], ids=["short", "prefill"])
@pytest.mark.parametrize("feature", [None, "window", "softcap", "sinks"])
def test_ragged_batch(backend, dtype, counts, feature):
    options = {feature: FEATURES[feature]} if feature else {}
    check(backend, dtype, [1, 200 if counts[1] > 3 else 300, 9, 77], counts, **options)


@pytest.mark.parametrize("counts", [None, [2, 9]])
@pytest.mark.parametrize(
    ("backend", "shape"),
    [("triton", s) for s in ((28, 4, 80), (64, 1, 64), (80, 1, 32), (5, 1, 96), (2, 2, 256))]
    + [
        pytest.param("cuda", shape, marks=ON_GPU)
        for shape in ((28, 4, 128), (40, 8, 128), (64, 1, 64), (20, 1, 128), (10, 1, 256))
    ],
)
def test_head_shapes(backend, shape, counts):
    check(backend, E4M3, [40, 70], counts, shape=shape)


@ROUTES
@pytest.mark.parametrize("count", [1, 5])
def test_scales_by_head(backend, dtype, count):
    q, sequences = random_case([90], [count])
    scales = {"k_scale": torch.tensor([0.5, 2.0]), "v_scale": torch.tensor([4.0, 0.25])}
    real = [(k * scales["k_scale"][:, None], v * scales["v_scale"][:, None]) for k, v in sequences]
    scales["q_scale"] = torch.tensor([0.01, 0.02, 0.03, 0.04])
    options = {name: scale.to(DEVICE) for name, scale in scales.items()}
    options["cu_seqlens_q"] = running_count([count]) if count > 1 else None
    out = paging.run(backend, q, *paged(sequences, dtype=dtype), **options)
    assert numerics.relative_error(out, paging.exact(q, real, [count])) < numerics.FP8_ATTENTION


@pytest.mark.parametrize(
    ("backend", "is_ragged"),
    [
        ("triton", False),
        *(pytest.param(*r, marks=ON_GPU) for r in (("cuda", False), ("cuda", True), ("trtllm", 0))),
    ],
)
@pytest.mark.parametrize("lengths", [[20, 30], [20, 600], [600]])
@pytest.mark.parametrize("scheme", ["static", "tensor", "token", "group group_size=16"])
def test_fused_quant_equals_a_separate_one(scheme, lengths, backend, is_ragged):
    q, sequences = random_case(lengths, [1] * len(lengths))
    cache, options = paged(sequences), {"sinks": torch.ones(4, device=DEVICE)}
    options["cu_seqlens_q"] = running_count([1] * len(lengths)) if is_ragged else None
    scale = torch.tensor([0.002], device=DEVICE) if scheme == "static" else None
    codes, scales = paging.run(backend, q, *cache, quant=scheme, out_scale=scale, **options)
    plain = paging.run(backend, q, *cache, **options).flatten(1)
    expected, expected_scales = quantize(plain, QuantScheme.parse(scheme), scale)
    torch.testing.assert_close(scales, expected_scales, rtol=2**-10, atol=0)
    assert (codes.flatten(1).float() != expected.float()).float().mean() < 0.01


def known(logits, values, dim=64):
    k = torch.zeros(len(logits), 1, dim)
    k[:, 0, 0] = torch.as_tensor(logits)
    return k, torch.as_tensor(values).float()[:, None, None].expand_as(k)


def e0(tokens=1, strength=1.0):
    q = torch.zeros(tokens, 1, 64, dtype=torch.float16, device=DEVICE)
    q[..., 0] = strength
    return q


def firsts(out):
    return out[:, 0, 0].float().tolist()


@ROUTES
class TestKnownAnswers:
    def test_each_scale_applies_once(self, backend, dtype):
        cache = paged([known([2 / 0.125, 0], [4 / 2, 0])], dtype=dtype)
        values = {"q_scale": 0.5, "k_scale": 0.125, "v_scale": 2.0}
        scales = {name: torch.tensor(x, device=DEVICE) for name, x in values.items()}
        for scale, answer in ((1.0, 2.924), (3.0, 3.810)):
            out = paging.run(backend, e0(1, 0.5), *cache, scale=scale, **scales)
            assert firsts(out) == pytest.approx([answer], abs=0.003)

    def test_dtype_strides_and_table_width_are_part_of_every_plan(self, backend, dtype):
        sequences, q = [known([2, 0], [4, 0])], e0(1, 0.5)
        k, v, tables, lengths = paged(sequences, dtype=dtype)
        calls = [(q, k, v, tables, lengths), (q, k.contiguous(), v.contiguous(), tables, lengths)]
        calls.append((q, *paged(sequences, dtype=dtype, width=40)))
        calls.append(
            (q.bfloat16(), *paged(sequences, dtype=E4M3 if dtype == E4M3 else torch.bfloat16))
        )
        for call in calls:
            out = paging.run(backend, *call, scale=1.0)
            assert firsts(out) == pytest.approx([2.924], abs=0.003 if call[0] is q else 0.016)

    def test_empty_sequence(self, backend, dtype):
        cache = paged([known([0] * n, [1] * n) for n in (5, 5, 5, 0)], dtype=dtype)
        codes, scale = paging.run(backend, e0(4), *cache, quant="tensor")
        assert firsts(codes.float() * scale) == pytest.approx([1, 1, 1, 0])

    def test_window_edge_with_stale_tokens_behind_it(self, backend, dtype):
        cache = paged([known([0] * 8, [math.nan] * 4 + [4, 5, 6, 7])], dtype=dtype)
        assert firsts(paging.run(backend, e0(), *cache, window=4)) == [5.5]

    def test_causal_alignment_and_tokens_of_no_sequence(self, backend, dtype):
        cache = paged([known([0] * 5, range(5))], dtype=dtype)
        out = paging.run(backend, e0(40), *cache, cu_seqlens_q=running_count([2]))
        assert firsts(out) == [1.5, 2] + [0] * 38

    @pytest.mark.parametrize("splits", [1, 2, 8])
    def test_a_sink_counts_once(self, backend, dtype, splits, monkeypatch):
        monkeypatch.setattr(schedule, "_MOST_SPLITS", splits)
        length = 4096 if DEVICE == "cuda" else 1024
        cache = paged([known([0] * length, [1] * length)], dtype=dtype)
        sinks = torch.tensor([math.log(length)], device=DEVICE)
        assert firsts(paging.run(backend, e0(), *cache, sinks=sinks)) == [0.5]

    @pytest.mark.parametrize("order", [1, -1])
    def test_probabilities_do_not_clip(self, backend, dtype, order):
        logits, values = ([0] * 128 + [2.5] * 128)[::order], ([0] * 128 + [1] * 128)[::order]
        out = paging.run(backend, e0(), *paged([known(logits, values)], dtype=dtype), scale=1.0)
        assert firsts(out) == pytest.approx([0.9241], abs=0.001)

    @pytest.mark.parametrize("order", [1, -1])
    def test_small_probabilities_do_not_vanish(self, backend, dtype, order):
        logits, values = ([8] + [0] * 4095)[::order], ([0] + [1] * 4095)[::order]
        out = paging.run(backend, e0(), *paged([known(logits, values)], dtype=dtype), scale=1.0)
        assert firsts(out) == pytest.approx([0.5787], abs=0.01)

    @pytest.mark.parametrize("window", [None, 4])
    def test_stale_pages(self, backend, dtype, window):
        cache = paged([known([0] * 13, [1] * 13)], dtype=dtype)
        assert firsts(paging.run(backend, e0(), *cache, window=window)) == [1]

    def test_pages_and_lengths_out_of_range_read_nothing(self, backend, dtype):
        k, v, tables, lengths = paged([known([0] * 32, [1] * 16 + [3] * 16)] * 3, dtype=dtype)
        tables[0, 1], lengths[1], lengths[2] = 2**31 - 1, 2**31 - 1, -5
        assert firsts(paging.run(backend, e0(3), k, v, tables, lengths)) == [1, 2, 0]


@pytest.mark.gpu
class TestOnGpu:
    @pytest.mark.parametrize("scheme", [None, "token", "group group_size=16"])
    @pytest.mark.parametrize("longest", [50, 9000])
    @pytest.mark.parametrize("batch", [3, 16, 33, 100, 257, 700])
    def test_a_long_sequence_takes_more_splits(self, batch, longest, scheme):
        lengths = torch.randint(30, 50, (batch,))
        lengths[[0, batch // 2, -1]] = torch.tensor([0, longest, min(longest, 40 + batch)])
        q, sequences = random_case(lengths.tolist(), [1] * batch, 20, 4)
        cache, sinks = paged(sequences, width=1 << 15), torch.linspace(-1, 4, 20, device=DEVICE)
        spec = describe_paged(PagedInputs(q, *cache), target_of(q.device))
        assert decode_schedule(spec).by_length
        out = paging.run("cuda", q, *cache, sinks=sinks, quant=scheme)
        if scheme:
            out = out[0].float().view(*out[1].shape, -1) * out[1][..., None]
        expected = paging.exact(q, sequences, [1] * batch, sinks=sinks).flatten(1)
        differences = (out.reshape(batch, -1).cpu() - expected).norm(dim=1)
        assert (differences <= numerics.FP8_ATTENTION * expected.norm(dim=1)).all()

    @ROUTES
    @pytest.mark.parametrize("tokens", [1, 70])
    def test_sums_stay_exact_in_one_split_of_128k_keys(self, backend, dtype, tokens, monkeypatch):
        monkeypatch.setattr(schedule, "_MOST_SPLITS", 1)
        cache = paged([known(torch.zeros(131072), torch.full((131072,), 1.875))], dtype=dtype)
        edges = running_count([tokens]) if tokens > 1 else None
        out = paging.run(backend, e0(tokens), *cache, cu_seqlens_q=edges)
        assert firsts(out) == pytest.approx([1.875] * tokens, rel=0.001)

    def test_xqas_own_sums_are_within_8_bit_rounding(self):
        """At the most keys that it is given, and in a batch too large for it to split them."""
        k, v, tables, lengths = paged([known(torch.zeros(4096), torch.full((4096,), 1.875))])
        out = paging.run("trtllm", e0(400), k, v, tables.expand(400, -1), lengths.expand(400))
        assert firsts(out) == pytest.approx([1.875] * 400, rel=2**-4)

    @ROUTES
    def test_a_graph_follows_lengths_and_scales(self, backend, dtype):
        if backend == "reference":
            pytest.skip("it reads lengths on the host")
        q, sequences = random_case([131073], [1])
        *cache, lengths = paged(sequences, dtype=dtype, width=16384)
        v_scale = torch.ones(1, device="cuda")
        lengths.fill_(1)
        paging.run(backend, q, *cache, lengths, v_scale=v_scale)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = paging.run(backend, q, *cache, lengths, v_scale=v_scale)
        for factor, live in enumerate((17, 4097, 131073), 1):
            lengths.fill_(live), v_scale.fill_(factor), graph.replay()
            expected = paging.exact(q, [[x[:live] for x in sequences[0]]], [1]) * factor
            limit = numerics.FP8_ATTENTION if backend == "trtllm" else numerics.FP8_OUTPUT
            assert numerics.relative_error(out, expected) < limit

    @ROUTES
    def test_a_captured_graph_survives_larger_calls_and_other_streams(self, backend, dtype):
        if backend == "reference":
            pytest.skip("it reads lengths on the host")
        q, sequences = random_case([4096] * 64, [1] * 64)
        k, v, tables, lengths = paged(sequences, dtype=dtype)
        small, large = (q[:1], k, v, tables[:1], lengths[:1]), (q, k, v, tables, lengths)
        expected = paging.run(backend, *small), paging.run(backend, *large)
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.graph(graph):
            out = paging.run(backend, *small)
        bystanders = [torch.full((1 << power,), 7.0, device="cuda") for power in range(6, 24)]
        side.wait_stream(torch.cuda.current_stream())
        for _ in range(10):
            with torch.cuda.stream(side):
                other = paging.run(backend, *large)
            graph.replay()
        torch.cuda.synchronize()
        for result, wanted in zip((out, other), expected, strict=True):
            assert numerics.relative_error(result, wanted) < 1e-3
        assert all((tensor == 7).all() for tensor in bystanders)

    @pytest.mark.parametrize("backend", ["triton", "cuda", "trtllm"])
    @pytest.mark.parametrize("is_ragged", [False, True])
    def test_a_page_beyond_32_bit_offsets_and_batch_65536(self, backend, is_ragged):
        k, v = torch.zeros(2, 131073, 8, 16, 128, dtype=E4M3, device="cuda")
        new = torch.full((1, 8, 128), 3.0, dtype=torch.float16, device="cuda")
        fa_fused.append_kv(new, new, k, v, torch.tensor([131072 * 16], device="cuda"))
        tables = torch.full((65536, 1), 131072, device="cuda")
        out = fa_fused.paged_attention(
            new.expand(65536, -1, -1), k, v, tables, tables[:, 0] // 131072, backend=backend,
            cu_seqlens_q=running_count([1] * 65536) if is_ragged else None,
        )  # fmt: skip
        assert (out == 3).all()

    @OURS
    @pytest.mark.parametrize("page_size", [16, 64])
    @pytest.mark.parametrize("count", [None, 2])
    def test_a_batch_that_fills_the_gpu(self, backend, count, page_size):
        lengths = torch.randint(2, 700, (48,)).tolist()
        check(backend, E4M3, lengths, count and [count] * 48, page_size, (32, 8, 128), window=300)

    @OURS
    @pytest.mark.parametrize("window", [None, 700])
    def test_long_prompts_among_decodes(self, backend, window):
        lengths, counts = [1500, 900, 2000, 129, 40], [1500, 1, 333, 129, 1]
        check(backend, E4M3, lengths, counts, 64, (8, 2, 128), window=window)
