"""The samples in the docs, and the examples, run and give the right results."""

import contextlib
import copy
import logging
import re
import runpy
from pathlib import Path

import pytest
import torch

import fa_fused
from fa_fused.compile import pipeline
from support import numerics
from support.compiling import DEVICE, PLAN, codegen_only_on_gpu
from support.decoders import tiny_decoder, transformers

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SAMPLES = {
    f"{page.stem}-{index}": sample
    for page in PAGES
    for index, sample in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


def alternatives(sample):
    """Lines that each compile the model are meant one at a time."""
    lines = sample.splitlines()
    return lines if all("compile" in line.split("(")[0] for line in lines) else [sample]


@pytest.fixture
def planned(monkeypatch):
    for setting, value in PLAN.items():
        monkeypatch.setenv(f"FA_FUSED_{setting.upper()}", value)


@pytest.fixture
def no_fallback(caplog, monkeypatch):
    """A block in which we log no warning and no site falls back. It yields the sites."""
    sites, run = [], pipeline.run

    def recording(*arguments):
        result = run(*arguments)
        sites.extend(result.sites)
        return result

    @contextlib.contextmanager
    def block():
        sites.clear()
        # On a cache hit the passes would not run.
        with (
            torch._inductor.config.patch(fx_graph_cache=False),
            torch._functorch.config.patch(enable_autograd_cache=False),
            caplog.at_level(logging.WARNING, "fa_fused"),
        ):
            yield sites
        assert not [line.message for line in caplog.records if line.name == "fa_fused"]
        assert not [site for site in sites if site.fallback or not site.fused]

    monkeypatch.setattr(pipeline, "run", recording)
    return block


def check_sample(code, no_fallback):
    eager, tokens = tiny_decoder(num_hidden_layers=1), torch.randint(1, 64, (1, 9), device=DEVICE)
    eager.generation_config.max_new_tokens = 3
    names = {"torch": torch, "fa_fused": fa_fused, "transformers": transformers}
    names |= {"model": copy.deepcopy(eager), "inputs": {"input_ids": tokens}}
    torch.compiler.reset()
    with codegen_only_on_gpu(), no_fallback() as sites:
        exec(code, names)
        logits = names["model"](tokens, use_cache=False).logits
    # On a CPU, transformers ignores a `CompileConfig`.
    compiles = re.search(r"compile|explain", code) and (DEVICE == "cuda" or "Config(" not in code)
    assert sites or not compiles, "no attention was found"
    assert numerics.relative_error(logits, eager(tokens).logits) < 3 * numerics.MODEL_DTYPE


@pytest.mark.usefixtures("planned")
@pytest.mark.parametrize("name", [name for name in SAMPLES if name != "serving-0"])
def test_a_sample_leaves_a_fused_model_that_agrees_with_eager(name, no_fallback):
    for code in alternatives(SAMPLES[name]):
        check_sample(code, no_fallback)


@pytest.mark.usefixtures("planned")
@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("fa_fused.backend(attention_backend='trtllm')", "fell back"),
        ("fa_fused.backend(skip_layers='*')", "Site"),
        ("'eager'", "no attention was found"),
    ],
)
def test_a_sample_that_gets_less_than_it_shows_fails(backend, message, no_fallback):
    with pytest.raises(AssertionError, match=message):
        check_sample(f"model = torch.compile(model, backend={backend})", no_fallback)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_commands_lead_somewhere(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(errors="ignore"), re.M)
        anchors = [re.sub(r"[^\w -]", "", line.lower()).replace(" ", "-") for line in headings]
        assert not anchor or anchor in anchors, (path, anchor)
    assert all((ROOT / path).exists() for path in re.findall(r"python (\S+\.py)", text))


def test_the_serving_sample(no_fallback):
    names = {}
    with no_fallback():
        exec(SAMPLES["serving-0"], names)
    # The one token of sequence "b" can only attend to itself.
    own_value = names["v"][100].repeat_interleave(4, 0)
    assert (names["out"][100] - own_value).abs().max() < own_value.abs().max() / 15
    assert names["cache"].free_pages == 63


def test_the_hand_written_example(capsys, no_fallback):
    with no_fallback():
        runpy.run_path(str(ROOT / "examples/hand_written.py"))
    printed = capsys.readouterr().out
    assert "1 of 1 attention sites fused" in printed
    assert float(printed.split()[-1]) > 0.997


@pytest.mark.usefixtures("interpreted_on_cpu")
def test_the_diffusion_example(capsys):
    pytest.importorskip("diffusers")
    example = runpy.run_path(str(ROOT / "examples/diffusion.py"))
    sites = fa_fused.report_of(example["transformer"]).sites
    assert {x.layer for x in sites if not x.fused} == {"single_transformer_blocks.3.attn"}
    wide, narrow = (
        {x.layer for x in sites if x.fused and x.query_dtype.itemsize == size} for size in (2, 1)
    )
    assert wide == narrow and len(narrow) == 5
    assert float(capsys.readouterr().out.split()[-1]) < 3 * numerics.MODEL_DTYPE


def test_the_batching_example_picks_what_the_model_would(capsys, no_fallback):
    example = runpy.run_path(str(ROOT / "examples/continuous_batching.py"))
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
    config = transformers.LlamaConfig(
        num_attention_heads=2, num_key_value_heads=1, initializer_range=0.1, **sizes
    )
    model = transformers.LlamaForCausalLM(config).to(DEVICE, torch.bfloat16).eval()
    lengths = (30, 100, 1, 17, 70, 5)
    requests = [example["Request"](torch.randint(64, (n,)).tolist(), n + 6) for n in lengths]
    with no_fallback():
        assert set(example["serve"](model, requests, None)) == set(requests)
    assert "compiled while serving: 0" in capsys.readouterr().out
    model.set_attn_implementation("sdpa")
    for request in requests:
        tokens = torch.tensor(request.tokens, device=DEVICE)
        logits = model(tokens[None]).logits[0, -7:-1].float()
        # FP8 may swap two close tokens. A token picked at random is 2.4 deviations behind.
        behind = logits.amax(1) - logits.gather(1, tokens[-6:, None])[:, 0]
        assert (behind < 0.5 * logits.std()).all()
