"""Attention that is seen and not understood is reported, and runs as under stock Inductor."""

import pytest
import torch
from torch import nn

import fa_fused
from fa_fused.passes import written_out
from support import numerics
from support.compiling import PLAN, explain, explain_on_cpu, random_qkv


class Clipped(nn.Module):
    def forward(self, q, k, v):
        return (q @ k.mT).clamp(-2, 2).softmax(-1) @ v


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.cap = 0.2, 3.0

    def forward(self, q, k, v):
        return ((q @ k.mT * self.scale / self.cap).tanh() * self.cap).softmax(-1) @ v


def stack(**layers):
    modules = nn.ModuleDict(layers)
    return lambda q, k, v: [q := layer(q, k, v) for layer in modules.values()][-1]


def test_it_names_the_layer_and_the_reason_and_passes_strict(caplog):
    program, inputs = stack(first=Plain(), second=Clipped()), random_qkv()
    report = explain(program, *inputs, strict=True)
    assert [(site.layer, site.fused) for site in report.sites] == [("first", True)]
    (missed,) = report.unmatched
    assert missed.layer == "second"
    assert "logits go through `return (q @ k.mT).clamp(-2, 2)" in missed.reason
    assert missed.reason in str(report)
    assert f"second not understood: {missed.reason}" in caplog.text
    assert numerics.relative_error(report.output, program(*inputs)) < 2 * numerics.MODEL_DTYPE


def test_the_report_survives_the_caches_and_follows_the_names():
    inputs = random_qkv()
    for name in ("one", "one", "another"):
        torch.compiler.reset()
        report = fa_fused.explain(stack(**{name: Clipped()}), **PLAN)(*inputs)
        assert [each.layer for each in report.unmatched] == [name]
        assert "no attention that it can fuse" in str(report)


def test_a_graph_break_inside_attention_is_named():
    def program(q, k, v):
        logits = q @ k.mT
        torch._dynamo.graph_break()
        return logits.softmax(-1) @ v

    (missed,) = explain(program, *random_qkv()).unmatched
    assert "may break inside attention" in missed.reason


def test_a_softmax_after_a_linear_is_no_attention():
    def route(x, weight, experts):
        return (x @ weight).softmax(-1) @ experts

    x, weight, experts = random_qkv(q_len=32)
    report = explain(route, x, weight[0, 0], experts)
    assert not report.sites
    assert not report.unmatched


def test_float_attributes_stay_constants_in_a_dynamic_graph():
    program, inputs = stack(only=Plain()), random_qkv()
    report = explain(program, *inputs, dynamic=True, strict=True)
    assert [site.fused for site in report.sites] == [True]
    assert numerics.relative_error(report.output, program(*inputs)) < 2 * numerics.MODEL_DTYPE


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("heads_first", [False, True])
def test_a_site_that_is_left_alone_still_gets_inductors_own_kernel(kind, heads_first):
    """Without it the S x S logits would be stored. All sizes but the length are equal."""

    def program(*qkv):
        q, k, v = qkv if heads_first else (x.transpose(1, 2) for x in qkv)
        return (q @ k.mT / 4).softmax(-1) @ v

    sizes = (16, 16, 40, 16) if heads_first else (16, 40, 16, 16)
    report = explain_on_cpu(program, *torch.randn(3, *sizes, dtype=kind), skip_layers="*")
    assert [site.fused for site in report.sites] == [False]
    assert "flash_attention_for_cpu" in report.graphs[0]


def test_a_fault_in_marking_leaves_the_model_running(monkeypatch, caplog):
    def fail(*_):
        raise KeyError("a fault")

    monkeypatch.setattr(written_out, "additive_mask", fail)
    program, inputs = stack(only=Plain()), random_qkv()
    with torch._inductor.config.patch(force_disable_caches=True):
        report = explain(program, *inputs)
    assert "a rewrite failed" in caplog.text
    assert numerics.relative_error(report.output, program(*inputs)) < 2 * numerics.MODEL_DTYPE
