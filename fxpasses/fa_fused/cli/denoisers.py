"""Makes up one step's inputs for a diffusers transformer or UNet."""

from __future__ import annotations

import argparse
import inspect
import math
from typing import Any

import torch
from torch import Tensor

from fa_fused.cli.errors import UsageError

_SIDE, _TEXT_TOKENS = 64, 512  # 4096 patches, as Flux has for 1024 px
_TEXT_WIDTHS = (
    *("joint_attention_dim", "text_dim", "text_embed_dim", "caption_channels"),
    *("encoder_hid_dim", "cross_attention_dim"),
)
_VIDEO = "Wan", "HunyuanVideo", "CogVideoX"


def denoiser_inputs(model: Any, options: argparse.Namespace) -> dict[str, Any]:
    """One square frame, of about ``--tokens`` patches. Each argument is known by its name."""
    config, batch, kind = model.config, options.batch, type(model).__name__
    parameters = inspect.signature(model.forward).parameters
    side = math.isqrt(options.tokens) if options.tokens else _SIDE

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device=model.device, dtype=torch.bfloat16)

    first = next(iter(parameters))
    if first not in ("hidden_states", "sample") or "timestep" not in parameters:
        raise UsageError(f"a {kind} is no denoiser; name a pipeline, its transformer or its UNet")
    if parameters.keys() & {"img_ids", "img_shapes", "num_frames"}:  # it takes a row for each patch
        latents = random(batch, side * side, config.in_channels)
    else:
        patch = config.get("patch_size") or 1
        pixels = side * (patch if isinstance(patch, int) else patch[-1])
        latents = random(batch, config.in_channels, pixels, pixels)
        if kind.startswith(_VIDEO):
            frames_at = 1 if kind.startswith("CogVideoX") else 2
            latents = torch.stack([latents] * (config.get("patch_size_t") or 1), frames_at)
    text = config.get("max_text_seq_length") or (77 if first == "sample" else _TEXT_TOKENS)
    axes = len(config.get("axes_dims_rope") or ())
    known = {
        first: latents,
        "timestep": random(batch).abs(),
        "img_ids": random(side * side, axes),
        "txt_ids": random(text, axes),
        "img_shapes": [[(1, side, side)]] * batch,
        **{"num_frames": 1, "height": side, "width": side},
    }
    if width := next(filter(None, map(config.get, _TEXT_WIDTHS)), None):
        known["encoder_hidden_states"] = random(batch, text, width)
    if width := config.get("pooled_projection_dim"):
        known["pooled_projections"] = random(batch, width)
    if config.get("guidance_embeds"):
        known["guidance"] = random(batch).abs()
    if config.get("addition_embed_type") == "text_time":  # SDXL: a text, and six sizes
        width = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        known["added_cond_kwargs"] = {
            "text_embeds": random(batch, width),
            "time_ids": random(batch, 6),
        }
    needed = [
        x.name for x in parameters.values() if x.default is x.empty and x.kind != x.VAR_KEYWORD
    ]
    if "encoder_attention_mask" in needed:
        known["encoder_attention_mask"] = latents.new_ones(batch, text, dtype=torch.bool)
    if missing := [name for name in needed if name not in known]:
        raise UsageError(
            f"cannot make up the {missing[0]} of a {kind}; call fa_fused.explain() with yours"
        )
    return {name: x for name, x in known.items() if name in parameters}
