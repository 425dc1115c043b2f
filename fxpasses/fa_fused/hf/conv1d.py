"""GPT-2's ``Conv1D``, spelled so that its weight may be an FP8 one."""

from __future__ import annotations

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fa_fused.common.fp8_linear import fp8_linear
from fa_fused.common.module_private import WrapsWeight


class LinearConv1D(WrapsWeight, Conv1D):
    bias: nn.Parameter

    def forward(self, x: Tensor) -> Tensor:
        return fp8_linear(x, self.weight.t(), self.bias)  # torchao has no addmm
