"""GPT-2's ``Conv1D``, spelled so that its weight may be an FP8 one."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fa_fused.common.module_private import WrapsWeight


class LinearConv1D(WrapsWeight, Conv1D):
    bias: nn.Parameter

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.t(), self.bias)  # torchao has no addmm
