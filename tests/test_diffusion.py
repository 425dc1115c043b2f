"""Tiny configs of diffusers' models, unmodified: exact fusion counts, and agreement with eager.

The table in docs/diffusion.md is this file's `MODELS`.
"""

from pathlib import Path

import pytest
import torch

import fa_fused
from support import numerics
from support.compiling import DEVICE, PLAN, explain
from support.diffusion import tiny_denoiser

ALL = "norm + rope + concat"
ROTATED, NORMED = ("none", "norm + rope"), ("none", "norm")
# name: (each site's mask and prologue, how many sites may take 8 bits, quants with a producer)
MODELS = {
    "Flux": ([("none", ALL), ROTATED, ROTATED], 3, 10),
    "SD3": ([("none", "norm + concat")] * 2, 2, 10),
    "Qwen-Image": ([("padding", ALL)] * 2, 2, 14),
    "Wan": ([ROTATED, NORMED], 2, 4),
    "HunyuanVideo": ([("dense", None), *[("ranges", ALL)] * 2], 2, 7),
    "LTX": ([ROTATED, ("additive", "norm")], 2, 3),
    "CogVideoX": ([("none", ALL)] * 2, 2, 6),
    "SDXL UNet": ([("none", None)] * 2, 2, 9),
    "LTX-2": ([ROTATED, ROTATED, NORMED, NORMED, ROTATED], 5, 8),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_block_fuses(name):
    # By token, a CPU has no FP8 matmul, and the ops in its place would hide the projections.
    _, step = tiny_denoiser(name, "token" if DEVICE == "cuda" else "tensor")
    report, (sites, consenting, producers) = explain(step, strict=True), MODELS[name]
    assert len(report.graphs) == 1 and not report.unmatched
    assert [(site.mask, site.prologue) for site in report.sites] == sites
    assert sum("would not be faster" in site.reason for site in report.sites) == consenting
    assert sum(quant.producer is not None for quant in report.quants) == producers
    assert numerics.relative_error(report.output, step()) < 3 * numerics.MODEL_DTYPE


@pytest.mark.usefixtures("interpreted_on_cpu")
def test_repeated_blocks_keep_their_names():
    model, step = tiny_denoiser("Flux", "tensor")
    eager = step()
    backend = fa_fused.backend(skip_layers="single_transformer_blocks.1.attn", strict=True, **PLAN)
    model.compile_repeated_blocks(backend=backend, fullgraph=True)
    assert numerics.relative_error(step(), eager) < 3 * numerics.MODEL_DTYPE
    report = fa_fused.report_of(model)
    assert [(site.layer, site.prologue) for site in report.sites] == [
        ("transformer_blocks.0.attn", ALL),
        ("single_transformer_blocks.0.attn", "norm + rope"),
        ("single_transformer_blocks.1.attn", None),
    ]
    skipped = {x.layer for x in report.linears if x.reason == "skip_layers names it"}
    assert skipped == {f"single_transformer_blocks.1.attn.to_{x}" for x in "qkv"}


@pytest.mark.usefixtures("interpreted_on_cpu")
def test_switching_the_precision_between_steps_compiles_nothing_again():
    model, step = tiny_denoiser("Wan", "tensor")

    def step_with(fp8_attention):
        backend = fa_fused.backend(fp8_attention=fp8_attention, **PLAN)
        model.compile_repeated_blocks(backend=backend, fullgraph=True)
        return step()

    wide, narrow = step_with("never"), step_with("always")
    assert not torch.equal(wide, narrow)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(10):
            assert torch.equal(step_with("never"), wide)
            assert torch.equal(step_with("always"), narrow)
    queries = [site.query_dtype.itemsize for site in fa_fused.report_of(model).sites]
    assert queries == [2, 2, 1, 1]


def test_the_docs_list_these_models():
    page = (Path(__file__).parents[1] / "docs/diffusion.md").read_text()
    for name, (sites, *_) in MODELS.items():
        masks, prologues = (
            ", ".join(dict.fromkeys(x or "-" for x in each)) for each in zip(*sites, strict=True)
        )
        assert f"| {name} | {masks} | {prologues} |" in page
