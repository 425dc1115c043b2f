"""What only a real GPU can show: CUDA graphs, streams, and sizes beyond 32 bits."""

import pytest
import torch

import fa_fused
from support import numerics, programs, routes
from support.compiling import random_qkv
from support.programs import E4M3, attend, dequantized

pytestmark = pytest.mark.gpu


def decode(q, k, v, length):
    visible = torch.arange(k.shape[2], device="cuda") < length
    return programs.per_token(attend(q, k, v, visible[None], enable_gqa=True))


def captured(fn, *inputs):
    fn(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = fn(*inputs)
    return graph, output


def decode_error(output, q, k, v, length):
    exact = numerics.exact_attention(q, k[:, :, :length], v[:, :, :length])
    return numerics.relative_error(dequantized(*output), exact.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("fp8_attention", ["auto", "always"])
def test_a_graph_captured_at_length_one_replays_at_any(fp8_attention):
    inputs = random_qkv(1, 8, 2, 1, 262144, 64)
    length = torch.tensor(1, device="cuda")
    compiled = torch.compile(
        decode, backend=fa_fused.backend(strict=True, fp8_attention=fp8_attention)
    )
    graph, output = captured(compiled, *inputs, length)
    for live in (17, 4097, 131073):
        length.fill_(live)
        graph.replay()
        limit = numerics.FP8_OUTPUT if fp8_attention == "auto" else numerics.FP8_BOTH
        assert decode_error(output, *inputs, live) < limit


def test_a_captured_graph_survives_larger_calls_and_other_streams():
    compiled = torch.compile(decode, backend=fa_fused.backend(strict=True), dynamic=False)
    small, large = random_qkv(1, 8, 2, 1, 4096, 64), random_qkv(64, 8, 2, 1, 4096, 64)
    length = torch.tensor(4000, device="cuda")
    graph, output = captured(compiled, *small, length)
    graph.replay()
    expected = dequantized(*output), dequantized(*compiled(*large, length))
    bystanders = [torch.full((1 << power,), 7.0, device="cuda") for power in range(6, 22)]
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    for _ in range(20):
        with torch.cuda.stream(side):
            other = compiled(*large, length)
        graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(dequantized(*output), expected[0])
    assert torch.equal(dequantized(*other), expected[1])
    assert all((tensor == 7).all() for tensor in bystanders)


@pytest.mark.parametrize("query_dtype", [None, E4M3])
@pytest.mark.parametrize("q_len", [1, 17])
def test_batch_65536(q_len, query_dtype):
    q, k, v = random_qkv(65536, 1, 1, q_len, 1)
    out = routes.run("triton", q, k, v, query_dtype=query_dtype).out
    assert numerics.relative_error(out, v.expand_as(out)) < 1e-6


@pytest.mark.parametrize("query_dtype", [None, E4M3])
@pytest.mark.parametrize("q_len", [1, 17])
def test_offsets_beyond_32_bits(q_len, query_dtype):
    k = torch.randn(65, 8, 32768, 128, device="cuda", dtype=torch.bfloat16)
    q = torch.randn(65, 8, q_len, 128, device="cuda", dtype=torch.bfloat16) / 2
    assert k[:-1].numel() >= 2**31
    out = routes.run("triton", q, k, k, query_dtype=query_dtype).out
    error = numerics.relative_error(out[-1:], numerics.exact_attention(q[-1:], k[-1:], k[-1:]))
    assert error < (numerics.FP8_ATTENTION if query_dtype else numerics.MODEL_DTYPE)


def test_no_call_waits_for_the_host():
    def program(q, k, v, mask):
        return programs.per_tensor(attend(q, k, v, mask))

    inputs = *random_qkv(q_len=200), torch.rand(200, 200, device="cuda") < 0.5
    compiled = torch.compile(program, backend=fa_fused.backend(strict=True, fp8_attention="always"))
    first = dequantized(*compiled(*inputs))
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = compiled(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(dequantized(*second), first)
