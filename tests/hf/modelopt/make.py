"""Makes the checkpoints in this folder, and the logits that ModelOpt itself gives for them.

Run it with `nvidia-modelopt` installed. It last ran with 0.49.0, on a CPU. The models are in fp32,
where the order of a sum rarely changes an FP8 code, so that logits can be compared closely.
"""

import copy
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from safetensors.torch import save_file


@torch.no_grad()
def make(name, recipe, layers):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 32, "vocab_size": 32, "head_dim": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": layers}
    ends = {"pad_token_id": 0, "eos_token_id": None, "bos_token_id": None}
    config = transformers.LlamaConfig(**sizes, **heads, **ends, initializer_range=0.05)
    config.architectures = ["LlamaForCausalLM"]
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    samples, tokens = torch.randint(32, (8, 32)), torch.randint(32, (2, 20))
    mtq.quantize(model, recipe, lambda model: model(samples))
    expected, folder = {"tokens": tokens, "logits": model(tokens).logits}, Path(__file__).parent
    export_hf_checkpoint(model, export_dir=folder / name)
    save_file(expected, folder / f"{name}.safetensors")


static = copy.deepcopy(mtq.FP8_DEFAULT_CFG)
static["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
static["quant_cfg"].append({"quantizer_name": "*layers.1.mlp.down_proj*", "enable": False})
make("static", static, layers=2)
make("token", mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG, layers=1)
