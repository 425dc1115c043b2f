"""Loads a transformers model for the commands, and makes up inputs for it."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any

import torch

import fa_fused
from fa_fused.common import config
from fa_fused.scaled_linear import ScaledLinear


class UsageError(Exception):
    """The message is one line, and says what to do."""


@contextlib.contextmanager
def failing_as(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # transformers and torch raise many kinds
        inner = getattr(error, "inner_exception", error)  # Dynamo wraps a backend's error
        cause = (str(inner).strip() or type(inner).__name__).splitlines()[0].rstrip(".")
        raise UsageError(f"{what}: {cause}. {remedy}") from error


def load(options: argparse.Namespace, device: str, has_weights: bool) -> Any:
    """The model without its head, in bf16, with FP8 linears unless they are turned off."""
    with failing_as("a setting is wrong", "Correct it, or unset it."):
        config.resolve({})
    with failing_as("transformers is needed", "Install fa-fused with its hf extra."):
        import transformers
    remedy = "Give a hub name or a folder with a config.json; `bench --random` needs no weights."
    with failing_as(f"cannot load {options.model}", remedy):
        settings = transformers.AutoConfig.from_pretrained(options.model)
        if options.layers and options.layers < settings.num_hidden_layers:
            settings.num_hidden_layers = options.layers
            if getattr(settings, "layer_types", None):
                settings.layer_types = settings.layer_types[: options.layers]
        how = {"dtype": torch.bfloat16, "attn_implementation": options.attention}
        if has_weights:
            model = transformers.AutoModel.from_pretrained(options.model, config=settings, **how)
            fa_fused.hf.make_linears_traceable(model.to(device))
        else:
            with torch.device(device):
                model = transformers.AutoModel.from_config(settings, **how)
    for name, module in list(model.named_modules()):
        fits = type(module) is torch.nn.Linear and not any(n % 16 for n in module.weight.shape)
        if fits and options.fp8 != "none" and not hasattr(module, "quantization_scheme"):
            model.set_submodule(name, ScaledLinear.quantizing(module, options.fp8))
    return model.eval()


def is_decoder(model: Any) -> bool:
    return any(getattr(module, "is_causal", False) for module in model.modules())


def made_up_inputs(model: Any, options: argparse.Namespace, decodes: bool) -> dict[str, Any]:
    """A prompt or an image, or one token after a cache that holds all but the last."""
    from transformers import StaticCache

    settings, device = model.config.get_text_config(), model.device
    if model.main_input_name == "pixel_values" and not decodes:
        shape = options.batch, settings.num_channels, settings.image_size, settings.image_size
        return {"pixel_values": torch.randn(shape, device=device, dtype=torch.bfloat16)}
    if model.main_input_name != "input_ids" or (decodes and not is_decoder(model)):
        raise UsageError(f"cannot make up such inputs for {type(model).__name__}; call explain()")
    length = options.tokens or min(4096, getattr(settings, "max_position_embeddings", 4096))
    tokens = torch.randint(settings.vocab_size, (options.batch, length), device=device)
    if not decodes:
        return {"input_ids": tokens, "use_cache": False}
    cache = StaticCache(model.config, max_cache_len=length)
    model(tokens[:, : max(length - 1, 1)], past_key_values=cache)
    return {"input_ids": tokens[:, -1:], "past_key_values": cache}
