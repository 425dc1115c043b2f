"""Quants as checkpoints' libraries spell them: around a zero amax, in an op, and into a cache."""

import pytest
import torch
import torch.nn.functional as F

from support import numerics, programs
from support.compiling import DEVICE, explain, random_qkv
from support.programs import E4M3, attend, dequantized, to_fp8

GUARDS = {
    "positive": (lambda amax: torch.where(amax > 0, amax, torch.ones_like(amax)), True),
    "zero": (lambda amax: torch.where(amax == 0, 1.0, amax), True),
    "another threshold": (lambda amax: torch.where(amax > 1, amax, 4.0), False),
    "swapped": (lambda amax: torch.where(amax > 0, 4.0, amax + 1), False),
}


@pytest.mark.parametrize("name", GUARDS)
def test_a_scale_that_is_guarded_against_zero(name):
    guarded, fuses = GUARDS[name]

    def program(q, k, v):
        x = attend(q, k, v).float()
        scale = (guarded(x.abs().amax(-1)) / 448).unsqueeze(-1)
        return to_fp8(x / scale), scale

    q, k, v = random_qkv()
    v[0] = 0
    report, expected = explain(program, q, k, v, fp8_attention="never"), program(q, k, v)
    assert (report.sites[0].output_quant is not None) == fuses
    result = dequantized(*report.output)
    assert not result[0].any() and (report.output[1] > 0).all()
    assert numerics.relative_error(report.output[1][1], expected[1][1]) < numerics.MODEL_DTYPE
    assert numerics.relative_error(result, dequantized(*expected)) < numerics.FP8_OUTPUT


def test_transformers_own_quant_fuses_after_attention_and_is_lowered_elsewhere():
    library = pytest.importorskip("transformers.integrations.compressed_tensors")

    def program(q, k, v, x):
        pairs = map(library.quantize_fp8_per_row, (attend(q, k, v).flatten(0, 1), x))
        return [(codes, scale[:, None]) for codes, scale in pairs]

    inputs = *random_qkv(), torch.randn(9, 64, device=DEVICE).bfloat16()
    report = explain(program, *inputs, fp8_attention="never")
    assert report.sites[0].output_quant.granularity == "token"
    assert "fa_fused.quantize" in report.graphs[0] and "where" not in report.graphs[0]
    for ours, theirs in zip(report.output, program(*inputs), strict=True):
        error = numerics.relative_error(dequantized(*ours), dequantized(*theirs))
        assert error < numerics.FP8_OUTPUT


@torch.library.custom_op("like_mslk::quantize_fp8_row", mutates_args=())
def quantize_fp8_row(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return programs.per_token(x)


quantize_fp8_row.register_fake(programs.per_token)


def test_a_quant_in_another_librarys_op_is_kept_and_named():
    def program(q, k, v):
        return quantize_fp8_row(attend(q, k, v))

    inputs = random_qkv()
    report = explain(program, *inputs)
    assert "its quant is like_mslk.quantize_fp8_row" in report.sites[0].reason
    result, expected = dequantized(*report.output), dequantized(*program(*inputs))
    assert numerics.relative_error(result, expected) < numerics.FP8_OUTPUT


@pytest.mark.parametrize(
    ("shape", "limit", "fuses"),
    [((), 448, True), ((2, 1, 1), 448, True), ((2, 1, 1, 1), 448, False), ((), 64, False)],
)
def test_the_static_quant_of_a_cache_write_joins_rope(shape, limit, fuses):
    def rope(x, cos, sin):
        return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin

    def program(q, k, v, cos, sin, slots, k_scale, v_scale, keys, values):
        read = []
        for x, scale, cache in ((rope(k, cos, sin), k_scale, keys), (v, v_scale, values)):
            cache[:, :, slots] = (x.float() / scale).clamp(-limit, limit).to(E4M3)
            read.append((cache.float() * scale).to(x.dtype))
        return F.scaled_dot_product_attention(rope(q, cos, sin), *read, enable_gqa=True)

    angles = torch.rand(2, 1, 1, 64, device=DEVICE)
    scales = [torch.rand(shape, device=DEVICE) * 0.01 + least for least in (0.005, 0.02)]
    inputs = *random_qkv(kv_heads=2, q_len=1, dim=64), angles.cos().bfloat16()
    inputs = *inputs, angles.sin().bfloat16(), torch.tensor([5], device=DEVICE), *scales
    theirs = [(torch.randn(2, 2, 16, 64, device=DEVICE) * 50).to(E4M3) for _ in range(2)]
    ours = [x.clone() for x in theirs]
    report = explain(program, *inputs, *ours, fp8_attention="never", strict=True)
    assert (report.sites[0].prologue == "rope + cache write") == fuses
    assert numerics.relative_error(report.output, program(*inputs, *theirs)) < numerics.FP8_OUTPUT
    for a, b in zip(ours, theirs, strict=True):
        assert numerics.relative_error(a.float()[:, :, 5], b.float()[:, :, 5]) < numerics.FP8_OUTPUT
