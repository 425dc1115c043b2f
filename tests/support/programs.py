"""Spellings of attention and of FP8 quantization, as users write them."""

import torch
import torch.nn.functional as F

E4M3 = torch.float8_e4m3fn


def attend(q, k, v, mask=None, **options):
    """``[batch, tokens, heads * dim]``, as the output projection takes it."""
    return F.scaled_dot_product_attention(q, k, v, mask, **options).transpose(1, 2).flatten(2)


def repeat_kv(x, times):
    batch, heads, length, dim = x.shape
    return x[:, :, None].expand(batch, heads, times, length, dim).reshape(batch, -1, length, dim)


def to_fp8(x):
    return x.clamp(-448, 448).to(E4M3)


def static(x, scale):
    return to_fp8(x.float() / scale), scale


def per_token(x):
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / 448
    return to_fp8(x.float() / scale), scale


def per_tensor(x):
    scale = x.abs().max().float() / 448
    return to_fp8(x.float() / scale), scale


def per_group(x, size=16):
    groups = x.float().unflatten(-1, (-1, size))
    scale = groups.abs().amax(-1, keepdim=True) / 448
    return to_fp8(groups / scale).flatten(-2), scale.squeeze(-1)


def dequantized(codes, scale):
    scale = torch.as_tensor(scale).float()
    if scale.dim() and scale.shape[-1] not in (1, codes.shape[-1]):
        scale = scale.repeat_interleave(codes.shape[-1] // scale.shape[-1], -1)
    return codes.float() * scale.to(codes.device)
