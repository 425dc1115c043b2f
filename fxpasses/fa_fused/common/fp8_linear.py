"""``F.linear`` with a torchao FP8 weight, also for the inputs that torchao's matmul refuses."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.quantization import Float8Tensor


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """An FP8 matmul has no backward pass, and an empty tensor no amax. Those take 16 bits."""
    asks_for_gradient = x.requires_grad or (bias is not None and bias.requires_grad)
    is_refused = (asks_for_gradient and torch.is_grad_enabled()) or x.numel() == 0
    if is_refused and isinstance(weight, Float8Tensor):
        weight = weight.dequantize()
    return F.linear(x, weight, bias)
