"""Runs an attention call as a short sequence of Triton launches."""

from __future__ import annotations

from fa_kernels.attention.epilogue import quantized_output
from fa_kernels.attention.schedule import decode_plan, prefill_tiling
from fa_kernels.attention.spec import (
    AttentionCall,
    AttentionInputs,
    AttentionOutputs,
    empty_outputs,
)
from fa_kernels.attention.triton.decode import decode
from fa_kernels.attention.triton.merge import empty_partials, fused_scheme, merge
from fa_kernels.attention.triton.operands import quantize_keys_and_values, quantize_queries
from fa_kernels.attention.triton.prefill import Operands, prefill
from fa_kernels.common.strides import vectorizable


def attention(call: AttentionCall, inputs: AttentionInputs, heads_first: bool) -> AttentionOutputs:
    q, k, v = map(vectorizable, inputs[:3])
    inputs = inputs._replace(q=q, k=k, v=v)
    scheme = call.output_quant
    plan = decode_plan(call) if call.is_decode else None
    fused = fused_scheme(call, plan.splits if plan else 1)
    outputs = empty_outputs(inputs.q, call.value_dim, fused, heads_first)
    if plan:
        keys = quantize_keys_and_values(call, inputs).keys if call.quantizes_keys else None
        if plan.splits == 1:
            decode(call, plan, inputs, outputs, fused, keys)
        else:
            partials = empty_partials(inputs.q, call.value_dim, plan.splits)
            decode(call, plan, inputs, partials, None, keys)
            merge(call, partials, outputs, fused, inputs.out_scale)
    else:
        prefill(call, inputs, outputs, fused, prefill_operands(call, inputs))
    if scheme and not fused:
        return quantized_output(outputs.out, scheme, inputs.out_scale)
    return outputs


def prefill_operands(call: AttentionCall, inputs: AttentionInputs) -> Operands | None:
    if not call.quantizes_query:
        return None
    keys, values, masked_keys = quantize_keys_and_values(call, inputs)
    assert values is not None
    queries = quantize_queries(call, inputs.q, prefill_tiling(call).rows)
    return Operands(queries, keys, values, masked_keys)
