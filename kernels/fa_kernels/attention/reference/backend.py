"""The ``reference`` backend."""

from __future__ import annotations

import torch

from fa_kernels.attention.backend import AttentionBackend, unsupported_query
from fa_kernels.attention.reference.dense import attention
from fa_kernels.attention.reference.paged import paged_attention
from fa_kernels.attention.spec import (
    AttentionCall,
    AttentionInputs,
    AttentionOutputs,
    PagedInputs,
    empty_outputs,
)
from fa_kernels.quant.reference import quantize


class ReferenceBackend(AttentionBackend):
    """Rounds as the kernels of the backend that it ``imitates`` do."""

    def __init__(self, imitates: str = "triton") -> None:
        self._like_cuda = imitates == "cuda"

    def unsupported(self, call: AttentionCall) -> str | None:
        return unsupported_query(call)

    def run(
        self, call: AttentionCall, inputs: AttentionInputs, heads_first: bool
    ) -> AttentionOutputs:
        with torch.autocast(inputs.q.device.type, enabled=False):
            out = attention(call, inputs, self._like_cuda and call.quantizes_values)
        return finished(out, call, inputs, heads_first)

    def run_paged(self, call: AttentionCall, inputs: PagedInputs) -> AttentionOutputs:
        with torch.autocast(inputs.q.device.type, enabled=False):
            out = paged_attention(call, inputs, self._like_cuda and call.q_len is None)
        if call.output_quant is None:
            return AttentionOutputs(out, out.new_empty(0, dtype=torch.float32))
        codes, scales = quantize(out.flatten(1), call.output_quant, inputs.out_scale)
        return AttentionOutputs(codes.view(out.shape), scales)


def finished(
    out: torch.Tensor, call: AttentionCall, inputs: AttentionInputs, heads_first: bool
) -> AttentionOutputs:
    """Lays out, and quantizes if the call asks for it, a finished attention output."""
    outputs = empty_outputs(out, call.value_dim, call.output_quant, heads_first)
    if call.output_quant is None:
        outputs.out.copy_(out)
        return outputs
    tokens = out.transpose(1, 2)
    codes, scales = quantize(tokens.flatten(2), call.output_quant, inputs.out_scale)
    outputs.out.transpose(1, 2).copy_(codes.reshape(tokens.shape))
    outputs.scales.copy_(scales)
    return outputs
