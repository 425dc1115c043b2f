"""A Flux pipeline whose first steps keep attention in 16 bits. Needs no download, and no GPU.

The model is tiny and its weights are random. For images, use FluxPipeline.from_pretrained instead.
"""

from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel

import fa_fused

STEPS, FIRST_8_BIT_STEP = 8, 2
ON_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
DEVICE = "cuda" if ON_GPU else "cpu"

transformer = FluxTransformer2DModel(
    num_layers=2, num_single_layers=4, num_attention_heads=2, joint_attention_dim=64
).to(DEVICE, torch.bfloat16)
unused = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
pipe = FluxPipeline(FlowMatchEulerDiscreteScheduler(), transformer=transformer, **unused)
# Without a GPU, plan for an H100 and use plain PyTorch.
SETTINGS = {"skip_layers": "single_transformer_blocks.3", "target": None if ON_GPU else "sm90"}
prompt = {
    "prompt_embeds": torch.randn(1, 32, 64).to(DEVICE, torch.bfloat16),
    "pooled_prompt_embeds": torch.randn(1, 768).to(DEVICE, torch.bfloat16),
}


def denoise(**options: Any) -> torch.Tensor:
    options |= {"height": 128, "width": 128, "num_inference_steps": STEPS, "output_type": "latent"}
    return pipe(**prompt, generator=torch.manual_seed(0), **options).images.float()


def use(fp8_attention: str) -> None:
    """Each setting compiles once. Going back to one finds its graphs again."""
    fa_fused.optimize(pipe, fp8_attention=fp8_attention, **SETTINGS)


def after_step(_pipe: Any, step: int, _timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    if step + 1 == FIRST_8_BIT_STEP:
        use("always")  # at full size, "auto" picks 8 bits too
    return tensors


use("never")
with torch.compiler.set_stance("force_eager"):  # the same FP8 linears, uncompiled
    eager = denoise()
ours = denoise(callback_on_step_end=after_step)
print(fa_fused.report_of(transformer))
print(f"\nrelative error against eager: {(ours - eager).norm() / eager.norm():.4f}")
