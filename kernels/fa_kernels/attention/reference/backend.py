"""The ``reference`` backend."""

from __future__ import annotations

import math
from typing import Any

import torch

from fa_kernels.attention.backend import Backend, mismatched_query
from fa_kernels.attention.epilogue import Destination
from fa_kernels.attention.reference.dense import attention
from fa_kernels.attention.reference.paged import paged_attention
from fa_kernels.attention.schedule import Schedule
from fa_kernels.attention.spec import AttentionSpec, Outputs
from fa_kernels.runtime.plan import Plan


class ReferenceBackend(Backend):
    """Rounds as the kernels of the backend that it ``imitates`` do."""

    def __init__(self, imitates: str = "triton") -> None:
        self._like_cuda = imitates == "cuda"

    def beyond_kernels(self, spec: AttentionSpec) -> str | None:
        return mismatched_query(spec)

    def plan(
        self, plan: Plan, spec: AttentionSpec, inputs: Any, schedule: Schedule | None
    ) -> Outputs:
        to = Destination(plan, spec, inputs, groups=())
        plan.call(self._attend, spec, inputs, to.outputs)
        return to.finish(quant_backend="reference")

    def _attend(self, spec: AttentionSpec, inputs: Any, outputs: Outputs) -> None:
        out, lse = inputs.q.new_zeros(()), inputs.q.new_full((), -math.inf)
        if not spec.is_empty:
            attend = paged_attention if spec.is_paged else attention
            is_prefill = spec.is_ragged if spec.is_paged else spec.quantizes_values
            with torch.autocast(inputs.q.device.type, enabled=False):
                out, lse = attend(spec, inputs, self._like_cuda and is_prefill)
        outputs.out.copy_(out)
        if outputs.lse is not None:
            outputs.lse.copy_(lse)
