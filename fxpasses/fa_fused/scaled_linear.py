"""An FP8 linear layer in plain, traceable PyTorch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fa_fused.common.module_private import KeepsDtypes
from fa_fused.common.torch_private import scaled_mm
from fa_kernels.linear.spec import BLOCK

E4M3 = torch.float8_e4m3fn
_HAS_BLOCK_GEMM = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)


class ScaledLinear(KeepsDtypes):
    """``weight_scale`` has one element, one for each output, or one for each block of 128 x 128.

    Inputs are quantized with ``input_scale`` if there is one, or else by ``granularity``.
    """

    fixed_dtypes = "weight", "weight_scale", "input_scale"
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
        torch.nn.Module.__init__(self)  # not nn.Linear's, which a subclass may also inherit
        self.out_features, self.in_features = weight.shape
        self.granularity = granularity
        self.register_buffer("weight", weight.detach())
        self.register_buffer("weight_scale", weight_scale.detach().float().contiguous())
        self.register_buffer("bias", None if bias is None else bias.detach())
        scale = None if input_scale is None else input_scale.detach().float()
        self.register_buffer("input_scale", scale)

    @classmethod
    def quantizing(cls, linear: torch.nn.Linear, granularity: str) -> ScaledLinear:
        weight = linear.weight.detach().float()
        scale = _scale_over(weight, (1,) if granularity == "token" else (0, 1))
        return cls(to_codes(weight, scale), scale, linear.bias, granularity)

    def forward(self, x: Tensor) -> Tensor:
        shape = *x.shape[:-1], self.out_features
        if x.numel() == 0:  # such as an expert that got no token
            return x.new_empty(shape)
        rows = x.reshape(-1, self.in_features).float()
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if self.granularity == "group":
            if spare := -self.in_features % BLOCK:
                rows = F.pad(rows, (0, spare))
            rows = rows.unflatten(1, (-1, BLOCK))
        if self.input_scale is not None:
            scale = self.input_scale.view(1, 1)
        else:
            scale = _scale_over(rows, (0, 1) if self.granularity == "tensor" else (-1,))
        if not self._has_fp8_gemm(x.device):
            inputs = rounded(rows, scale, x.dtype).flatten(1)[:, : self.in_features]
            out = F.linear(inputs, self.dequantized(x.dtype), bias)
        elif self.granularity == "group":
            out = self._by_block(to_codes(rows, scale), scale, x.dtype)
            out = out if bias is None else out + bias
        else:
            out = self._by_row(to_codes(rows, scale), scale, bias, x.dtype)
        return out.to(x.dtype).view(shape)

    def _has_fp8_gemm(self, device: torch.device) -> bool:
        """Whether ``_scaled_mm`` takes this linear."""
        if self.granularity != "group":
            return has_fp8(device) and not (self.in_features % 16 or self.out_features % 16)
        # cuBLAS has this product on Hopper, for whole multiples of 4 blocks and of 4 rows.
        is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
        is_whole = not (self.in_features % (4 * BLOCK) or self.out_features % BLOCK)
        return _HAS_BLOCK_GEMM and is_hopper and is_whole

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

    def _by_block(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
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

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        return (_widened(self.weight) * self.by_element()).to(dtype)

    def extra_repr(self) -> str:
        inputs = "static" if self.input_scale is not None else self.granularity
        return f"{self.in_features}, {self.out_features}, inputs={inputs}"


def _scale_over(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    return x.abs().amax(dims, keepdim=True).clamp_min(1e-12) / 448


def to_codes(x: Tensor, scale: Tensor) -> Tensor:
    return (x / scale).clamp(-448, 448).to(E4M3)


def from_codes(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes.float() * scale).to(dtype)


def rounded(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """``x`` after a trip through FP8, on any device."""
    return (_widened((x.float() / scale).clamp(-448, 448)) * scale).to(dtype)


def has_fp8(device: torch.device) -> bool:
    """Whether FP8 tensors can be multiplied and compiled for there. A CPU emulates both."""
    if device.type != "cuda":
        return device.type in ("cpu", "meta")
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 9)


def _widened(x: Tensor) -> Tensor:
    return x.to(E4M3).float() if has_fp8(x.device) else _through_fp8(x)


@torch.library.custom_op("fa_fused_fallback::through_fp8", mutates_args=())
def _through_fp8(x: Tensor) -> Tensor:
    """Hides the casts from Inductor, as Triton has no e4m3 below sm89."""
    return x.to(E4M3).to(torch.float32, memory_format=torch.contiguous_format)


_through_fp8.register_fake(lambda x: x.new_empty(x.shape, dtype=torch.float32))
