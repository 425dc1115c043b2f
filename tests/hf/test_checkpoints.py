"""Conversion of compressed-tensors' checkpoints, and of transformers' own FP8 linears."""

import copy
import io
import sys
import types
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fa_fused
from fa_fused.hf.checkpoints import convert_checkpoint, is_quantized_checkpoint
from fa_fused.scaled_linear import ScaledLinear
from support import numerics
from support.checkpoints import (
    assert_same_rounding,
    assert_same_tensors,
    load_plainly,
    logits,
    save_compressed,
)
from support.compiling import DEVICE, explain
from support.decoders import tiny_decoder, transformers

# The arguments of `save_compressed`, and the granularity of the output quant.
FORMATS = {
    "static": (("FP8",), "static"),
    "token": (("FP8_DYNAMIC",), "token"),
    "block": (("FP8_BLOCK",), "group"),
    "cache": (("FP8", "tensor"), "static"),
    "cache and queries by head": (("FP8", "attn_head", True), "static"),
}
O_PROJ = "model.layers.0.self_attn.o_proj"


@pytest.fixture
def tokens():
    return torch.randint(64, (4, 10))


@pytest.mark.parametrize("name", FORMATS)
def test_it_rounds_as_the_library_does(name, tmp_path, tokens):
    folder = save_compressed(tmp_path, *FORMATS[name][0], dtype=torch.float32)
    model, used = load_plainly(folder), load_plainly(folder)
    expected = logits(used, tokens)
    for each in (model, used):  # the second has been decompressed by its first call
        assert convert_checkpoint(each) == (7, {})
        assert convert_checkpoint(each) == (0, {})
        assert is_quantized_checkpoint(each)
        assert_same_rounding(logits(each, tokens), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_a_layer_is_one_graph_with_a_fused_output_quant(name, tmp_path, tokens):
    arguments, granularity = FORMATS[name]
    folder, tokens = save_compressed(tmp_path, *arguments), tokens.to(DEVICE)
    model, expected = load_plainly(folder).to(DEVICE), logits(load_plainly(folder), tokens)
    assert fa_fused.hf.make_linears_traceable(model) == 7
    report = explain(logits, model, tokens, strict=True)
    (site,) = report.sites
    assert (len(report.graphs), site.mask) == (1, "causal")
    assert site.output_quant.granularity == granularity
    if name != "block":
        assert [x[-6:] for x in report.linears[0].fused_with[-2:]] == ["k_proj", "v_proj"]
    assert numerics.relative_error(report.output.cpu(), expected) < numerics.FP8_BOTH


def test_without_the_helper_attention_fuses_and_the_report_names_the_break(tmp_path, tokens):
    model = load_plainly(save_compressed(tmp_path, "FP8_DYNAMIC")).to(DEVICE)
    expected = logits(model, tokens)
    report = explain(logits, model, tokens.to(DEVICE))
    (site,) = report.sites
    assert (site.fused, site.output_quant) == (True, None)
    assert "no FP8 quant follows in this graph, which breaks at" in site.reason
    assert numerics.relative_error(report.output, expected) < numerics.FP8_BOTH


@pytest.mark.parametrize("name", ["block", "cache and queries by head"])
def test_it_saves_the_checkpoint_that_it_was(name, tmp_path, tokens):
    folder = save_compressed(tmp_path / "first", *FORMATS[name][0])
    model = load_plainly(folder).to(DEVICE)
    convert_checkpoint(model)
    model.save_pretrained(tmp_path / "second")
    saved = load_file(tmp_path / "second" / "model.safetensors")
    assert_same_tensors(saved, load_plainly(folder).state_dict())
    again = load_plainly(tmp_path / "second")
    assert torch.equal(logits(again, tokens), logits(load_plainly(folder), tokens))


@pytest.mark.parametrize("why", ["it has run", "a linear stays"])
def test_it_saves_what_loads_once_the_library_has_decompressed(why, tmp_path, tokens):
    folder = save_compressed(tmp_path / "first", "FP8", "tensor")
    model, expected = load_plainly(folder), logits(load_plainly(folder), tokens)
    if why == "it has run":
        logits(model, tokens)
    else:
        model.get_submodule(O_PROJ).register_forward_hook(lambda *_: None)
    convert_checkpoint(model)
    before = logits(model, tokens)
    model.save_pretrained(tmp_path / "second")
    assert torch.equal(logits(load_plainly(tmp_path / "second"), tokens), expected)
    model.load_state_dict(model.state_dict())
    assert torch.equal(logits(model, tokens), before)


def test_a_state_dict_can_give_linears_that_share_a_scale_their_own(tmp_path):
    model = load_plainly(save_compressed(tmp_path))
    convert_checkpoint(model)
    state = copy.deepcopy(model.state_dict())
    state["model.layers.0.self_attn.k_proj.input_scale"] *= 2
    model.load_state_dict(state)
    assert_same_tensors(model.state_dict(), state)


def test_casts_moves_and_copies_keep_codes_and_scales(tmp_path, tokens):
    model = load_plainly(save_compressed(tmp_path, "FP8", "attn_head", True, dtype=torch.float32))
    convert_checkpoint(model)
    expected, file = logits(model, tokens), io.BytesIO()
    torch.save(model, file)
    for each in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(logits(each, tokens), expected)

    def quantized(model):
        return {k: x for k, x in model.state_dict().items() if "proj" in k or "scale" in k}

    for dtype in (torch.bfloat16, torch.float16):
        cast = copy.deepcopy(model).to(DEVICE)
        cast = cast.half() if dtype == torch.float16 else cast.to(dtype)
        assert_same_tensors(quantized(cast), quantized(model))
        result = logits(cast, tokens)
        assert result.dtype == dtype
        assert numerics.relative_error(result.cpu(), expected) < numerics.FP8_BOTH


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def rotate(model):
    from compressed_tensors import transform

    place = transform.TransformArgs(targets=[O_PROJ], location="input")
    scheme = transform.TransformScheme(type="hadamard", apply=[place])
    transform.apply_transform_config(model, transform.TransformConfig(config_groups={"u": scheme}))


def wrap(linear):
    inner = linear.forward
    linear.forward = types.MethodType(lambda _, x: inner(x) * 2, linear)


def change(what):
    return lambda model: what(model.get_submodule(O_PROJ))


CHANGES = {
    "hook": change(lambda x: x.register_forward_hook(lambda _, __, out: out * 2)),
    "forward of its own": change(wrap),
    "Doubled": change(lambda x: setattr(x, "__class__", Doubled)),
    "switched off": change(lambda x: setattr(x, "quantization_enabled", False)),
    "transform": rotate,
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_linear_that_does_more_keeps_doing_it(reason, tmp_path, tokens):
    folder = save_compressed(tmp_path, dtype=torch.float32)
    model, plain = load_plainly(folder), load_plainly(folder)
    for each in (model, plain):
        CHANGES[reason](each)
    replaced, left = convert_checkpoint(model)
    assert (replaced, list(left)) == (6, [O_PROJ])
    assert reason in left[O_PROJ]
    assert_same_rounding(logits(model, tokens), logits(plain, tokens))


def test_attention_whose_keys_have_a_hook_keeps_it(tmp_path, tokens):
    folder = save_compressed(tmp_path, "FP8", "tensor", dtype=torch.float32)
    from compressed_tensors.modeling import register_key_hook

    model, plain = load_plainly(folder), load_plainly(folder)
    for each in (model, plain):
        register_key_hook(each.model.layers[0].self_attn, lambda _, k: -k)
    assert list(convert_checkpoint(model).left) == ["model.layers.0.self_attn"]
    assert_same_rounding(logits(model, tokens), logits(plain, tokens))


class ReadsWeight(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.linear = linear

    def forward(self, x):
        return self.linear(x.to(self.linear.weight.dtype))


def test_a_linear_stays_if_the_model_reads_its_weight(tmp_path):
    model = ReadsWeight(load_plainly(save_compressed(tmp_path)).get_submodule(O_PROJ))
    assert convert_checkpoint(model) == (0, {"linear": "ReadsWeight reads its weight"})


def test_weight_only_linears_stay_with_a_warning(tmp_path, caplog):
    model = load_plainly(save_compressed(tmp_path, "W8A16"))
    assert fa_fused.hf.make_linears_traceable(model) == 0
    assert "7 quantized modules stay as they are" in caplog.text
    assert is_quantized_checkpoint(model) and not is_quantized_checkpoint(tiny_decoder())


@pytest.mark.parametrize("converts_first", [False, True])
def test_an_adapter_adds_to_a_converted_linear(converts_first, tmp_path, tokens):
    peft = pytest.importorskip("peft")
    folder = save_compressed(tmp_path, "FP8", "tensor", dtype=torch.float32)

    def adapted(model):
        config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config).eval()
        torch.manual_seed(1)
        for x in [x for name, x in model.named_parameters() if "lora" in name]:
            x.normal_(std=0.1)
        return model

    model, plain = load_plainly(folder), load_plainly(folder)
    logits(plain, tokens)  # PEFT calls past the hook that decompresses
    model = model if converts_first else adapted(model)
    assert convert_checkpoint(model) == (7, {})
    model = adapted(model) if converts_first else model
    assert_same_rounding(logits(model, tokens), logits(adapted(plain), tokens))


@pytest.mark.parametrize("rows", [3, 128])
def test_fine_grained_linears(rows):
    from transformers.integrations.finegrained_fp8 import FP8Linear

    model = torch.nn.Sequential(FP8Linear(512, 256, (128, 128))).to(DEVICE)
    weight = model[0].weight.copy_(torch.randn(256, 512)).float()
    scales = model[0].weight_scale_inv.uniform_(0.1, 2)
    assert fa_fused.hf.make_linears_traceable(model) == 1
    assert isinstance(model[0], ScaledLinear)
    x = torch.randn(rows, 512, device=DEVICE).bfloat16()
    real = (weight.view(2, 128, 4, 128) * scales[:, None, :, None]).view(256, 512)
    for run in (model, lambda x: explain(model, x).output):
        assert numerics.relative_error(run(x), x.float() @ real.T) < numerics.FP8_OUTPUT


def test_fine_grained_modules_of_other_kinds_stay():
    from transformers.integrations.finegrained_fp8 import FP8GroupedLinear, FP8Linear

    model = nn.Sequential(
        FP8GroupedLinear(128, 256, 2, (128, 128)),
        FP8Linear(128, 128, (128, 128), scale_fmt="ue8m0"),
        FP8Linear(128, 128, (64, 64)),
    )
    for linear in (model[0], model[2]):
        linear.weight_scale_inv.fill_(1)
    before = list(model)
    replaced, left = convert_checkpoint(model)
    assert (replaced, list(left), list(model)) == (0, ["0", "1", "2"], before)
    assert "FP8GroupedLinear" in left["0"]


def test_transformers_own_row_wise_linears(tmp_path, tokens):
    folder = save_compressed(tmp_path / "first", "FP8_DYNAMIC")
    expected = logits(load_plainly(folder), tokens)
    quantizer = transformers.quantizers.quantizer_compressed_tensors.CompressedTensorsHfQuantizer

    def as_on_a_gpu(self, *_, **__):
        self.use_fp8_kernel = True

    with mock.patch.object(quantizer, "validate_environment", as_on_a_gpu):
        model = load_plainly(folder).to(DEVICE)
    assert type(model.get_submodule(O_PROJ)).__name__ == "CompressedTensorsFP8Linear"
    assert convert_checkpoint(model) == (7, {})
    report = explain(logits, model, tokens.to(DEVICE), strict=True)
    assert (len(report.graphs), report.sites[0].output_quant.granularity) == (1, "token")
    assert numerics.relative_error(report.output.cpu(), expected) < numerics.FP8_BOTH
    model.save_pretrained(tmp_path / "second")
    assert torch.equal(logits(load_plainly(tmp_path / "second"), tokens), expected)


def test_a_linear_that_torchao_gives_to_mslk_is_named(monkeypatch):
    ao = pytest.importorskip("torchao.quantization")
    from torchao.quantization.quantize_.workflows.float8 import float8_tensor

    inputs = float8_tensor.QuantizeTensorToFloat8Kwargs(granularity=ao.PerRow())
    model = nn.Sequential(nn.Linear(32, 32).bfloat16())
    weight = ao.Float8Tensor.from_hp(model[0].weight, act_quant_kwargs=inputs)
    model[0].weight = nn.Parameter(weight, requires_grad=False)
    monkeypatch.delitem(sys.modules, "mslk", raising=False)
    assert convert_checkpoint(model) == (0, {})
    monkeypatch.setitem(sys.modules, "mslk", types.ModuleType("mslk"))
    monkeypatch.setattr("torchao.utils.is_sm_at_least_90", lambda: True)
    assert "KernelPreference.TORCH" in convert_checkpoint(model).left["0"]
