"""The `fa-fused` command."""

import argparse
import importlib.metadata
import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch

from fa_fused import cli
from fa_fused.cli import main
from fa_fused.cli.bench import _optimized, measure
from fa_fused.cli.check import _tokens
from support.compiling import DEVICE, PLAN
from support.decoders import tiny_config, tiny_decoder, transformers

PROSE = "the quick brown fox jumps over a lazy dog , and then it sleeps in the café . "


@pytest.fixture
def folder(tmp_path):
    """A config, and no weights."""
    tiny_config().save_pretrained(tmp_path)
    return str(tmp_path)


def test_doctor_gives_each_backend_a_verdict(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    verdicts = {
        line.split()[0] for line in printed.splitlines() if "  yes" in line or "  no: " in line
    }
    assert verdicts == {"cuda", "cudnn", "flash", "triton", "trtllm", "reference"}
    assert ("not on an NVIDIA GPU" in printed) != torch.cuda.is_available()


@pytest.mark.parametrize(
    ("version", "verdict"),
    [
        (None, "vLLM is not installed"),
        ("0.9.2", "it needs vLLM 0.26 or newer"),
        ("0.26.0", "pick it with --attention-backend CUSTOM"),
        ("0.100.1rc1+cu130", "pick it with --attention-backend CUSTOM"),
    ],
)
def test_doctor_says_whether_the_vllm_plug_in_can_serve(capsys, monkeypatch, version, verdict):
    def version_of(package):
        if package == "vllm" and version:
            return version
        raise importlib.metadata.PackageNotFoundError(package)

    monkeypatch.setattr(importlib.metadata, "version", version_of)
    main(["doctor"])
    assert capsys.readouterr().out.endswith(f"vLLM plug-in: {verdict}\n")


def test_explain_needs_no_weights(folder, capsys):
    assert (
        main(["explain", folder, "--tokens", "8192", "--target", "sm90", "--json", "--graph"]) == 0
    )
    found = json.loads(capsys.readouterr().out)
    routes = [(s["layer"], s["backend"], s["query_dtype"], s["reason"]) for s in found["sites"]]
    assert routes == [
        (f"layers.{i}.self_attn", "cuda", "torch.float8_e4m3fn", None) for i in (0, 1)
    ]
    assert "fa_fused.attention" in found["graphs"][0]
    assert len(found["quants"]) == 6


def test_explain_a_decode_step_for_another_gpu(folder, capsys, caplog):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*past_key_values")
        assert main(["explain", folder, "--decode", "--target", "sm80", "--layers", "1"]) == 0
    printed = capsys.readouterr().out
    assert "past_key_values" not in caplog.text
    assert "1 of 1 attention sites fused" in printed
    assert "sm80 has no FP8 instructions" in printed


def explained(folder, capsys, *flags):
    code = main(["explain", str(folder), "--json", "--layers", "1", "--target", "sm90", *flags])
    printed = capsys.readouterr()
    assert code == 0, printed.err
    return json.loads(printed.out)


def fp8(strategy, **more):
    return {"type": "float", "num_bits": 8, "strategy": strategy, **more}


def compressed(weights, inputs, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": group}, **more}


BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
STATIC = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["mlp"]}
CT_BLOCKS = compressed(
    fp8("block", block_structure=[128, 128]), fp8("group", group_size=128, dynamic=True)
)


@pytest.mark.parametrize(
    ("described", "flags", "quant", "linears"),
    [
        (BLOCKS, [], "group", 7),
        (BLOCKS, ["--fp8", "token"], "token", 7),
        (STATIC, [], "static", 4),
        (CT_BLOCKS, [], "group", 7),
        (compressed(fp8("tensor"), fp8("tensor"), ignore=["re:.*down_proj"]), [], "static", 6),
        (compressed(fp8("channel"), None), [], "None", 0),
        ({"quant_method": "gptq", "bits": 4}, [], "None", 0),
    ],
)
def test_explain_follows_the_quantization_config(
    described, flags, quant, linears, tmp_path, capsys
):
    sizes = {
        "hidden_size": 512,
        "intermediate_size": 512,
        "head_dim": 128,
        "num_attention_heads": 4,
    }
    tiny_config(quantization_config=described, **sizes).save_pretrained(tmp_path)
    found = explained(tmp_path, capsys, *flags)
    assert quant in str(found["sites"][0]["output_quant"]) and len(found["linears"]) == linears


def test_explain_reads_modelopts_own_file(folder, capsys):
    fields = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    described = {"quantization": fields | {"exclude_modules": ["model.layers.0.mlp*"]}}
    Path(folder, "hf_quant_config.json").write_text(json.dumps(described))
    found = explained(folder, capsys, "--decode")
    (site,) = found["sites"]
    assert "static" in site["output_quant"] and site["query_dtype"] == "torch.float8_e4m3fn"
    assert len(found["linears"]) == 4


def multimodal():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    text = tiny_config("Gemma3Text").to_dict()
    return transformers.Gemma3Config(text_config=text, vision_config=vision, image_token_index=5)


@pytest.mark.parametrize(
    ("make", "flags", "sites", "linears"),
    [
        (multimodal, [], 1, 7),
        (transformers.T5Config, [], 3, 14),  # it keeps `wo` in fp32
        (transformers.WhisperConfig, [], 3, 16),
        (transformers.WhisperConfig, ["--decode"], 2, 8),
        (transformers.GPT2Config, [], 1, 4),
    ],
)
def test_explain_takes_other_kinds_of_config(make, flags, sites, linears, tmp_path, capsys):
    make().save_pretrained(tmp_path)
    found = explained(tmp_path, capsys, *flags)
    assert (len(found["sites"]), len(found["linears"])) == (sites, linears)


def test_explain_finds_a_pipelines_denoiser(tmp_path, capsys):
    diffusers = pytest.importorskip("diffusers")
    with torch.device("meta"):
        diffusers.FluxTransformer2DModel(guidance_embeds=True).save_config(tmp_path / "transformer")
    routes = {x["layer"]: x["query_dtype"] for x in explained(tmp_path, capsys)["sites"]}
    blocks = "transformer_blocks.0.attn", "single_transformer_blocks.0.attn"
    assert routes == dict.fromkeys(blocks, "torch.float8_e4m3fn")


def test_explain_takes_the_names_that_check_prints(folder, capsys, monkeypatch, caplog):
    monkeypatch.setenv("FA_FUSED_SKIP_LAYERS", "model.layers.0.self_attn")
    assert explained(folder, capsys)["sites"][0]["reason"] == "skip_layers names it"
    assert "matches no layer" not in caplog.text


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"fa-fused {importlib.metadata.version('fa-fused')}\n"


def with_tokenizer(folder):
    """It knows the words of `PROSE`, which is saved beside it."""
    import tokenizers

    words = {word: index for index, word in enumerate(dict.fromkeys(["?", *PROSE.split()]))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    (folder / "text.txt").write_text(PROSE * 5, "utf-8-sig")
    tokens = torch.tensor([words[word] for word in PROSE.split() * 5], device=DEVICE)
    return ["check", str(folder), "--text", str(folder / "text.txt")], tokens


def figures(printed):
    """The first table's, by row."""
    rows = [line.rsplit(maxsplit=4) for line in printed.split("\n\n")[0].splitlines()[1:]]
    return {name: [float(x.rstrip("%")) for x in numbers] for name, *numbers in rows}


def test_check(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    model = tiny_decoder()
    model.model.layers[0].self_attn.o_proj.weight.mul_(0.05)
    model.model.layers[1].self_attn.q_proj.weight.mul_(8)
    model.save_pretrained(tmp_path)
    command, tokens = with_tokenizer(tmp_path)
    flags = ["--tokens", "32", "--batch", "4", "--plot", str(tmp_path / "layers.png")]
    assert main([*command, *flags, "--max-error", "1"]) == 0
    printed, rows = capsys.readouterr().out, tokens[:64].view(2, 32)
    model = type(model).from_pretrained(tmp_path).to(DEVICE)  # whose RoPE is in fp32 again
    loaded, linears, compiled, cache = figures(printed).values()
    assert loaded == pytest.approx([0, 0, 100, model(rows, labels=rows).loss.exp().item()], 1e-3)
    # The linears' rounding is the larger part, and the later rows may move either way from it.
    assert linears[0] > 0.01 and linears not in (compiled, cache)
    assert [compiled[0], cache[0]] == pytest.approx([linears[0]] * 2, rel=0.5)
    assert printed.index("layers.1.self_attn") < printed.index("layers.0.self_attn")
    assert printed.endswith(
        "2 of 2 attention layers take 8 bits.\nFor an error of at most 1, skip no layer\n"
    )
    assert (tmp_path / "layers.png").read_bytes().startswith(b"\x89PNG")


def test_check_gives_each_row_its_special_tokens(tmp_path):
    import tokenizers

    tokens = with_tokenizer(tmp_path)[1].tolist()
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    special = [("<s>", 62), ("</s>", 63)]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", None, special
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    options = argparse.Namespace(model=str(tmp_path), batch=2, text="text.txt")
    rows = [[62, *tokens[first : first + 8], 63] for first in (0, 8)]
    assert _tokens(options, PROSE * 5, 10).tolist() == rows
    assert _tokens(options, PROSE * 5, 4096).tolist() == [[62, *tokens, 63]]


def test_check_prints_a_setting_that_meets_the_budget(tmp_path, capsys, monkeypatch):
    model = tiny_decoder()
    model.model.layers[0].self_attn.o_proj.weight.mul_(0.05)
    model.model.layers[1].self_attn.q_proj.weight.mul_(8)
    model.save_pretrained(tmp_path)
    command = [*with_tokenizer(tmp_path)[0], "--fp8", "none"]
    monkeypatch.setenv("FA_FUSED_FP8_ATTENTION", "always")
    assert main(command) == 0
    budget = 0.8 * figures(capsys.readouterr().out)["compiled"][0]
    assert main([*command, "--max-error", str(budget)]) == 0
    monkeypatch.setenv(*capsys.readouterr().out.split()[-1].split("="))
    assert main(command) == 0
    assert figures(capsys.readouterr().out)["compiled"][0] <= budget


def test_check_keeps_a_checkpoints_own_linears(tmp_path, capsys):
    shutil.copytree(Path(__file__).parent / "hf/modelopt/static", tmp_path, dirs_exist_ok=True)
    assert main(with_tokenizer(tmp_path)[0]) == 0
    assert list(figures(capsys.readouterr().out)) == ["as loaded", "compiled"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "has no text"),
        (b"caf\xe9", "in UTF-8"),
        ("the quick fox".encode("utf-16-le"), "NUL bytes"),
        (b"the fox", "only 2 tokens"),
        (None, "weights"),
    ],
)
def test_check_names_what_is_wrong_with_its_input(content, cause, folder, capsys):
    command, _ = with_tokenizer(Path(folder))
    if content:
        Path(command[-1]).write_bytes(content)
    assert main(command) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        (None, [], "found no config.json"),
        ("{", [], "config.json: Expecting property name"),
        ({"model_type": "unheard-of"}, [], "does not recognize this architecture"),
        ({"model_type": "gpt2", "n_layer": 1}, ["--tokens", "2000"], "only 1024 positions"),
        ({"model_type": "bert", "num_hidden_layers": 1}, ["--decode"], "has no decode step"),
        ({"model_type": "llama", "num_key_value_heads": 5}, ["--layers", "1"], "30"),
        ({"model_type": "gpt2", "n_head": 7}, [], "must be divisible"),
    ],
)
def test_an_error_names_its_real_cause(config, flags, cause, tmp_path, capsys):
    if config:
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / "config.json").write_text(text)
    assert main(["explain", str(tmp_path), *flags]) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert cause in line and ("Give a hub name" in line) == (config is None)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["explain", "/no/such/folder"], "Give a hub name or a folder"),
        (["bench", "FOLDER"], "--random" if torch.cuda.is_available() else "works without one"),
        (["bench", "FOLDER", "--plot", "FOLDER"], "--plot|name a new file"),
    ],
)
def test_an_error_is_one_line_with_its_remedy(arguments, remedy, folder, capsys):
    assert main([folder if word == "FOLDER" else word for word in arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert any(words in line for words in remedy.split("|"))


def test_a_wrong_setting(folder, capsys, monkeypatch):
    monkeypatch.setenv("FA_FUSED_STRICT", "maybe")
    assert main(["explain", folder]) == 1
    assert "FA_FUSED_STRICT; valid: true" in capsys.readouterr().err


@pytest.mark.usefixtures("interpreted_on_cpu")
@pytest.mark.parametrize("kind", ["static scales", "encoder-decoder", "diffusers"])
def test_bench_runs_each_kind_of_model(kind, tmp_path, monkeypatch):
    """On a CPU, the stock side runs eagerly."""
    phases = ["prefill", "generate"]
    if kind == "static scales":
        tiny_config(quantization_config=STATIC).save_pretrained(tmp_path)
        phases.insert(1, "decode")
    elif kind == "encoder-decoder":
        sizes = {"d_model": 128, "d_ff": 128, "num_heads": 2, "vocab_size": 64}
        transformers.T5Config(decoder_start_token_id=0, **sizes).save_pretrained(tmp_path)
    else:
        pytest.importorskip("support.diffusion").BUILDERS["Wan"]()[0].save_config(tmp_path)
        phases.pop()
    if DEVICE == "cpu":
        monkeypatch.setenv("FA_FUSED_TARGET", PLAN["target"])
        monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda _, x, *a, **k: x)
    flags = ["--random", "--layers", "1", "--tokens", "16", "--new-tokens", "3"]
    results = measure(cli._parser().parse_args(["bench", str(tmp_path), *flags]), DEVICE, "sm90")
    assert list(results) == [(x, side) for x in phases for side in ("stock Inductor", "fa_fused")]
    assert all(x.milliseconds > 0 and (x.error or 0) < 0.12 for x in results.values())


@pytest.mark.parametrize(
    ("flags", "attention", "mlp"),
    [
        ([], "Tensor", "Parameter"),
        (["--fp8", "token"], "Float8Tensor", "Float8Tensor"),
        (["--fp8", "none"], "Parameter", "Parameter"),
    ],
)
def test_bench_quantizes_what_it_is_asked_to(flags, attention, mlp, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FA_FUSED_TARGET", "sm90")
    tiny_config(quantization_config=STATIC).save_pretrained(tmp_path)
    options = cli._parser().parse_args(["bench", str(tmp_path), "--random", *flags])
    layer = _optimized(options, DEVICE, "sm90")[0].model.layers[0]
    weights = layer.self_attn.q_proj.weight, layer.mlp.up_proj.weight
    assert [type(x).__name__ for x in weights] == [attention, mlp]
    assert "no FP8 linears" not in caplog.text


@pytest.mark.gpu
def test_bench(folder, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "times.png"
    assert main(["bench", folder, "--random", "--layers", "1", "--plot", str(plot)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[0] for row in rows] == 2 * ["prefill"] + 2 * ["decode"] + 2 * ["generate"]
    assert all(float(row[-1]) < 0.12 for row in rows)
    assert plot.read_bytes().startswith(b"\x89PNG")
