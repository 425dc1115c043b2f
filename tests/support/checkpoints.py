"""Tiny FP8 checkpoints, each made by its own library."""

from pathlib import Path
from unittest import mock

import pytest
import torch

from support.decoders import tiny_decoder, transformers

MODELOPT = Path(__file__).parents[1] / "hf" / "modelopt"  # `make.py` there made them
load_plainly = transformers.AutoModelForCausalLM.from_pretrained


def save_compressed(folder, preset="FP8", cache=None, queries=False, dtype=None, **changes):
    """``cache`` is the strategy of the scales of K and V, and with ``queries`` of Q too."""
    library = pytest.importorskip("compressed_tensors")
    quantization = library.quantization
    options = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2} | changes
    # Some versions of the library take a single column of block scales for scales by channel.
    model = tiny_decoder(hidden_size=256, intermediate_size=256, **options).to("cpu", dtype)
    groups = {"all": quantization.preset_name_to_scheme(preset, ["Linear"])}
    of_cache = cache and quantization.QuantizationArgs(num_bits=8, type="float", strategy=cache)
    if queries:
        groups["attention"] = quantization.QuantizationScheme(
            targets=["LlamaAttention"], input_activations=of_cache
        )
    config = library.QuantizationConfig(
        config_groups=groups, ignore=["lm_head"], kv_cache_scheme=of_cache
    )
    quantization.apply_quantization_config(model, config)
    for name, scale in model.named_parameters():
        if name.endswith("weight_scale"):
            weight = model.get_parameter(name.removesuffix("_scale"))
            scale.data.uniform_(1, 1.5).mul_(weight.detach().abs().max() / 448)
        elif name.endswith("input_scale"):
            scale.data.fill_(0.03 if "o_proj" in name or "down_proj" in name else 0.02)
        elif name.endswith("_scale"):
            scale.data.uniform_(0.01, 0.02)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def as_on_a_gpu():
    """A context in which transformers keeps fine-grained FP8, and does not dequantize it."""
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    return mock.patch.object(quantizer, "validate_environment")


def save_fine_grained(folder, family="Llama", **changes):
    sizes = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
    tiny_decoder(family, num_hidden_layers=1, **sizes | changes).save_pretrained(folder / "plain")
    with as_on_a_gpu():
        config = transformers.FineGrainedFP8Config()
        load_plainly(folder / "plain", quantization_config=config).save_pretrained(folder / "fp8")
    return folder / "fp8"


def logits(model, tokens):
    return model(tokens.to(model.device), use_cache=False).logits


def assert_same_rounding(result, expected):
    """Of fp32 logits. A rare tie changes a code, and with it the later tokens of its row."""
    errors = (result - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.quantile(0.25) < 1e-5 and errors.max() < 0.08


def assert_same_tensors(result, expected):
    assert result.keys() == expected.keys()
    for name, x in expected.items():
        assert (result[name].dtype, result[name].shape) == (x.dtype, x.shape), name
        assert torch.equal(result[name].cpu().float(), x.cpu().float()), name
