"""Tiny transformers decoders."""

import pytest
import torch

from support.compiling import DEVICE

transformers = pytest.importorskip("transformers")


def tiny_config(family="Llama", **changes):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    tokens = {"pad_token_id": 0, "eos_token_id": None, "bos_token_id": None}
    options = sizes | heads | tokens | {"initializer_range": 0.05} | changes
    return getattr(transformers, f"{family}Config")(**options)


def tiny_decoder(family="Llama", attention=None, **changes):
    config = tiny_config(family, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.to(DEVICE, torch.bfloat16).eval()
