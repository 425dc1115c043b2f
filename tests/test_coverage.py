"""Tiny configs of well-known models, unmodified: exact fusion counts, and agreement with eager.

The table in docs/support.md is this file's `MODELS`.
"""

from pathlib import Path

import pytest
import torch

from fa_fused.scaled_linear import ScaledLinear
from support import numerics
from support.compiling import DEVICE, explain

transformers = pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 64, "vocab_size": 64, "pad_token_id": 0}
WINDOWED = DECODER | {"sliding_window": 16}
LATENT = {"num_key_value_heads": 2, "vocab_size": 64, "q_lora_rank": 32, "kv_lora_rank": 32}
LATENT |= {"qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 64}
# name: (class prefix, config, the masks of its two layers, prologue)
MODELS = {
    "Llama": ("Llama", DECODER, "causal", "rope"),
    "Qwen2": ("Qwen2", DECODER, "causal", "rope"),
    "Qwen3": ("Qwen3", DECODER, "causal", "norm + rope"),
    "Mistral": ("Mistral", WINDOWED, "causal + ranges", "rope"),
    "Gemma 2": ("Gemma2", WINDOWED | {"attn_logit_softcapping": 0.5}, "both", "rope"),
    "Gemma 3": ("Gemma3Text", WINDOWED | {"sliding_window_pattern": 2}, "both", "norm + rope"),
    "Phi-3": ("Phi3", DECODER, "causal", "rope"),
    "gpt-oss": (
        "GptOss",
        WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2},
        "both",
        "rope",
    ),
    "GPT-2": ("GPT2", {"n_embd": 128, "n_layer": 2, "n_head": 2, "vocab_size": 64}, "causal", None),
    "BLOOM": (
        "Bloom",
        {"hidden_size": 128, "n_layer": 2, "n_head": 2, "vocab_size": 64},
        "additive",
        None,
    ),
    "DeBERTa-v2": ("DebertaV2", SIZES | {"vocab_size": 64}, "none", None),
    "BERT": ("Bert", SIZES | {"vocab_size": 64}, "none", None),
    "ViT": ("ViT", SIZES | {"image_size": 24, "patch_size": 4}, "none", None),
}


def build(name, attention, has_fp8):
    prefix, sizes = MODELS[name][:2]
    config = getattr(transformers, f"{prefix}Config")(initializer_range=0.05, **sizes)
    options = {"experts_implementation": "batched_mm"} if name == "gpt-oss" else {}
    model = transformers.AutoModel.from_config(config, attn_implementation=attention, **options)
    model = model.to(DEVICE, torch.bfloat16).eval()
    for path, module in list(model.named_modules()) if has_fp8 else ():
        if isinstance(module, transformers.Conv1D):
            weight, bias, module = module.weight.T, module.bias, torch.nn.Linear(1, 1)
            module.weight, module.bias = torch.nn.Parameter(weight.contiguous()), bias
        if isinstance(module, torch.nn.Linear):
            model.set_submodule(path, ScaledLinear.quantizing(module, "tensor"))
    return model


@pytest.mark.parametrize("has_fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", MODELS)
def test_every_layer_fuses(name, attention, has_fp8):
    if attention == "sdpa" and not getattr(transformers, f"{MODELS[name][0]}Model")._supports_sdpa:
        pytest.skip("transformers has no SDPA for this model")
    model = build(name, attention, has_fp8)
    inputs = torch.randint(64, (2, 40), device=DEVICE)
    if name == "ViT":
        inputs = torch.randn(2, 3, 24, 24).to(DEVICE, torch.bfloat16)
    options = {} if name in ("BERT", "DeBERTa-v2", "ViT") else {"use_cache": False}

    def run(inputs):
        return model(inputs, **options)[0]

    report = explain(run, inputs, strict=True)
    *_, mask, prologue = MODELS[name]
    masks = ["causal + ranges", "causal"] if mask == "both" else [mask] * 2
    assert [(site.fused, site.mask) for site in report.sites] == [(True, mask) for mask in masks]
    assert [site.output_quant is not None for site in report.sites] == [has_fp8] * 2
    assert [site.prologue for site in report.sites] == [prologue] * 2
    assert not report.unmatched
    if mask != "additive":
        assert not any("40,40]" in graph or "37,37]" in graph for graph in report.graphs)
    limit = numerics.FP8_BOTH if has_fp8 else 2 * numerics.MODEL_DTYPE
    assert numerics.relative_error(report.output, run(inputs)) < limit


@pytest.mark.parametrize(
    ("prefix", "sizes", "reason"),
    [
        ("Llama4Text", DECODER | {"moe_layers": [], "intermediate_size_mlp": 64}, "follows RoPE"),
        ("DeepseekV3", SIZES | LATENT, "comes from `query_states = torch.cat("),
    ],
    ids=["Llama 4", "DeepSeek-V3"],
)
def test_a_prologue_that_stays_with_inductor_has_its_reason(prefix, sizes, reason):
    config = getattr(transformers, f"{prefix}Config")(**sizes | {"num_hidden_layers": 1})
    model = transformers.AutoModel.from_config(config).to(DEVICE, torch.bfloat16).eval()
    tokens = torch.randint(64, (2, 40), device=DEVICE)
    (site,) = explain(lambda: model(tokens, use_cache=False)[0], strict=True).sites
    assert site.fused and reason in site.prologue_reason


def test_the_docs_list_these_models():
    page = (Path(__file__).parents[1] / "docs/support.md").read_text()
    for name, (*_, mask, prologue) in MODELS.items():
        masks = "causal + ranges, causal" if mask == "both" else mask
        assert f"| {name} | {masks} | {prologue or '-'} |" in page
