"""Unmodified transformers models, with torchao's FP8 linears."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fa_fused
from support import linears, numerics, routes
from support.compiling import DEVICE, PLAN, explain, explain_on_cpu

transformers = pytest.importorskip("transformers")
ao = pytest.importorskip("torchao.quantization")

# Every FP8 linear turns a last-bit difference into a whole step for a few of its inputs.
FP8_MODEL = 0.08


def tiny_llama():
    config = transformers.LlamaConfig(
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=64,
        initializer_range=0.03,
    )
    return transformers.LlamaModel(config).to(DEVICE, torch.bfloat16).eval()


def quantize(module, recipe):
    if recipe == "static":
        from torchao.prototype.quantization.quant_api import (
            Float8StaticActivationFloat8WeightConfig as Static,
        )

        scale = torch.full((1, 1, 1), 0.02, device=DEVICE)
        ao.quantize_(module, Static(act_quant_scale=scale, set_inductor_config=False))
        return
    # What quantize_ makes for a dynamic recipe, without its check for a GPU.
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    granularity = {"tensor": ao.PerTensor(), "token": ao.PerRow()}[recipe]
    for linear in (m for m in module.modules() if isinstance(m, torch.nn.Linear)):
        weight = ao.Float8Tensor.from_hp(
            linear.weight,
            granularity=granularity,
            mm_config=ao.Float8MMConfig(),
            act_quant_kwargs=QuantizeTensorToFloat8Kwargs(granularity=granularity),
        )
        linear.weight = torch.nn.Parameter(weight, requires_grad=False)


@pytest.mark.parametrize("recipe", ["static", "tensor", "token"])
def test_llama_prefill(recipe):
    if recipe == "token" and DEVICE == "cpu" and torch.__version__ < "2.14":
        pytest.skip("this torch has no row-wise FP8 matmul on a CPU")
    model = tiny_llama()
    quantize(model, recipe)
    tokens = torch.randint(64, (2, 48), device=DEVICE)
    report = fa_fused.explain(model, fp8_attention="always", **PLAN)(tokens, use_cache=False)
    assert [(s.layer, s.mask, s.output_quant.granularity, s.reason) for s in report.sites] == [
        (f"layers.{index}.self_attn", "causal", recipe, None) for index in range(2)
    ]
    assert "48,48]" not in report.graphs[0]
    expected = model(tokens, use_cache=False).last_hidden_state
    assert numerics.relative_error(report.output.last_hidden_state, expected) < 1.5 * FP8_MODEL


@pytest.mark.parametrize("recipe", ["tensor", "token"])
def test_a_decoded_layer_has_four_linear_nodes(recipe):
    model = tiny_llama()
    quantize(model, recipe)
    tokens = torch.randint(64, (1, 1), device=DEVICE)
    report = fa_fused.explain(model, strict=True, **PLAN)(tokens, use_cache=False)
    assert [site.backend for site in report.linears] == ["cuda"] * 14
    nodes = [line for line in report.graphs[0].splitlines() if "fa_fused.linear" in line]
    assert ["feeds_attention" in line for line in nodes] == [True, False, False, False] * 2
    assert ["activation='silu'" in line for line in nodes] == [False, False, True, False] * 2
    expected = linears.eagerly(lambda: model(tokens, use_cache=False).last_hidden_state)
    assert numerics.relative_error(report.output.last_hidden_state, expected) < 1.5 * FP8_MODEL


def test_llama_with_a_static_cache_and_left_padding():
    model = tiny_llama()
    backend = fa_fused.backend(strict=True, **PLAN)
    compiled = torch.compile(model, backend=backend, dynamic=False)
    caches = [transformers.StaticCache(model.config, max_cache_len=300) for _ in range(2)]
    for cache in caches:
        cache.early_initialization(2, 2, 64, torch.bfloat16, torch.device(DEVICE))
    padding = (torch.arange(300, device=DEVICE) >= torch.tensor([[0], [7]], device=DEVICE)).long()
    for length in (20, 1, 1):
        tokens = torch.randint(64, (2, length), device=DEVICE)
        ours, theirs = (
            run(tokens, attention_mask=padding, past_key_values=cache).last_hidden_state[:, -13:]
            for run, cache in zip((compiled, model), caches, strict=True)
        )
        assert numerics.relative_error(ours, theirs) < 3 * numerics.MODEL_DTYPE


@pytest.mark.download
def test_all_30_layers_of_smollm2_fuse():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval()
    quantize(model.model.layers, "tensor")
    text = "The capital of Italy is Rome. The capital of Spain is Madrid. The capital of France is"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(text, return_tensors="pt").input_ids
    report = explain_on_cpu(
        lambda tokens: model(tokens, use_cache=False).logits,
        tokens,
        target="sm90",
        fp8_attention="always",
    )
    assert [(site.fused, site.reason) for site in report.sites] == [(True, None)] * 30
    assert tokenizer.decode(report.output[0, -1].argmax()) == " Paris"


@pytest.mark.download
def test_minilm_keeps_its_embeddings_in_fp8():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float16).to(DEVICE).eval()
    sentences = [
        "Hello.",
        "A compiler may change how a program runs, but not what it computes.",
        "The ferry leaves at dawn, unless the fog is too thick to see the lighthouse. " * 3,
        " ".join(f"On day {day} the river rose by {day % 7} centimetres." for day in range(20)),
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(sentences, padding=True, return_tensors="pt").to(DEVICE)

    def embed(tokens, mask):
        hidden = model(tokens, attention_mask=mask).last_hidden_state.float()
        return (hidden * mask[..., None]).sum(1)

    inputs = batch.input_ids, batch.attention_mask
    report = explain(embed, *inputs, fp8_attention="always")
    assert [(s.query_dtype, s.mask) for s in report.sites] == [(torch.float8_e4m3fn, "padding")] * 6
    cosine = F.cosine_similarity(report.output, embed(*inputs))
    print("cosine to eager:", cosine.tolist())
    assert cosine.min() >= 0.999


@pytest.mark.gpu
def test_generate_under_cuda_graphs():
    model = transformers.LlamaForCausalLM(tiny_llama().config).to("cuda", torch.bfloat16).eval()
    tokens = torch.randint(64, (2, 20), device="cuda")
    padding = (torch.arange(20, device="cuda") >= torch.tensor([[0], [7]], device="cuda")).long()
    graphs_before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    ours = model.generate(
        tokens,
        attention_mask=padding,
        max_new_tokens=12,
        min_new_tokens=12,
        cache_implementation="static",
        compile_config=transformers.CompileConfig(backend=fa_fused.backend(strict=True)),
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs_before
    padding = F.pad(padding, (0, 11), value=1)
    positions = (padding.cumsum(1) - 1).clamp(min=0)
    eager = model(ours.sequences[:, :-1], attention_mask=padding, position_ids=positions).logits
    error = numerics.relative_error(torch.stack(ours.logits, 1), eager[:, -12:])
    assert error < 3 * numerics.MODEL_DTYPE


@pytest.mark.gpu
@pytest.mark.download
@pytest.mark.parametrize("backend", ["triton", pytest.param("cuda", marks=pytest.mark.hopper)])
@pytest.mark.parametrize("query_dtype", [torch.float8_e4m3fn, torch.int8])
def test_kernels_round_as_reference_does_on_real_activations(backend, query_dtype):
    """benchmarks/accuracy.py measures through `reference`, and this ties the kernels to that."""
    name, errors = "HuggingFaceTB/SmolLM2-135M-Instruct", []

    def attend(module, q, k, v, mask, **_):
        options = {"causal": True, "query_dtype": query_dtype}
        out = routes.run(backend, q, k, v, **options).out
        emulated = routes.run("reference", q, k, v, imitates=backend, **options).out
        errors.append(numerics.relative_error(out, emulated))
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("checked", attend)
    options = {"num_hidden_layers": 2, "attn_implementation": "checked", "dtype": torch.bfloat16}
    model = transformers.AutoModel.from_pretrained(name, **options).cuda()
    text = Path(__file__).read_text()
    model(
        transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.cuda()
    )
    assert len(errors) == 2
    assert max(errors) < routes.SAME_ROUNDING
