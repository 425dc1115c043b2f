"""The Hopper prefill kernel against float64, and against `reference`, which rounds as it does.

Lengths are no multiples of a tile. Several cases have more items than the GPU has blocks, so that
a block's stream runs from one item into the next.
"""

import functools
import math

import pytest
import torch

from fa_kernels.attention.cuda.prefill import attend_to_tiles
from fa_kernels.attention.cuda.schedule import prefill_schedule
from fa_kernels.attention.cuda.tiles import quantized_tiles
from fa_kernels.attention.spec import DenseInputs
from fa_kernels.quant.reference import quantize
from fa_kernels.quant.scheme import QuantScheme
from support import numerics, planning, routes
from support.compiling import random_qkv
from support.masks import mask_options
from support.programs import E4M3

pytestmark = pytest.mark.hopper
formats = pytest.mark.parametrize("query_dtype", [E4M3, torch.int8], ids=["fp8", "int8"])
check = functools.partial(routes.check, "cuda")


@formats
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("q_len", "kv_len"), [(3000, 3000), (70, 200), (300, 70), (17, 1)])
def test_lengths(q_len, kv_len, causal, query_dtype):
    check(random_qkv(2, 8, 2, q_len, kv_len, 128), causal=causal, query_dtype=query_dtype)


@formats
@pytest.mark.parametrize(
    ("dim", "value_dim"), [(40, 40), (64, 64), (80, 80), (256, 256), (192, 128), (128, 64)]
)
def test_head_sizes(dim, value_dim, query_dtype):
    q, k, v = random_qkv(2, 14, 2, 900, 900, dim, torch.float16 if dim == 80 else None)
    check((q, k, v[..., :value_dim]), causal=True, query_dtype=query_dtype)


@pytest.mark.parametrize("q_len", [70, 530])
@pytest.mark.parametrize("kind", ["ranges", "keys", "bool"])
def test_masks(kind, q_len):
    options, mask = mask_options(kind, q_len, 530)
    check(random_qkv(2, 32, 8, q_len, 530, 64), mask, query_dtype=E4M3, **options)


@formats
@pytest.mark.parametrize("kv_len", [100, 512])
def test_many_short_items_in_each_block(kv_len, query_dtype):
    """The producers then run as far ahead of the consumers as their slots allow."""
    check(random_qkv(1, 16, 16, 8000, kv_len, 128), query_dtype=query_dtype)


@formats
@pytest.mark.parametrize("dim", [128, 256])
def test_blocks_claim_items_of_very_different_lengths(dim, query_dtype):
    """Some items see nothing, and others more than the 32 tiles that a producer takes at once."""
    lengths = torch.tensor([90, 4500, 128, 700, 1, 300], device="cuda")
    first = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    keys = torch.arange(len(first), device="cuda")
    end = torch.where((keys < 1000) | (keys > 1400), keys + 1, 0)
    visible = (keys >= first[:, None]) & (keys < end[:, None])
    bounds = torch.stack([first, end], 1).int()[None]
    check(random_qkv(1, 12, 2, len(keys), dim=dim), visible, bounds=bounds, query_dtype=query_dtype)


def test_a_launch_leaves_the_item_counter_ready_for_the_next():
    def twice(plan, spec, inputs):
        tiles, schedule = quantized_tiles(plan, spec, inputs), prefill_schedule(spec)
        outputs = [attend_to_tiles(plan, spec, inputs, schedule, tiles).out for _ in range(2)]
        return *outputs, tiles.item_counter

    qkv = random_qkv(2, 16, 4, 1500, dim=128)
    spec = routes.describe(*qkv, causal=True, query_dtype=E4M3)
    first, second, counter = planning.run(twice, spec, DenseInputs(*qkv))
    assert torch.equal(first, second) and counter.item() == 0


@formats
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("heavy_key", [5, 300])
def test_tiles_far_below_the_largest_logit_count_for_nothing(heavy_key, causal, query_dtype):
    """Their own weights still reach the largest code."""
    q, k, v = random_qkv(1, 2, 2, 1024, dim=64)
    q[..., 0], k[..., 0], v[:, :, heavy_key] = 40, 0, 0
    k[:, :, heavy_key, 0] = 40
    out = routes.run("cuda", q, k, v.abs(), causal=causal, query_dtype=query_dtype).out
    assert out[:, :, heavy_key:].abs().max() < 2.0**-36


@formats
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_busy_gpu_gives_the_same_bits_each_time(dim, query_dtype):
    """Queries are quantized in place, and INT8's MMAs follow an FP8 one with no wait."""
    inputs = random_qkv(2, 16, 4, 4096, dim=dim)
    first, *others = (routes.run("cuda", *inputs, query_dtype=query_dtype).out for _ in range(20))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_tiles_that_keep_and_change_their_scale(dim):
    q, k, v = random_qkv(1, 4, 2, 300, 1280, dim)
    sizes = torch.tensor([1, 1, 1, 0.06, 0.06, 1, 0.06, 0.06, 0.06, 1], device="cuda")
    k = k * sizes.repeat_interleave(128)[:, None].to(k.dtype)
    check((q, k, v), query_dtype=E4M3)


@pytest.mark.parametrize("dim", [128, 256])
def test_queries_wait_for_keys_that_are_slow_to_come(dim):
    """Each item looks long for its first tile that is not hidden."""
    q, k, v = random_qkv(1, 512, 1, 17, 1 << 18, dim)
    visible = torch.arange(1 << 18, device="cuda") >= (1 << 18) - 100
    out = routes.run("cuda", q, k, v, mask=visible[None, None, None], query_dtype=E4M3).out
    exact = numerics.exact_attention(q, k[:, :, -100:], v[:, :, -100:])
    assert numerics.relative_error(out, exact) < numerics.FP8_ATTENTION


def test_sections_of_heads_with_a_remainder(monkeypatch):
    monkeypatch.setattr("fa_kernels.attention.schedule.L2_SECTION_BYTES", 2 * 300 * 128)
    check(random_qkv(5, 2, 1, 300, dim=64), causal=True, query_dtype=E4M3)


def test_whole_items_that_see_nothing():
    ones = torch.ones(3, 64, 600, 64, device="cuda").half()
    padding = (torch.arange(600, device="cuda") >= 300)[None, None, None]
    out = routes.run("cuda", ones, ones, ones, causal=True, mask=padding, query_dtype=E4M3).out
    assert (out == padding[..., 0, :, None]).all()


def test_strided_inputs_and_heads_first():
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in random_qkv(dim=64)]
    out = routes.run("cuda", *inputs, heads_first=True, query_dtype=E4M3).out
    dense = [x.contiguous() for x in inputs]
    assert out.is_contiguous()
    assert torch.equal(out, routes.run("cuda", *dense, query_dtype=E4M3).out)


@pytest.mark.parametrize("dim", [96, 256])
@pytest.mark.parametrize(
    "scheme",
    ["static", "static inverse=True", "token", "group group_size=32", "group group_size=8"],
)
def test_fused_quant_equals_a_separate_one(scheme, dim):
    inputs = random_qkv(2, 3, 1, 150, dim=dim)
    scale = {"static": 0.002, "static inverse=True": 500.0}.get(scheme)
    scale = scale and torch.tensor([scale], device="cuda")
    codes, scales, _ = routes.run("cuda", *inputs, query_dtype=E4M3, quant=scheme, out_scale=scale)
    plain = routes.run("cuda", *inputs, query_dtype=E4M3).out.transpose(1, 2).flatten(2)
    expected, expected_scales = quantize(plain, QuantScheme.parse(scheme), scale)
    assert torch.equal(scales, expected_scales)
    assert torch.equal(codes.transpose(1, 2).flatten(2).float(), expected.float())


@formats
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("operand", [0, 1, 2])
def test_a_non_finite_input_shows_in_its_own_head_only(operand, poison, query_dtype):
    inputs = random_qkv(1, 200, 200, 128, 256, 64)
    inputs[operand][0, 1, 7, 3] = poison
    out = routes.run("cuda", *inputs, query_dtype=query_dtype).out
    assert out.isfinite().flatten(2).all(2)[0].tolist() == [True, False] + [True] * 198


@formats
@pytest.mark.parametrize("dim", [64, 128])
def test_a_non_finite_query_spares_its_neighbours(dim, query_dtype):
    q, k, v = random_qkv(1, 2, 2, 300, dim=dim)
    q[0, 0, 10, 3], q[0, 0, 201, 3] = math.nan, math.inf
    out = routes.run("cuda", q, k, v, causal=True, query_dtype=query_dtype).out
    assert (~out[0, 0].isfinite().all(1)).nonzero().flatten().tolist() == [10, 201]


@formats
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_key_spares_the_queries_before_it(poison, dim, query_dtype):
    q, k, v = random_qkv(1, 2, 2, 300, dim=dim)
    k[0, 0, 201, 3] = poison
    out = routes.run("cuda", q, k, v, causal=True, query_dtype=query_dtype).out
    assert out[0, 0].isfinite().all(1).tolist() == [True] * 201 + [False] * 99


@formats
def test_a_querys_bits_do_not_depend_on_its_neighbours(query_dtype):
    q, k, v = random_qkv(1, 4, 2, 256, 2000, 128)
    alone = routes.run("cuda", q, k, v, query_dtype=query_dtype).out
    is_loud = torch.arange(256, device="cuda") % 16 >= 8  # a thread has one row of each kind
    q[:, :, is_loud] *= 1000
    beside = routes.run("cuda", q, k, v, query_dtype=query_dtype).out
    assert torch.equal(alone[:, :, ~is_loud], beside[:, :, ~is_loud])


def test_fp16_keys_that_outgrow_fp16_when_centred():
    q, k, v = random_qkv(1, 2, 2, 300, dim=64, dtype=torch.float16)
    k[..., 0], k[:, :, :30, 0], q[..., 0] = 60000, -60000, -1
    out = routes.run("cuda", q, k, torch.full_like(v, 3), query_dtype=E4M3).out
    assert (out == 3).all()


@formats
@pytest.mark.parametrize("size", [30, 1000, 30000])
def test_huge_logits_pick_the_best_key(size, query_dtype):
    _, k, v = random_qkv(1, 2, 2, 256, dim=64)
    out = routes.run("cuda", k * size, k, v, query_dtype=query_dtype).out
    exact = numerics.exact_attention(k * size, k, v)
    assert numerics.relative_error(out, exact) < numerics.FP8_ATTENTION


def test_batch_65536_and_offsets_beyond_32_bits():
    q, k, v = random_qkv(65536, 1, 1, 17, 1, 64)
    assert torch.equal(routes.run("cuda", q, k, v, query_dtype=E4M3).out, v.expand_as(q))
    k = torch.randn(65, 8, 32768, 128, device="cuda", dtype=torch.bfloat16)
    q = torch.randn(65, 8, 17, 128, device="cuda", dtype=torch.bfloat16) / 2
    out = routes.run("cuda", q, k, k, query_dtype=E4M3).out
    error = numerics.relative_error(out[-1:], numerics.exact_attention(q[-1:], k[-1:], k[-1:]))
    assert error < numerics.FP8_ATTENTION


def test_soft_cap_and_sinks():
    q, k, v = random_qkv(2, 4, 2, 300, dim=64)
    sinks = torch.linspace(-1, 6, 8, device="cuda")[::2]
    check((q, k + 0.5, v), causal=True, softcap=3.0, sinks=sinks, query_dtype=E4M3)
