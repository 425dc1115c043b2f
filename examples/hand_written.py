"""A hand-written attention block with FP8 output. Needs no download, and no GPU."""

import torch
import torch.nn.functional as F

import fa_fused


def block(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    q, k, v = (x @ weight).unflatten(-1, (12, 64)).transpose(1, 2).split([8, 2, 2], dim=1)
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    out = out.transpose(1, 2).flatten(2).float()
    scale = out.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (out / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(2, 256, 512, dtype=torch.bfloat16, device=device)
weight = torch.randn(512, 12 * 64, dtype=torch.bfloat16, device=device) / 512**0.5

# Without a GPU, plan for an H100 and run the rewritten graph in plain PyTorch.
target = None if device == "cuda" else "sm90"
report = fa_fused.explain(block, fp8_attention="always", target=target)(x, weight)
print(report, report.graphs[0], sep="\n\n")

fused, eager = (codes.float() * scale for codes, scale in (report.output, block(x, weight)))
print(f"\ncosine to eager: {F.cosine_similarity(fused.flatten(), eager.flatten(), dim=0):.4f}")
