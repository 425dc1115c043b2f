"""Makes up inputs for a transformers model."""

from __future__ import annotations

import argparse
import inspect
from typing import Any

import torch
from torch import Tensor

from fa_fused.cli.denoisers import denoiser_inputs
from fa_fused.cli.errors import UsageError

_TOKENS = 4096
_SAMPLES_A_FRAME = 320  # of wav2vec 2.0 and its kin


def body_of(model: Any) -> Any:
    """The model without its head."""
    return getattr(model, "base_model", model)


def generates(model: Any) -> bool:
    return hasattr(model, "can_generate") and model.can_generate()


def is_decoder(model: Any) -> bool:
    is_causal = any(getattr(module, "is_causal", False) for module in model.modules())
    return generates(model) or (is_causal and not hasattr(model, "get_text_features"))


def cache_name(model: Any) -> str:
    """Newer versions of transformers have a shorter name, and deprecate the old one."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def position_limit(model: Any) -> int | None:
    """How many positions the model has learned, if it cannot go beyond them."""
    text = model.config.get_text_config(decoder=True)
    return None if getattr(text, "rope_parameters", None) else _trained_length(text)


def _trained_length(text: Any) -> int | None:
    names = "max_target_positions", "max_position_embeddings"
    length = next(filter(None, (getattr(text, name, None) for name in names)), None)
    is_offset = "roberta" in text.model_type or text.model_type == "mpnet"  # they start at 2
    return length and length - 2 * is_offset


def token_count(model: Any, asked: int | None, default: int = _TOKENS) -> int:
    if asked and asked > (position_limit(model) or asked):
        raise UsageError(f"the model has only {position_limit(model)} positions; lower --tokens")
    return asked or min(
        default, _trained_length(model.config.get_text_config(decoder=True)) or default
    )


def prompt(model: Any, options: argparse.Namespace) -> dict[str, Any]:
    """What ``generate()`` starts from: tokens, an image or a sound."""
    config, name, batch = model.config, model.main_input_name, options.batch
    if name == "input_ids":
        image = _image(model, batch) if hasattr(model, "get_text_features") else {}  # as CLIP
        return {name: _tokens(model, options), **image}
    if name == "pixel_values":
        return _image(model, batch)
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return {name: _random(model, batch, config.num_mel_bins, 2 * config.max_source_positions)}
    if name == "input_values" and hasattr(config, "conv_stride"):
        return {name: _random(model, batch, (options.tokens or _TOKENS) * _SAMPLES_A_FRAME)}
    raise UsageError(
        f"cannot make up the {name} of a {type(model).__name__}; call fa_fused.explain() with yours"
    )


def prefill_inputs(model: Any, options: argparse.Namespace) -> dict[str, Any]:
    if not hasattr(model, "main_input_name"):
        return denoiser_inputs(model, options)
    inputs = prompt(model, options)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = _tokens(model, options)
    return inputs | ({"use_cache": False} if is_decoder(model) else {})


def decode_inputs(model: Any, options: argparse.Namespace, is_fp8: bool) -> dict[str, Any]:
    """One token, after a cache that holds all but the last."""
    if not is_decoder(model):
        raise UsageError(f"a {type(model).__name__} has no decode step; leave --decode out")
    from transformers import DynamicCache, EncoderDecoderCache, StaticCache

    from fa_fused.hf import FP8Cache

    tokens, name, others = _tokens(model, options), "input_ids", {}
    cache = (FP8Cache if is_fp8 else StaticCache)(model.config, max_cache_len=tokens.shape[1])
    if model.config.is_encoder_decoder:
        name, cache = "decoder_input_ids", EncoderDecoderCache(cache, DynamicCache())
        others["encoder_outputs"] = model.get_encoder()(**prompt(model, options))
    others[cache_name(model)] = cache
    model(**{name: tokens[:, : max(tokens.shape[1] - 1, 1)]}, **others)
    return {name: tokens[:, -1:], **others}


def _tokens(model: Any, options: argparse.Namespace) -> Tensor:
    words = model.config.get_text_config(decoder=True).vocab_size
    # A multimodal model would look for an image at such a token.
    special = [
        x
        for key, x in vars(model.config).items()
        if key.startswith(("image_token", "video_token", "audio_token"))
    ]
    tokens = torch.randint(words, (options.batch, token_count(model, options.tokens)))
    is_special = torch.isin(tokens, torch.tensor([x for x in special if type(x) is int]))
    return tokens.masked_fill(is_special, 0).to(model.device)


def _image(model: Any, batch: int) -> dict[str, Any]:
    vision = getattr(model.config, "vision_config", None) or getattr(
        model.config, "encoder", model.config
    )
    size = vision.image_size
    sides = (size, size) if isinstance(size, int) else size
    return {"pixel_values": _random(model, batch, vision.num_channels, *sides)}


def _random(model: Any, *shape: int) -> Tensor:
    return torch.randn(shape, device=model.device, dtype=torch.bfloat16)
