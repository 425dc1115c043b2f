"""The ``cuda`` backend: our CUDA C++ kernels, for 8-bit prefill and for FP8 caches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from fa_kernels.attention.backend import Backend, beyond_gpu_kernels
from fa_kernels.attention.cuda.schedule import (
    MOST_WARP_KEYS,
    decode_schedule,
    decode_schedules,
    prefill_schedule,
)
from fa_kernels.attention.profit import Overheads, unprofitable_8_bits
from fa_kernels.attention.schedule import CUDA_ROWS, Schedule, Tiling, has_short_queries
from fa_kernels.attention.spec import AttentionSpec, Outputs
from fa_kernels.common.layout import vectorizable
from fa_kernels.runtime.nvrtc import missing_compiler
from fa_kernels.runtime.plan import Plan

_FP8_OVERHEADS = Overheads(key=600, query=200, launch=8_000_000)
_INT8_OVERHEADS = Overheads(key=800, query=250, launch=10_000_000)
_SOFTCAP_OVERHEADS = Overheads(key=2000, query=500, launch=20_000_000)  # not fitted, so set high
_WIDE_OVERHEADS = Overheads(key=2800, query=1400, launch=64_000_000)
_DECODE_SIZES = (64, 128, 256)


class CudaBackend(Backend):
    def beyond_kernels(self, spec: AttentionSpec) -> str | None:
        return beyond_gpu_kernels(spec) or _LIMITS[spec.kv.layout](spec)

    def missing_package(self) -> str | None:
        return missing_compiler()

    def unprofitable(self, spec: AttentionSpec) -> str | None:
        if spec.gpu.capability != 90:
            return f"the CUDA kernels have not been measured on {spec.gpu}"
        if spec.mask.kind == "bool":
            return "the CUDA kernel is slow on partly masked tiles, and this mask may be all such"
        if spec.is_ragged and None not in (spec.batch, spec.tokens):
            items = max(spec.tokens * spec.heads // CUDA_ROWS, spec.batch * spec.kv_heads)
            if items < spec.gpu.multiprocessors // 2 or has_short_queries(spec):
                return "these queries are too few to fill the GPU without splitting the keys"
        return unprofitable_8_bits(spec, _overheads(spec))

    def plan(
        self, plan: Plan, spec: AttentionSpec, inputs: Any, schedule: Schedule | None
    ) -> Outputs:
        from fa_kernels.attention.cuda import decode, paged, prefill

        attend = {"dense": prefill.attend, "fp8_cache": decode.attend, "paged": paged.attend}
        schedule = schedule or (decode_schedule if spec.is_decode else prefill_schedule)(spec)
        inputs = inputs._replace(q=vectorizable(plan, inputs.q))
        return attend[spec.kv.layout](plan, spec, inputs, schedule)  # type: ignore[operator]

    def largest_schedule(self, spec: AttentionSpec) -> Schedule:
        if spec.is_ragged:
            return prefill_schedule(spec)._replace(sorts=spec.batch > 1)
        # Narrower tables may not be shared out by length, and may then take the smallest blocks.
        even = [each._replace(by_length=False) for each in decode_schedules(spec)]
        return max(decode_schedule(spec), *even, key=lambda each: each.splits)

    def tilings(self, spec: AttentionSpec) -> list[Tiling]:
        return [each.tiling for each in decode_schedules(spec)]

    def warm_ups(self, largest: AttentionSpec) -> Iterator[tuple[AttentionSpec, Schedule | None]]:
        if not largest.is_ragged:
            for small, schedule in super().warm_ups(largest):
                yield small, schedule
                if schedule and largest.window > MOST_WARP_KEYS:
                    yield small, schedule._replace(by_length=True)
            return
        most = self.largest_schedule(largest)
        for tokens in (1, 2):  # a per-tensor scale over one token takes another kernel
            small = largest.resized(tokens, tokens, largest.kv.page_size)
            yield small, most._replace(gathered_tiles=min(most.gathered_tiles, 1))


def _overheads(spec: AttentionSpec) -> Overheads:
    if spec.is_wide:
        return _WIDE_OVERHEADS
    if spec.softcap is not None:
        return _SOFTCAP_OVERHEADS
    return _INT8_OVERHEADS if spec.query_dtype == torch.int8 else _FP8_OVERHEADS


def _beyond_prefill(spec: AttentionSpec) -> str | None:
    if spec.gpu.capability != 90:
        return "the CUDA prefill kernel is for sm90"
    return None if spec.quantizes_query else "the CUDA prefill kernel needs an 8-bit query"


def _beyond_head_sizes(spec: AttentionSpec, sizes: tuple[int, ...]) -> str | None:
    is_known = spec.head_dim == spec.value_dim and spec.head_dim in sizes
    return None if is_known else f"the CUDA kernel needs one head size among {sizes}"


def _beyond_dense(spec: AttentionSpec) -> str | None:
    if spec.is_decode or spec.has_fp8_kv:
        return "over dense K and V, the CUDA kernels only do prefill, and decode from an FP8Cache"
    if spec.mask.kind == "bias":
        return "the CUDA kernel takes no additive mask"
    if min(spec.head_dim, spec.value_dim) <= 32:
        return "the CUDA kernel needs head sizes above 32"
    return _beyond_prefill(spec)


def _beyond_fp8_cache(spec: AttentionSpec) -> str | None:
    if spec.epilogue.returns_lse or spec.mask.has_blocks:
        return "the CUDA kernel for an FP8Cache takes no block mask, and returns no log-sum-exp"
    if spec.queries.length != 1 or spec.mask.kind not in (None, "keys") or not spec.centres_keys:
        return "the CUDA kernel for an FP8Cache takes one query, a bool mask, and plain softmax"
    return _beyond_head_sizes(spec, _DECODE_SIZES)


def _beyond_paged(spec: AttentionSpec) -> str | None:
    if spec.kv.dtype != torch.float8_e4m3fn:
        return "the CUDA kernels read only e4m3 pages"
    if reason := _beyond_head_sizes(spec, (64, 128) if spec.is_ragged else _DECODE_SIZES):
        return reason
    if spec.kv.page_size % 16 or not spec.kv.is_regular:
        return "the CUDA kernels need pages of 16n keys, aligned, and laid out alike in K and V"
    return _beyond_prefill(spec) if spec.is_ragged else None


_LIMITS = {"dense": _beyond_dense, "fp8_cache": _beyond_fp8_cache, "paged": _beyond_paged}
