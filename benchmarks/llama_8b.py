"""The model that several benchmarks time: a Llama of the 8B shape, with FP8 linears."""

from __future__ import annotations

from typing import Any

import torch
from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_
from transformers import LlamaConfig


def config(layers: int, **others: Any) -> LlamaConfig:
    return LlamaConfig(
        hidden_size=4096,
        intermediate_size=14336,
        num_attention_heads=32,
        num_key_value_heads=8,
        num_hidden_layers=layers,
        max_position_embeddings=1 << 17,
        **others,
    )


def whole_config(layers: int) -> LlamaConfig:
    """With Llama 3's vocabulary."""
    return config(layers, vocab_size=128256, architectures=["LlamaForCausalLM"])


def quantize_linears(module: torch.nn.Module) -> None:
    recipe = Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(), set_inductor_config=False
    )
    quantize_(module, recipe)
