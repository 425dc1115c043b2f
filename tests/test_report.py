"""The report as a newcomer reads it."""

import pytest
import torch

from fa_fused import QuantSite, Report, Site
from fa_fused.common.tables import folded
from fa_kernels.quant.scheme import QuantScheme
from support import programs
from support.compiling import explain, random_qkv

BF16, TOKEN = torch.bfloat16, QuantScheme("token")


def printed(sites, quants=()):
    return [" ".join(line.split()) for line in str(Report(None, sites, [], [*quants])).splitlines()]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([f"layers.{n}.attn" for n in range(30)], ["layers.0-29.attn"]),
        ([f"layers.{n}" for n in (0, 1, 2, 5, 10, 11)], ["layers.0-2,5,10-11"]),
        ([f"layers.{n}" for n in range(1, 26, 2)], ["layers.1,3,..,25"]),
        ([f"up.{n}.attn{m}" for n in (0, 1, 2) for m in (1, 2)], ["up.0-2.attn1", "up.0-2.attn2"]),
        ([f"t5.block.{n}" for n in range(3)], ["t5.block.0-2"]),
        (["a.0", "a.1", "a.0", "a.1", "b"], ["a.0-1 (x2)", "b"]),
        (["encoder", "decoder"], ["encoder", "decoder"]),
    ],
)
def test_names_fold(names, expected):
    assert folded((name, "same") for name in names) == [(name, "same") for name in expected]


def test_rows_that_differ_stay_apart_and_quants_have_their_layers():
    sites = [Site(f"layers.{n}", True, "cuda", programs.E4M3, TOKEN) for n in range(29)]
    sites.append(Site("layers.29", False, None, BF16, reason="skip_layers names it"))
    quants = [QuantSite(f"layers.{n}.mlp", "cuda", TOKEN, "silu * x") for n in range(30)]
    assert printed(sites, [*quants, QuantSite("head", "inductor", reason="why")]) == [
        "quant in scheme shared by backend producer reason",
        "layers.0-29.mlp token 1 cuda silu * x",
        "head - 1 inductor - why",
        "",
        "layer fused backend query output quant mask prologue reason",
        "layers.0-28 yes cuda float8_e4m3fn token - -",
        "layers.29 no - bfloat16 - - - skip_layers names it",
        "",
        "29 of 30 attention sites fused: 29 with an 8-bit query, 29 with the output quant."
        " 30 of 31 other quants use our kernels.",
    ]


def test_a_norm_is_not_called_rope():
    sites = [Site("a", True, "triton", BF16, prologue=x) for x in ("norm + concat", "norm + rope")]
    assert "fused: 1 with RoPE, 1 with a QK-norm and no RoPE." in printed(sites)[-1]


def test_plain_cudnn_is_not_called_a_gain():
    sites = [Site(f"layers.{n}", True, "cudnn", BF16, emulated_target="sm90") for n in range(30)]
    assert printed(sites)[-1] == "No attention site gained 8 bits or a fused op; cudnn runs 30."


def test_a_reason_quotes_the_users_code_and_says_what_to_do():
    def program(q, k, v):
        out = programs.attend(q, k, v)
        wide = out.double()
        return programs.per_token(out), wide.cumsum(1)

    (site,) = explain(program, *random_qkv()).sites
    assert "used by `return programs.per_token(out), wide.cumsum(1)`; use only its" in site.reason
    assert "fp8_attention='always' forces one" in site.reason
