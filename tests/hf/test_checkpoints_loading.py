"""`from_pretrained`, on ModelOpt's, AutoFP8's and fine-grained checkpoints."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import fa_fused
from fa_fused.hf.checkpoints import convert_checkpoint, is_quantized_checkpoint
from fa_fused.scaled_linear import ScaledLinear
from support import numerics
from support.checkpoints import (
    MODELOPT,
    as_on_a_gpu,
    assert_same_rounding,
    assert_same_tensors,
    load_plainly,
    logits,
    save_fine_grained,
)
from support.compiling import DEVICE, PLAN, explain
from support.decoders import tiny_decoder, transformers

ATTENTION = "model.layers.0.self_attn"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(MODELOPT / "static", tmp_path / "static")


def known(name="static"):
    saved = load_file(MODELOPT / f"{name}.safetensors")
    return saved["tokens"], saved["logits"]


def edit(file, change):
    is_json = file.suffix == ".json"
    content = json.loads(file.read_text()) if is_json else load_file(file)
    change(content)
    file.unlink()  # the tensors are mapped from it
    file.write_text(json.dumps(content)) if is_json else save_file(content, file)


def assert_refused(model):
    def compared(model):
        return fa_fused.compare(model)(known()[0])

    for call in (fa_fused.hf.make_linears_traceable, fa_fused.optimize, compared):
        with pytest.raises(
            ValueError, match=r"without their scales.*fa_fused\.hf\.from_pretrained"
        ):
            call(model)


def in_autofp8s_format(folder, **changes):
    """It has the arithmetic of ModelOpt's static FP8, and keeps a cache's scales with attention."""
    fields = {"quant_method": "fp8", "activation_scheme": "static", "kv_cache_scheme": "static"}
    only_in_the_config(folder)
    edit(folder / "config.json", lambda config: config.update(quantization_config=fields | changes))

    def rename(tensors):
        for name in [name for name in tensors if name.endswith(("k_scale", "v_scale"))]:
            tensors[name.replace(f"{name[-7]}_proj.", "")] = tensors.pop(name)

    edit(folder / "model.safetensors", rename)


def only_in_its_own_file(folder):
    edit(folder / "config.json", lambda config: config.pop("quantization_config"))


def only_in_the_config(folder):
    (folder / "hf_quant_config.json").unlink()


def sharded(folder):
    tensors = load_file(folder / "model.safetensors")
    places = {name: f"model-{'scale' in name:d}.safetensors" for name in tensors}
    for file in set(places.values()):
        save_file({name: x for name, x in tensors.items() if places[name] == file}, folder / file)
    index = json.dumps({"metadata": {}, "weight_map": places})
    (folder / "model.safetensors.index.json").write_text(index)
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    "change", [only_in_its_own_file, only_in_the_config, sharded, in_autofp8s_format]
)
def test_static_fp8_rounds_as_modelopt_does(change, folder):
    change(folder)
    model, (tokens, expected) = fa_fused.hf.from_pretrained(folder), known()
    assert_same_rounding(logits(model, tokens), expected)
    assert convert_checkpoint(model) == (0, {}) and is_quantized_checkpoint(model)


def test_modelopt_by_token_rounds_as_its_library_does():
    tokens, expected = known("token")
    assert_same_rounding(logits(fa_fused.hf.from_pretrained(MODELOPT / "token"), tokens), expected)


def test_modelopt_is_one_graph_with_fused_static_quants():
    options = {"dtype": torch.bfloat16, "device_map": DEVICE}
    model, (tokens, expected) = fa_fused.hf.from_pretrained(MODELOPT / "static", **options), known()
    report = explain(logits, model, tokens.to(DEVICE), strict=True)
    assert len(report.graphs) == 1
    assert [(x.mask, x.output_quant.granularity) for x in report.sites] == [
        ("causal", "static")
    ] * 2
    assert numerics.relative_error(report.output.cpu(), expected) < numerics.FP8_BOTH


def test_options_reach_the_config_and_the_model(folder):
    options = {"attn_implementation": "eager", "num_hidden_layers": 1, "dtype": "float16"}
    model = fa_fused.hf.from_pretrained(folder.parent, subfolder="static", **options)
    found = model.config._attn_implementation, len(model.model.layers), model.dtype
    assert found == ("eager", 1, torch.float16)


def test_modelopt_keeps_its_state_dict_and_refuses_to_save(tmp_path, caplog):
    model = fa_fused.hf.from_pretrained(MODELOPT / "static")
    tensors = load_file(MODELOPT / "static" / "model.safetensors")
    assert_same_tensors(model.state_dict(), tensors)
    tensors[f"{ATTENTION}.k_proj.k_scale"] = tensors[f"{ATTENTION}.k_proj.k_scale"] * 2
    model.load_state_dict(tensors)
    assert_same_tensors(model.state_dict(), tensors)
    with pytest.raises(ValueError, match="quantized with modelopt and is not serializable"):
        model.save_pretrained(tmp_path / "saved")
    assert "copy the checkpoint's own folder" in caplog.text
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("layers", ["model.layers", ATTENTION])
def test_a_cache_is_a_plain_cast_only_if_no_layer_has_scales(layers, folder):
    def drop(tensors):
        for name in [name for name in tensors if name.startswith(layers)]:
            if name.endswith(("k_scale", "v_scale")):
                del tensors[name]

    edit(folder / "model.safetensors", drop)
    cache = transformers.DynamicCache()
    fa_fused.hf.from_pretrained(folder)(known()[0], past_key_values=cache)
    keys = cache.layers[0].keys
    assert torch.equal(keys, keys.to(torch.float8_e4m3fn).float()) == (layers != ATTENTION)


@pytest.mark.parametrize("change", [only_in_its_own_file, only_in_the_config])
def test_a_model_whose_scales_were_dropped_is_refused(change, folder):
    change(folder)
    model = load_plainly(folder, dtype=torch.bfloat16)
    assert_refused(model)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"quant_algo": "NVFP4"}, "quantized as NVFP4"),
        ({"quant_algo": "MIXED_PRECISION"}, "quantized as MIXED_PRECISION"),
        ({"kv_cache_quant_algo": "NVFP4"}, "cache is NVFP4"),
        ({"kv_cache_quant_algo": None}, "k_scale cannot be loaded"),
    ],
)
def test_other_algorithms_are_refused(fields, message, folder):
    only_in_its_own_file(folder)
    edit(folder / "hf_quant_config.json", lambda config: config["quantization"].update(fields))
    with pytest.raises(ValueError, match=message):
        fa_fused.hf.from_pretrained(folder)


@pytest.mark.parametrize("name", ["k_proj.k_bias", "q_proj.pre_quant_scale", "o_proj.input_scale"])
def test_a_scale_too_many_or_too_few_is_refused(name, folder):
    def toggle(tensors):
        if tensors.pop(f"{ATTENTION}.{name}", None) is None:
            tensors[f"{ATTENTION}.{name}"] = torch.ones(1)

    edit(folder / "model.safetensors", toggle)
    with pytest.raises(ValueError, match=name.partition(".")[2]):
        fa_fused.hf.from_pretrained(folder)


def test_modelopts_experts_are_refused(tmp_path):
    tiny_decoder("Mixtral", num_hidden_layers=1, num_local_experts=2).save_pretrained(tmp_path)
    shutil.copy(MODELOPT / "token" / "hf_quant_config.json", tmp_path)

    def quantize(tensors):
        for name in [name for name in tensors if "experts" in name]:
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = torch.ones(len(tensors[name]))

    edit(tmp_path / "model.safetensors", quantize)
    with pytest.raises(ValueError, match="as it does with experts"):
        fa_fused.hf.from_pretrained(tmp_path)


def test_fine_grained_fp8_stays_in_fp8_on_any_machine(tmp_path):
    folder, tokens = save_fine_grained(tmp_path), torch.randint(64, (2, 20), device=DEVICE)
    config = transformers.FineGrainedFP8Config(dequantize=True)
    expected = logits(fa_fused.hf.from_pretrained(folder, quantization_config=config), tokens)
    model = fa_fused.hf.from_pretrained(folder).to(DEVICE)
    assert sum(isinstance(x, ScaledLinear) for x in model.modules()) == 7
    report = explain(logits, model, tokens, strict=True)
    assert (len(report.graphs), report.sites[0].output_quant.granularity) == (1, "group")
    assert numerics.relative_error(report.output.cpu(), expected) < numerics.FP8_BOTH
    model.save_pretrained(tmp_path / "again")
    folders = tmp_path / "again", folder
    assert_same_tensors(*(load_file(x / "model.safetensors") for x in folders))
    saved, first = (json.loads((x / "config.json").read_text()) for x in folders)
    assert saved["quantization_config"] == first["quantization_config"]


def test_fine_grained_experts_are_left_to_transformers(tmp_path):
    folder = save_fine_grained(tmp_path, "Mixtral", num_local_experts=2, intermediate_size=256)
    ours, theirs = fa_fused.hf.from_pretrained(folder), load_plainly(folder)
    assert_same_tensors(ours.state_dict(), theirs.state_dict())
    assert list(map(type, ours.modules())) == list(map(type, theirs.modules()))


def test_a_dequantized_model_is_quantized_anew_with_a_warning_and_saves_as_it_runs(
    tmp_path, caplog
):
    config = transformers.FineGrainedFP8Config(dequantize=True)
    model = load_plainly(save_fine_grained(tmp_path), quantization_config=config).to(DEVICE)
    tokens = torch.randint(64, (2, 20))
    expected = logits(model, tokens)
    fa_fused.optimize(model, **PLAN).save_pretrained(tmp_path / "again")
    assert "rounds its weights a second time" in caplog.text
    saved = logits(load_plainly(tmp_path / "again").to(DEVICE), tokens)
    assert 0 < numerics.relative_error(saved, expected) < numerics.FP8_BOTH


def test_autofp8_keeps_its_state_dict_and_refuses_to_save(folder, tmp_path):
    in_autofp8s_format(folder)
    model = fa_fused.hf.from_pretrained(folder)
    assert_same_tensors(model.state_dict(), load_file(folder / "model.safetensors"))
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(tmp_path / "saved")


def test_autofp8_without_input_scales_finds_one_for_each_input(folder):
    def drop(tensors):
        for name in [name for name in tensors if name.endswith("input_scale")]:
            del tensors[name]

    in_autofp8s_format(folder, activation_scheme="dynamic")
    edit(folder / "model.safetensors", drop)
    tensors, name = load_file(folder / "model.safetensors"), f"{ATTENTION}.q_proj"
    weight = tensors[f"{name}.weight"].float() * tensors[f"{name}.weight_scale"]
    x = torch.randn(5, weight.shape[1])
    scale = x.abs().max() / 448
    expected = ((x / scale).to(torch.float8_e4m3fn).float() * scale) @ weight.T
    assert_same_rounding(fa_fused.hf.from_pretrained(folder).get_submodule(name)(x), expected)


@pytest.mark.parametrize(
    ("fields", "extra", "message"),
    [
        ({}, {f"{ATTENTION}.kv_scale": torch.ones(())}, "each need a scale of their own"),
        ({"activation_scheme": "dynamic"}, {}, "input_scale cannot be loaded"),
        ({"weight_block_size": [128, 128]}, {}, "names its block scales weight_scale"),
    ],
)
def test_autofp8_with_scales_that_would_be_lost_is_refused(fields, extra, message, folder):
    in_autofp8s_format(folder, **fields)
    edit(folder / "model.safetensors", lambda tensors: tensors.update(extra))
    with pytest.raises(ValueError, match=message):
        fa_fused.hf.from_pretrained(folder)


def test_autofp8_that_transformers_has_dequantized_is_refused(folder):
    in_autofp8s_format(folder)
    config = transformers.FineGrainedFP8Config(dequantize=True)
    assert_refused(load_plainly(folder, quantization_config=config))


@pytest.mark.parametrize("scheme", ["static", "dynamic"])
@pytest.mark.parametrize("junk", [0.01, 0.0, -1.0, float("nan")])
def test_autofp8_whose_scales_transformers_has_left_unset_is_refused(scheme, junk, folder):
    in_autofp8s_format(folder, activation_scheme=scheme)
    with as_on_a_gpu():
        model = load_plainly(folder)
    for name, x in model.named_parameters():
        if "scale" in name:
            x.data.fill_(junk)  # as if the memory had held this
    assert_refused(model if junk > 0 else copy.deepcopy(model))


def test_scales_that_the_user_has_put_back_are_taken(folder):
    in_autofp8s_format(folder, activation_scheme="dynamic")
    with as_on_a_gpu():
        model = load_plainly(folder)
    scales = {name: x for name, x in model.state_dict().items() if "scale" in name}
    model.load_state_dict({name: torch.ones_like(x) for name, x in scales.items()}, strict=False)
    assert fa_fused.hf.make_linears_traceable(model) == 14


def test_any_other_model_loads_as_the_class_that_it_was(tmp_path):
    encoder = tiny_decoder().model.cpu()
    encoder.save_pretrained(tmp_path)
    model = fa_fused.hf.from_pretrained(tmp_path)
    assert type(model) is type(encoder) and not is_quantized_checkpoint(model)
    assert_same_tensors(model.state_dict(), encoder.state_dict())
