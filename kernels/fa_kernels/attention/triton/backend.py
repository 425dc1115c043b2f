"""The ``triton`` backend: our portable kernels."""

from __future__ import annotations

from typing import Any

from fa_kernels.attention.backend import Backend, beyond_gpu_kernels, mismatched_query
from fa_kernels.attention.profit import Overheads, unprofitable_8_bits
from fa_kernels.attention.schedule import Schedule, split_schedule
from fa_kernels.attention.spec import AttentionSpec, Outputs
from fa_kernels.common.layout import vectorizable
from fa_kernels.runtime.plan import Plan

_OVERHEADS = Overheads(key=4000, query=1000, launch=40_000_000)


class TritonBackend(Backend):
    def beyond_kernels(self, spec: AttentionSpec) -> str | None:
        if spec.has_fp8_kv and not spec.is_decode and not spec.is_paged:
            return "only decode reads an FP8 cache directly"
        if spec.mask.has_blocks:
            return "only the 8-bit CUDA kernel for sm90 reads a block mask"
        return beyond_gpu_kernels(spec) or mismatched_query(spec)

    def unprofitable(self, spec: AttentionSpec) -> str | None:
        if spec.quantizes_values and spec.is_wide:
            return "above head size 128, the 8-bit Triton kernel is slower"
        return unprofitable_8_bits(spec, _OVERHEADS)

    def plan(
        self, plan: Plan, spec: AttentionSpec, inputs: Any, schedule: Schedule | None
    ) -> Outputs:
        from fa_kernels.attention.triton import decode, paged, prefill

        if spec.is_paged:
            return paged.attend(plan, spec, inputs, schedule or split_schedule(spec))
        q, k, v = (vectorizable(plan, x) for x in inputs[:3])
        kernel = decode if spec.is_decode else prefill
        return kernel.attend(plan, spec, inputs._replace(q=q, k=k, v=v))
