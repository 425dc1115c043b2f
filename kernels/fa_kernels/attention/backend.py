"""The interface of an attention backend, and the limits that backends share."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from typing import Any

import torch

from fa_kernels.attention.schedule import (
    SHORT_QUERY_ROWS,
    Schedule,
    Tiling,
    split_schedule,
    split_tilings,
)
from fa_kernels.attention.spec import AttentionSpec, Outputs
from fa_kernels.common.layout import power_of_two
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.target import has_triton


class Backend(abc.ABC):
    """Each check returns None for yes, and the reason for no. None of them reads a setting."""

    def unsupported(self, spec: AttentionSpec) -> str | None:
        """The support check: can this backend run the call, correctly, on its target?"""
        return self.beyond_kernels(spec) or self.missing_package()

    @abc.abstractmethod
    def beyond_kernels(self, spec: AttentionSpec) -> str | None:
        """The part of the support check that does not depend on what is installed."""

    def missing_package(self) -> str | None:
        return None

    def unprofitable(self, spec: AttentionSpec) -> str | None:
        """Why a supported call is measured not to be worth running here."""
        return None

    @abc.abstractmethod
    def plan(
        self, plan: Plan, spec: AttentionSpec, inputs: Any, schedule: Schedule | None
    ) -> Outputs:
        """Adds the call's launches. Only warm-up and workspace sizing dictate a ``schedule``."""

    # The rest is for paged calls. By default it describes the Triton kernel.

    def largest_schedule(self, spec: AttentionSpec) -> Schedule:
        """The one with the most scratch memory, for this call or the same with narrower tables."""
        return split_schedule(spec)

    def tilings(self, spec: AttentionSpec) -> list[Tiling]:
        return split_tilings(spec)

    def warm_ups(self, largest: AttentionSpec) -> Iterator[tuple[AttentionSpec, Schedule | None]]:
        """Small calls that together build all that a call of at most these sizes can need."""
        # Splits do not always fall with the batch, and a larger tile reaches further back.
        sizes = [(batch, batch) for batch in range(1, min(largest.batch, 1024) + 1)]
        sizes.append((1, SHORT_QUERY_ROWS // largest.group + 1))
        specs = [with_tokens(largest, *size, largest.kv.length) for size in sizes]
        most = max(self.largest_schedule(spec).splits for spec in specs)
        # The merge kernel has one variant for each power of two.
        counts = [n for n in range(1, most + 1) if n in (most, power_of_two(n))]
        for batch in (1, 2):  # a per-tensor scale over a single token is found as a per-token one
            small = with_tokens(largest, batch, batch, largest.kv.page_size)
            yield from (
                (small, Schedule(each, n)) for each in self.tilings(largest) for n in counts
            )


def with_tokens(spec: AttentionSpec, batch: int, tokens: int, keys: int) -> AttentionSpec:
    """Resizes a paged call. Unless its queries are ragged, it keeps one for each sequence."""
    return spec.resized(batch, tokens if spec.is_ragged else 1, keys)


def beyond_gpu_kernels(spec: AttentionSpec) -> str | None:
    """The limits of all GPU backends: each quantizes and summarises through Triton."""
    if spec.target is None:
        return "the tensors are not on an NVIDIA GPU"
    if spec.target.capability < 80:
        return f"{spec.target} is older than sm80"
    if not has_triton():
        return "Triton is not installed"
    if spec.dtype not in (torch.bfloat16, torch.float16):
        return f"the kernels take bfloat16 and float16, not {spec.dtype}; cast the model to one"
    for dim in (spec.head_dim, spec.value_dim):
        if dim % 8 or dim > 256:
            return f"head size {dim} is not a multiple of 8 up to 256"
    if not 0 < spec.scale < float("inf"):
        return f"the softmax scale {spec.scale} is not positive and finite"
    if not spec.target.has_fp8 and (spec.quantizes_query or spec.has_fp8_kv or spec.epilogue.quant):
        return f"{spec.target} has no FP8 instructions"
    if spec.epilogue.returns_lse and spec.is_paged:
        return "the paged kernels return no log-sum-exp"
    return spec.beyond_limits()


def mismatched_query(spec: AttentionSpec) -> str | None:
    """Paged or FP8 keys are read as they are, so an 8-bit query has to be of their dtype."""
    is_read_directly = spec.is_paged or spec.has_fp8_kv
    if is_read_directly and spec.quantizes_query and spec.kv.dtype != spec.query_dtype:
        return "an FP8 query needs an e4m3 cache"
    return None
