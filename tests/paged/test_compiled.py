"""The paged ops under torch.compile."""

import re

import pytest
import torch
from expecttest import assert_expected_inline

import fa_fused
from support import numerics, programs
from support.compiling import DEVICE, PLAN, explain
from support.paging import E4M3, paged

QUANTS = {
    "static": lambda x: programs.static(x, 0.01),
    "tensor": programs.per_tensor,
    "token": programs.per_token,
    "group": programs.per_group,
}


def inputs(dtype=E4M3):
    sequences = [torch.randn(2, length, 2, 32).unbind() for length in (40, 300, 7)]
    return torch.randn(3, 4, 32).to(DEVICE, torch.float16), *paged(sequences, dtype=dtype)


def error(ours, theirs):
    return numerics.relative_error(programs.dequantized(*ours), programs.dequantized(*theirs))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("scheme", QUANTS)
def test_the_quant_fuses(scheme, dynamic):
    def program(*arguments):
        return QUANTS[scheme](fa_fused.paged_attention(*arguments, window=99).flatten(1))

    arguments = inputs()
    report = explain(program, *arguments, dynamic=dynamic)
    (site,) = report.sites
    assert (site.query_dtype, site.output_quant.granularity, site.reason) == (E4M3, scheme, None)
    assert error(report.output, program(*arguments)) < numerics.FP8_ATTENTION


@pytest.mark.parametrize(
    ("dtype", "settings", "reason"),
    [
        (torch.float16, {}, "the cache is not FP8"),
        (torch.float16, {"fp8_attention": "always"}, "back in the model dtype"),
        (E4M3, {"fp8_attention": "never"}, "'never'"),
    ],
)
def test_the_query_keeps_the_model_dtype(dtype, settings, reason):
    def program(*arguments):
        return programs.per_token(fa_fused.paged_attention(*arguments, q_scale=0.5).flatten(1))

    arguments = inputs(dtype)
    report = explain(program, *arguments, **settings)
    (site,) = report.sites
    assert (site.query_dtype, site.output_quant.granularity) == (torch.float16, "token")
    assert reason in site.reason
    assert error(report.output, program(*arguments)) < numerics.FP8_ATTENTION


def test_snapshot():
    def program(*arguments):
        return programs.per_tensor(fa_fused.paged_attention(*arguments, window=99))

    graph = explain(program, *(x.cpu() for x in inputs()), target="sm90").graphs[0]
    assert_expected_inline(
        graph,
        """\
in0: f16[3,4,32]
in1: e4m3[24,2,16,32]
in2: e4m3[24,2,16,32]
in3: i32[3,20]
in4: i32[3]
t0: e4m3[3,4,32], f32[] = fa_fused.routed_paged_attention(in0, in1, in2, in3, in4, window=99, backend='triton', query_dtype=e4m3, output_quant='tensor', emulate='sm90')
return t0[0], t0[1]""",
    )


def test_a_backend_that_cannot_serve_is_an_error_under_strict():
    with pytest.raises(Exception, match="the cudnn backend cannot serve"):
        explain(lambda *a: fa_fused.paged_attention(*a, backend="cudnn"), *inputs(), strict=True)


VIEWS = {
    "halves": lambda buffer: buffer.view(E4M3).view(2, 2, -1, 2, 16, 32),
    "interleaved": lambda buffer: buffer.view(E4M3).view(2, -1, 2, 2, 16, 32).transpose(1, 2),
}


@pytest.mark.parametrize("inside", [False, True], ids=["views as inputs", "buffer as input"])
@pytest.mark.parametrize("layout", VIEWS)
def test_a_compiled_append_to_views_of_one_buffer_is_in_place(layout, inside):
    def split(buffer):
        views = VIEWS[layout](buffer)
        return [(views[layer, 0], views[layer, 1]) for layer in range(2)]

    def step(q, caches, slots, tables, lengths):
        for k_cache, v_cache in split(caches) if inside else caches:
            fa_fused.append_kv(q, q * -2, k_cache, v_cache, slots)
            q = fa_fused.paged_attention(q, k_cache, v_cache, tables, lengths)
        return q

    buffer = torch.zeros(256 << 20, dtype=torch.uint8, device=DEVICE)
    indices = (torch.tensor(x, device=DEVICE) for x in ([16 * 5], [[5]], [1]))
    q = torch.full((1, 2, 32), 3.0, device=DEVICE).half()
    arguments = q, buffer if inside else split(buffer), *indices
    compiled = torch.compile(step, backend=fa_fused.backend(strict=True, **PLAN), fullgraph=True)
    assert (compiled(*arguments) == 12).all()
    assert buffer.count_nonzero() == 4 * q.numel()
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(*arguments)
    sizes = [max(e.cpu_memory_usage, e.device_memory_usage) for e in profile.events()]
    assert 0 < max(sizes) < 1 << 20


@pytest.mark.parametrize(
    ("layout", "op"), [("apart", "append_to_caches"), ("one buffer", "append_to_buffer")]
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_both_caches_are_written_in_one_launch(layout, op, dynamic):
    def step(q, caches, slots, tables, lengths):
        k_cache, v_cache = caches if layout == "apart" else caches[1:].unbind(1)
        fa_fused.append_kv(q, q * -2, k_cache, v_cache, slots, v_scale=0.5)
        return fa_fused.paged_attention(q, k_cache, v_cache, tables, lengths)

    buffer = torch.zeros(4, 2, 2, 16, 32, device=DEVICE).to(E4M3)
    caches = [cache.clone() for cache in buffer.unbind(1)] if layout == "apart" else buffer
    indices = (torch.tensor(x, device=DEVICE) for x in ([32, 16], [[2], [1]], [1, 1]))
    q = torch.full((2, 2, 32), 3.0, device=DEVICE).half()
    report = fa_fused.explain(step, dynamic=dynamic, strict=True, **PLAN)(q, caches, *indices)
    assert re.findall(r"append_to_\w+", report.graphs[0]) == [op]
    assert (report.output == -12).all()
    assert sum(cache.float().sum() for cache in caches) == (3 - 12) * q.numel()
