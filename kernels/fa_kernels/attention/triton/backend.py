"""The ``triton`` backend: our portable kernels."""

from __future__ import annotations

import functools
import importlib.util

import torch

from fa_kernels.attention import schedule as plan
from fa_kernels.attention.backend import PlannedBackend, unsupported_query
from fa_kernels.attention.profit import Overheads, unprofitable_8_bits
from fa_kernels.attention.spec import AttentionCall, AttentionInputs, AttentionOutputs, PagedInputs
from fa_kernels.runtime.target import Target

_OVERHEADS = Overheads(key=4000, query=1000, launch=40_000_000)


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def can_run_triton(target: Target) -> bool:
    return target.capability >= 80 and _is_installed()


def unsupported_by_gpu_kernels(call: AttentionCall) -> str | None:
    """The limits that all GPU backends share: each quantizes and summarises through Triton."""
    if call.target is None:
        return "the tensors are not on an NVIDIA GPU"
    if call.target.capability < 80:
        return f"{call.target} is older than sm80"
    if not _is_installed():
        return "Triton is not installed"
    if call.dtype not in (torch.bfloat16, torch.float16):
        return f"the kernels take bfloat16 and float16, not {call.dtype}"
    for dim in (call.head_dim, call.value_dim):
        if dim % 8 or dim > 256:
            return f"head size {dim} is not a multiple of 8 up to 256"
    if not 0 < call.scale < float("inf"):
        return f"the softmax scale {call.scale} is not positive and finite"
    if not call.target.has_fp8 and (
        call.quantizes_query or call.has_fp8_cache or call.output_quant
    ):
        return f"{call.target} has no FP8 instructions"
    return call.beyond_limits()


class TritonBackend(PlannedBackend):
    def unsupported(self, call: AttentionCall) -> str | None:
        if call.has_fp8_cache and not call.is_decode and not call.paging:
            return "only decode reads an FP8 cache directly"
        return unsupported_by_gpu_kernels(call) or unsupported_query(call)

    def unprofitable(self, call: AttentionCall) -> str | None:
        if call.quantizes_values and call.is_wide:
            return "above head size 128, the 8-bit Triton kernel is slower"
        return unprofitable_8_bits(call, _OVERHEADS)

    def run(
        self, call: AttentionCall, inputs: AttentionInputs, heads_first: bool
    ) -> AttentionOutputs:
        from fa_kernels.attention.triton.dense import attention

        return attention(call, inputs, heads_first)

    def run_planned(
        self, call: AttentionCall, inputs: PagedInputs, launch_plan: plan.DecodePlan
    ) -> AttentionOutputs:
        from fa_kernels.attention.triton.paged import paged_attention

        return paged_attention(call, inputs, launch_plan)
