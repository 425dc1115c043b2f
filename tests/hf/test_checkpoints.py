"""FP8 checkpoints, made and loaded with the real libraries."""

import pytest
import torch

import fa_fused
from fa_fused.scaled_linear import ScaledLinear
from support import numerics
from support.compiling import DEVICE, explain
from support.decoders import tiny_decoder, transformers


def checkpoint(folder, preset):
    library = pytest.importorskip("compressed_tensors")
    model = tiny_decoder(num_hidden_layers=1, num_attention_heads=4, hidden_size=256).cpu()
    scheme = library.quantization.preset_name_to_scheme(preset, ["Linear"])
    config = library.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    library.quantization.apply_quantization_config(model, config)
    for module in (m for m in model.modules() if hasattr(m, "weight_scale")):
        amax = module.weight.abs().reshape(module.weight_scale.numel(), -1).amax(1)
        module.weight_scale.copy_(amax.view_as(module.weight_scale) / 448)
        if hasattr(module, "input_scale"):
            module.input_scale.fill_(0.02)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE).eval()


def logits(model, tokens):
    return model(tokens, use_cache=False).logits


@pytest.mark.parametrize(
    ("preset", "scheme"), [("FP8", "static"), ("FP8_DYNAMIC", "token"), ("FP8_BLOCK", "group")]
)
def test_the_helper_keeps_weights_and_scales_and_lets_the_quant_fuse(preset, scheme, tmp_path):
    model, tokens = checkpoint(tmp_path, preset), torch.randint(64, (2, 20), device=DEVICE)
    stored = model.model.layers[0].self_attn.o_proj
    weight, scale = stored.weight.float(), stored.weight_scale.float()
    original = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    expected = logits(original, tokens)
    # The original has been decompressed by now, and converts to the same.
    for each in (original, model):
        assert fa_fused.hf.make_linears_traceable(each) == 7
        linear = each.model.layers[0].self_attn.o_proj
        assert torch.equal(linear.weight.float(), weight)
        assert torch.equal(linear.weight_scale, scale)
    report = explain(logits, model, tokens, strict=True)
    assert (len(report.graphs), report.sites[0].output_quant.granularity) == (1, scheme)
    assert numerics.relative_error(report.output, expected) < numerics.FP8_BOTH


def test_without_the_helper_attention_fuses_and_the_report_names_the_break(tmp_path):
    model, tokens = checkpoint(tmp_path, "FP8_DYNAMIC"), torch.randint(64, (2, 20), device=DEVICE)
    expected = logits(model, tokens)
    report = explain(logits, model, tokens)
    (site,) = report.sites
    assert (site.fused, site.output_quant) == (True, None)
    assert "no FP8 quant follows in this graph, which breaks at" in site.reason
    assert numerics.relative_error(report.output, expected) < numerics.FP8_BOTH


def test_weight_only_linears_stay_with_a_warning(tmp_path, caplog):
    assert fa_fused.hf.make_linears_traceable(checkpoint(tmp_path, "W8A16")) == 0
    assert "7 quantized linears stay as they are" in caplog.text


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
