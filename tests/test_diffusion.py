"""Tiny configs of diffusers' models, unmodified: exact fusion counts, and agreement with eager.

The table in docs/diffusion.md is this file's `MODELS`.
"""

from pathlib import Path

import pytest

import fa_fused
from support import numerics
from support.compiling import DEVICE, explain
from support.diffusion import tiny_denoiser

ALL = "norm + rope + concat"
# name: (each site's mask and prologue, how many sites may take 8 bits, quants with a producer)
MODELS = {
    "Flux": ([("none", ALL), *[("none", "norm + rope")] * 2], 3, 10),
    "SD3": ([("none", "norm + concat")] * 2, 2, 10),
    "Qwen-Image": ([("padding", ALL)] * 2, 2, 14),
    "Wan": ([("none", "norm + rope"), ("none", "norm")], 2, 4),
    "HunyuanVideo": ([("dense", None), *[("ranges", ALL)] * 2], 2, 7),
    "LTX": ([("none", None), ("additive", "norm")], 2, 3),
    "CogVideoX": ([("none", None)] * 2, 2, 6),
    "SDXL UNet": ([("none", None)] * 2, 2, 9),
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


def test_repeated_blocks_compile_once_for_each_kind(monkeypatch):
    model, step = tiny_denoiser("Flux", "tensor")
    eager, compiler, found = step(), fa_fused.backend(target="sm90", strict=True), []

    def backend(module, inputs):
        compiled, records = compiler.compile(module, inputs, None, {})
        found.extend(site.prologue for record in records for site in record.sites)
        return compiled

    if DEVICE == "cpu":
        private = fa_fused.common.torch_private
        monkeypatch.setattr(private, "compile_with_inductor", private.compile_without_codegen)
    model.compile_repeated_blocks(backend=backend, fullgraph=True)
    assert numerics.relative_error(step(), eager) < 3 * numerics.MODEL_DTYPE
    assert list(dict.fromkeys(found)) == [ALL, "norm + rope"] and len(found) <= 3


def test_the_docs_list_these_models():
    page = (Path(__file__).parents[1] / "docs/diffusion.md").read_text()
    for name, (sites, *_) in MODELS.items():
        masks, prologues = (
            ", ".join(dict.fromkeys(x or "-" for x in each)) for each in zip(*sites, strict=True)
        )
        assert f"| {name} | {masks} | {prologues} |" in page
