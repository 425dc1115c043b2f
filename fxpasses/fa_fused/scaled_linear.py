"""An FP8 linear layer in plain, traceable PyTorch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fa_fused.common.torch_private import scaled_mm

E4M3 = torch.float8_e4m3fn
BLOCK = 128


class ScaledLinear(torch.nn.Module):
    """``weight_scale`` has one element, one for each output, or one for each block of 128 x 128.

    Inputs are quantized with ``input_scale`` if there is one, or else by ``granularity``.
    """

    weight: Tensor
    weight_scale: Tensor
    bias: Tensor | None
    input_scale: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None,
        granularity: str,
        input_scale: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.granularity = granularity
        self.register_buffer("weight", weight.detach())
        self.register_buffer("weight_scale", weight_scale.detach().float().contiguous())
        self.register_buffer("bias", None if bias is None else bias.detach())
        scale = None if input_scale is None else input_scale.detach().float().reshape(1, 1)
        self.register_buffer("input_scale", scale)

    @classmethod
    def quantizing(cls, linear: torch.nn.Linear, granularity: str) -> ScaledLinear:
        weight = linear.weight.detach().float()
        scale = _scale_over(weight, (1,) if granularity == "token" else (0, 1))
        return cls(to_codes(weight, scale), scale, linear.bias, granularity)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).float()
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if self.granularity == "group":
            out = self._by_block(rows.unflatten(1, (-1, BLOCK)), x.dtype)
            out = out if bias is None else out + bias
        else:
            scale = self.input_scale
            if scale is None:
                scale = _scale_over(rows, (1,) if self.granularity == "token" else (0, 1))
            out = self._by_row(to_codes(rows, scale), scale, bias, x.dtype)
        return out.to(x.dtype).view(*x.shape[:-1], self.out_features)

    def _by_row(
        self, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        by_output, weight = self.weight_scale.view(1, -1), self.weight.T
        if self.granularity != "token" and by_output.numel() == 1 and dtype != torch.float32:
            return scaled_mm(codes, weight, scale, by_output, bias, out_dtype=dtype)
        if codes.device.type != "cpu" and dtype == torch.bfloat16:
            scales = scale.expand(codes.shape[0], 1), by_output.expand(1, self.out_features)
            by_row, by_output = (each.contiguous() for each in scales)
            return scaled_mm(codes, weight, by_row, by_output, bias, out_dtype=dtype)
        one = scale.new_ones(())
        out = scaled_mm(codes, weight, one, one, out_dtype=torch.float32) * scale * by_output
        return out if bias is None else out + bias

    def _by_block(self, groups: Tensor, dtype: torch.dtype) -> Tensor:
        scales = _scale_over(groups, (2,))
        codes = to_codes(groups, scales)
        is_hopper = codes.is_cuda and torch.cuda.get_device_capability(codes.device)[0] == 9
        # cuBLAS has this product on Hopper, for whole multiples of 4 blocks and of 4 rows.
        if not is_hopper or self.in_features % (4 * BLOCK) or self.out_features % BLOCK:
            weight = self.weight.to(dtype) * self.by_element().to(dtype)
            return F.linear((codes.float() * scales).flatten(1).to(dtype), weight)
        count, padding = codes.shape[0], (0, 0, 0, -codes.shape[0] % 4)
        rows = F.pad(codes.flatten(1).view(torch.uint8), padding).view(E4M3)
        by_group = F.pad(scales[..., 0], padding).T.contiguous().T
        product = scaled_mm(rows, self.weight.T, by_group, self.weight_scale.T, out_dtype=dtype)
        return product[:count]

    def by_element(self) -> Tensor:
        """``weight_scale``, so that it broadcasts against the weight."""
        if self.granularity != "group":
            return self.weight_scale.view(-1, 1)
        blocks = self.weight_scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
        return blocks[: self.out_features, : self.in_features]

    def extra_repr(self) -> str:
        inputs = "static" if self.input_scale is not None else self.granularity
        return f"{self.in_features}, {self.out_features}, inputs={inputs}"


def _scale_over(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    return x.abs().amax(dims, keepdim=True).clamp_min(1e-12) / 448


def to_codes(x: Tensor, scale: Tensor) -> Tensor:
    return (x / scale).clamp(-448, 448).to(E4M3)
