"""Tiny diffusers models, and one denoising step of each."""

import pytest
import torch

from fa_fused.scaled_linear import ScaledLinear
from support.compiling import DEVICE

diffusers = pytest.importorskip("diffusers")

HEADS = {"num_attention_heads": 2, "attention_head_dim": 64}
AXES = 16, 24, 24


def _random(*shape):
    return torch.randn(shape).to(DEVICE, torch.bfloat16)


def _flux():
    sizes = {"in_channels": 16, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    model = diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=2, axes_dims_rope=AXES, **HEADS, **sizes
    )
    ids = {"img_ids": _random(48, 3).abs(), "txt_ids": _random(24, 3) * 0}
    return model, _random(2, 48, 16), {"pooled_projections": _random(2, 32), **ids}


def _sd3():
    sizes = {"joint_attention_dim": 32, "caption_projection_dim": 128, "pooled_projection_dim": 32}
    model = diffusers.SD3Transformer2DModel(
        sample_size=16, num_layers=2, pos_embed_max_size=16, qk_norm="rms_norm", **HEADS, **sizes
    )
    return model, _random(2, 16, 16, 16), {"pooled_projections": _random(2, 32)}


def _qwen_image():
    sizes = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 32}
    model = diffusers.QwenImageTransformer2DModel(
        num_layers=2, axes_dims_rope=AXES, **HEADS, **sizes
    )
    others = {"img_shapes": [[(1, 6, 8)]] * 2, "encoder_hidden_states_mask": _text_mask()}
    return model, _random(2, 48, 16), others


def _wan():
    sizes = {"text_dim": 32, "freq_dim": 32, "ffn_dim": 64, "rope_max_seq_len": 32}
    model = diffusers.WanTransformer3DModel(num_layers=1, **HEADS, **sizes)
    return model, _random(2, 16, 3, 8, 8), {}


def _hunyuan_video():
    layers = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
    sizes = {"text_embed_dim": 32, "pooled_projection_dim": 32, "guidance_embeds": False}
    model = diffusers.HunyuanVideoTransformer3DModel(rope_axes_dim=AXES, **HEADS, **layers, **sizes)
    others = {"encoder_attention_mask": _text_mask(), "pooled_projections": _random(2, 32)}
    return model, _random(2, 16, 3, 8, 8), others


def _ltx():
    sizes = {"in_channels": 16, "out_channels": 16, "caption_channels": 32}
    model = diffusers.LTXVideoTransformer3DModel(
        num_layers=1, cross_attention_dim=128, **HEADS, **sizes
    )
    others = {"encoder_attention_mask": _text_mask(), "num_frames": 3, "height": 4, "width": 4}
    return model, _random(2, 48, 16), others


def _cogvideox():
    sizes = {"sample_width": 8, "sample_height": 8, "sample_frames": 9, "max_text_seq_length": 24}
    sizes["use_rotary_positional_embeddings"] = True
    model = diffusers.CogVideoXTransformer3DModel(
        num_layers=2, text_embed_dim=32, time_embed_dim=32, **HEADS, **sizes
    )
    angles = torch.rand(48, 32, device=DEVICE).repeat_interleave(2, 1) * 6
    return model, _random(2, 3, 16, 8, 8), {"image_rotary_emb": (angles.cos(), angles.sin())}


def _ltx_2():
    sizes = {"in_channels": 16, "out_channels": 16, "cross_attention_dim": 128, **HEADS}
    sizes |= {f"audio_{name}": size for name, size in sizes.items()}
    model = diffusers.LTX2VideoTransformer3DModel(
        num_layers=1, caption_channels=32, rope_type="split", **sizes
    )
    audio = {"hidden_states": _random(2, 20, 16), "encoder_hidden_states": _random(2, 24, 32)}
    others = {f"audio_{name}": x for name, x in (audio | {"num_frames": 20}).items()}
    return model, _random(2, 48, 16), others | {"num_frames": 3, "height": 4, "width": 4}


def _lumina_2():
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_kv_heads": 2, "cap_feat_dim": 32}
    model = diffusers.Lumina2Transformer2DModel(
        num_layers=2, num_refiner_layers=0, axes_dim_rope=AXES, **sizes
    )
    return model, _random(2, 16, 16, 16), {"encoder_attention_mask": _text_mask()}


def _pixart():
    sizes = {"cross_attention_dim": 128, "caption_channels": 32, "sample_size": 16}
    model = diffusers.PixArtTransformer2DModel(num_layers=2, **HEADS, **sizes)
    return model, _random(2, 4, 16, 16), {}


def _sdxl():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [128], "attention_head_dim": 2, "cross_attention_dim": 32}
    model = diffusers.UNet2DConditionModel(
        layers_per_block=1, use_linear_projection=True, **blocks, **sizes
    )
    return model, _random(2, 4, 8, 8), {}


def _text_mask():
    return (torch.arange(24) < torch.tensor([[24], [9]])).to(DEVICE)


BUILDERS = {
    "Flux": _flux,
    "SD3": _sd3,
    "Qwen-Image": _qwen_image,
    "Wan": _wan,
    "HunyuanVideo": _hunyuan_video,
    "LTX": _ltx,
    "CogVideoX": _cogvideox,
    "SDXL UNet": _sdxl,
    "LTX-2": _ltx_2,
    "Lumina 2": _lumina_2,
    "PixArt": _pixart,
}


def tiny_denoiser(name, fp8_form=None):
    """The model, and a function of no arguments that runs it."""
    model, latents, others = BUILDERS[name]()
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    model = model.to(DEVICE).eval()
    for path, module in list(model.named_modules()) if fp8_form else ():
        if isinstance(module, torch.nn.Linear) and "block" in path and "embed" not in path:
            model.set_submodule(path, ScaledLinear.quantizing(module, fp8_form))
    # Flux multiplies it by 1000. Eager would round that to bf16, and Inductor not.
    timestep = (-_random(2).abs() * 2).round().exp2()
    others |= {"timestep": timestep, "encoder_hidden_states": _random(2, 24, 32)}
    return model, lambda: model(latents, **others)[0]
