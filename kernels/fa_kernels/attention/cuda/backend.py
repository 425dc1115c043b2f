"""The ``cuda`` backend: our CUDA C++ kernels, for 8-bit prefill and for FP8 caches."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import torch

from fa_kernels.attention import schedule as plan
from fa_kernels.attention.backend import PlannedBackend, WarmUp
from fa_kernels.attention.profit import Overheads, unprofitable_8_bits
from fa_kernels.attention.spec import AttentionCall, AttentionInputs, AttentionOutputs, PagedInputs
from fa_kernels.attention.triton.backend import unsupported_by_gpu_kernels
from fa_kernels.runtime.nvrtc import missing_compiler

_OVERHEADS = Overheads(key=600, query=450, launch=10_000_000)
_FULL_SCORE_OVERHEADS = Overheads(key=2000, query=500, launch=20_000_000)
_WIDE_OVERHEADS = Overheads(key=2800, query=1400, launch=64_000_000)
_DECODE_SIZES = (64, 128, 256)


class CudaBackend(PlannedBackend):
    def unsupported(self, call: AttentionCall) -> str | None:
        reason = unsupported_by_gpu_kernels(call)
        reason = reason or (_unsupported_paged(call) if call.paging else _unsupported_dense(call))
        return reason or missing_compiler()

    def unprofitable(self, call: AttentionCall) -> str | None:
        assert call.target is not None
        if call.target.capability != 90:
            return f"the CUDA kernels have not been measured on {call.target}"
        if call.mask_kind == "bool":
            return "the CUDA kernel is slow on partly masked tiles, and this mask may be all such"
        if call.paging is None:
            return unprofitable_8_bits(call, _overheads(call))
        if call.q_len is None and plan.prefers_splitting(call):
            return "these queries are too few to fill the GPU without splitting the keys"
        return None

    def run(
        self, call: AttentionCall, inputs: AttentionInputs, heads_first: bool
    ) -> AttentionOutputs:
        from fa_kernels.attention.cuda.decode import packed_attention
        from fa_kernels.attention.cuda.prefill import attention

        return (packed_attention if call.is_packed else attention)(call, inputs, heads_first)

    def paged_plan(self, call: AttentionCall) -> plan.DecodePlan:
        return plan.cuda_plan(call)

    def paged_tilings(self, call: AttentionCall) -> list[plan.Tiling]:
        return plan.cuda_tilings(call)

    def most_splits(self, call: AttentionCall) -> int:
        if call.q_len is None:
            return 1
        return max(each.splits for each in plan.cuda_decode_plans(call))

    def workspace_bytes(self, call: AttentionCall) -> int:
        served = dataclasses.replace(call, query_dtype=torch.float8_e4m3fn)
        if call.q_len == 1 or _unsupported_paged(served):
            return super().workspace_bytes(call)
        prepared = 4 * plan.MOST_SORTED_ROW_TILES + math.prod(plan.gathered_shape(served))
        return super().workspace_bytes(call) + prepared

    def warm_ups(self, largest: AttentionCall) -> Iterator[WarmUp]:
        assert largest.paging and largest.kv_len
        yield from super().warm_ups(largest)
        if largest.q_len is None:
            yield WarmUp(2, 1, self.run_paged, plan.least_sorting_tokens(largest))
        if plan.gathered_shape(largest)[0]:
            width = largest.kv_len // largest.paging.page_size
            yield WarmUp(1, width, self.run_paged, plan.least_gathering_tokens(largest))

    def run_planned(
        self, call: AttentionCall, inputs: PagedInputs, launch_plan: plan.DecodePlan
    ) -> AttentionOutputs:
        from fa_kernels.attention.cuda.paged import paged_attention

        return paged_attention(call, inputs, launch_plan)


def _overheads(call: AttentionCall) -> Overheads:
    if call.is_wide:
        return _WIDE_OVERHEADS
    return _OVERHEADS if plan.has_half_scores(call) else _FULL_SCORE_OVERHEADS


def _unsupported_prefill(call: AttentionCall) -> str | None:
    if call.target is None or call.target.capability != 90:
        return "the CUDA prefill kernel is for sm90"
    return None if call.quantizes_query else "the CUDA prefill kernel needs an 8-bit query"


def _unsupported_dense(call: AttentionCall) -> str | None:
    if call.is_packed:
        return _unsupported_packed(call)
    if call.is_decode or call.has_fp8_cache:
        return "over dense K and V, the CUDA kernels only do prefill, and decode from an FP8Cache"
    if call.mask_kind == "bias":
        return "the CUDA kernel takes no additive mask"
    if min(call.head_dim, call.value_dim) <= 32:
        return "the CUDA kernel needs head sizes above 32"
    return _unsupported_prefill(call)


def _unsupported_packed(call: AttentionCall) -> str | None:
    if call.q_len != 1 or call.mask_kind not in (None, "keys") or not call.centres_keys:
        return "the CUDA kernel for an FP8Cache takes one query, a bool mask, and plain softmax"
    return _unsupported_head_size(call, _DECODE_SIZES)


def _unsupported_head_size(call: AttentionCall, sizes: tuple[int, ...]) -> str | None:
    is_known = call.head_dim == call.value_dim and call.head_dim in sizes
    return None if is_known else f"the CUDA kernel needs one head size among {sizes}"


def _unsupported_paged(call: AttentionCall) -> str | None:
    assert call.paging is not None
    if call.kv_dtype != torch.float8_e4m3fn:
        return "the CUDA kernels read only e4m3 pages"
    if reason := _unsupported_head_size(call, _DECODE_SIZES if call.q_len == 1 else (64, 128)):
        return reason
    if call.paging.page_size % 16 or not call.paging.is_regular:
        return "the CUDA kernels need pages of 16n keys, aligned, and laid out alike in K and V"
    return None if call.q_len == 1 else _unsupported_prefill(call)
