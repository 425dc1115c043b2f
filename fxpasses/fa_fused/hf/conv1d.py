"""GPT-2's ``Conv1D``, spelled so that its weight may be an FP8 one."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor
from transformers.pytorch_utils import Conv1D


class LinearConv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.t(), self.bias)  # torchao has no addmm
