"""Quantizes attention's output in a pass of its own, where a scale spans several heads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fa_kernels.attention.spec import AttentionOutputs, empty_outputs
from fa_kernels.quant.dispatch import quantize_into
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.quant.spec import QuantInputs, QuantOutputs
from fa_kernels.runtime.replay import replayed


def quantized_output(
    out: Tensor, scheme: QuantScheme, static_scale: Tensor | None
) -> AttentionOutputs:
    """``out`` is ``[batch, heads, q_len, value_dim]``, with any strides."""
    return AttentionOutputs(*replayed(_quantize, (out, static_scale), scheme))


def _quantize(tensors: Sequence[Any], scheme: QuantScheme) -> AttentionOutputs:
    out, static_scale = tensors
    outputs = empty_outputs(out, out.shape[3], scheme)
    written = QuantOutputs(outputs.out.transpose(1, 2), outputs.scales)
    quantize_into(written, QuantInputs(out.transpose(1, 2), static_scale), scheme)
    return outputs
