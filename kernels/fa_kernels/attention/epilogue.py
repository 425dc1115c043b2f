"""Decides where attention's output is quantized, and plans what follows the attention kernel.

A scale that stays within a head is found by the attention kernel itself, or by the merge if the
keys were split. A small merge can also find a scale for a whole token. Any other scale takes a
second pass over a 16-bit output.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import torch

from fa_kernels.attention.schedule import piece_count
from fa_kernels.attention.spec import (
    AttentionSpec,
    DenseInputs,
    Outputs,
    PagedInputs,
    Partials,
    empty_outputs,
)
from fa_kernels.common.layout import padded_dim, power_of_two
from fa_kernels.quant.dispatch import fastest_quant, plan_quant
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.quant.spec import QuantInputs, QuantOutputs
from fa_kernels.runtime.plan import Plan

# The sizes of quant group that a Triton kernel can finish. 0 stands for a static scale.
TRITON_GROUPS = (0, *(1 << power for power in range(9)))
# Beyond this many fp32 values a token, a merge in one program is slower than two launches.
_MOST_TOKEN_VALUES = 1 << 15


class Destination:
    """Where an attention kernel writes: to ``partials`` if there are any, or else to ``outputs``.

    ``groups`` are the quant groups that the kernel can finish, and ``quant`` is what it then has
    to apply. With one split and ``by_length``, only the tokens that get more go to ``partials``.
    ``order`` is the memory order in which the kernel prefers to write for a second pass.
    """

    def __init__(
        self,
        plan: Plan,
        spec: AttentionSpec,
        inputs: DenseInputs | PagedInputs,
        groups: Container[int],
        splits: int = 1,
        by_length: bool = False,
        order: Sequence[int] = (),
    ) -> None:
        self._plan, self._spec, self._out_scale = plan, spec, inputs.out_scale
        self.quant, self._splits = _within_head(spec, groups), splits
        self._fused = _within_merge(spec, splits) if splits > 1 else self.quant
        self.outputs = self._final = _final_outputs(plan, spec, inputs)
        if spec.epilogue.quant and not self._fused:
            order = order or ((0, 1, 2) if spec.is_paged else (0, 2, 1, 3))
            out = plan.empty(self._final.out.shape, spec.dtype, order)
            self.outputs = self._final._replace(out=out)
        self.partials = None
        if splits > 1 or by_length:
            slots = spec.heads * piece_count(spec.tokens, splits, by_length)
            self.partials = Partials(
                plan.empty((slots, padded_dim(spec.value_dim)), torch.float32),
                plan.empty((slots, 2), torch.float32),
                plan.empty((spec.tokens, 2), torch.int32) if by_length else None,
            )

    def finish(self, quant_backend: str | None = None) -> Outputs:
        """Call this after adding the attention kernel. Returns the call's outputs."""
        plan, scheme = self._plan, self._spec.epilogue.quant
        if self.partials:
            from fa_kernels.attention.triton.merge import merge

            to = self.outputs, self._fused, self._out_scale
            merge(plan, self._spec, self.partials, self._splits, *to)
        if scheme and not self._fused:
            x, codes = (
                out.transpose(1, 2) if len(out.shape) == 4 else out.view(*self._rows)
                for out in (self.outputs.out, self._final.out)
            )
            tensors = QuantOutputs(codes, self._final.scales), QuantInputs(x, self._out_scale)
            plan_quant(plan, *tensors, scheme, None, quant_backend or fastest_quant(plan.target))
        return self._final

    @property
    def _rows(self) -> tuple[int, int]:
        return self._spec.tokens, self._spec.heads * self._spec.value_dim


def _final_outputs(plan: Plan, spec: AttentionSpec, inputs: DenseInputs | PagedInputs) -> Outputs:
    outputs = empty_outputs(plan.empty, inputs.q, spec.value_dim, spec.epilogue)
    if inputs.out is not None:
        outputs = outputs._replace(out=plan.use(inputs.out, outputs.out))
    if isinstance(inputs, PagedInputs) and inputs.out_scales is not None:
        outputs = outputs._replace(scales=plan.use(inputs.out_scales, outputs.scales))
    return outputs


def _within_head(spec: AttentionSpec, groups: Container[int]) -> QuantScheme | None:
    scheme = spec.epilogue.quant
    if scheme is None or scheme.granularity in ("token", "tensor"):
        return None
    size = scheme.group_size
    return scheme if size in groups and spec.value_dim % (size or 1) == 0 else None


def _within_merge(spec: AttentionSpec, splits: int) -> QuantScheme | None:
    scheme = spec.epilogue.quant
    if scheme is None or _within_head(spec, TRITON_GROUPS):
        return scheme
    is_one_token = spec.tokens == 1 and not spec.is_ragged
    by_token = scheme.granularity == "token" or (scheme.granularity == "tensor" and is_one_token)
    values = power_of_two(spec.heads) * padded_dim(spec.value_dim) * splits
    return scheme if by_token and values <= _MOST_TOKEN_VALUES else None
