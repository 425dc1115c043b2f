"""The custom ops ahead of attention: RoPE, and writes to a cache.

A graph is traced with one op for each cache. If an op writes two views of one buffer, Inductor
copies the second, and torch 2.11 copies it from the wrong offset. So the passes join the two
writes later, when they can see whether the caches share a buffer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fa_kernels.common.layout import empty_heads
from fa_kernels.kv_cache.dispatch import plan_centres, plan_unpack, plan_writes
from fa_kernels.kv_cache.spec import Rotation, Tables, Write
from fa_kernels.runtime import dry_run
from fa_kernels.runtime.buffer import Buffer, Operand
from fa_kernels.runtime.execute import execute, planned
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.registration import define


def _writing_slots(planner: Callable[..., Any], at: int) -> Callable[..., Any]:
    """As `planned`. In a dry run, the slots of a paged cache, argument ``at``, are all padding."""

    def run(*args: Any, **options: Any) -> Any:
        if dry_run.current.get() is not None and options.get("place", "slot") == "slot":
            dry_run.note(args, tuple(options.items()))
            args = (*args[:at], args[at].new_full(args[at].shape, -1), *args[at + 1 :])
        return execute(planner, *args, **options)

    return run


def _to_slots(x: Buffer, cache: Buffer, scale: Operand) -> Write:
    one_sequence = x.as_strided((1, *x.shape), (0, *x.strides))
    return Write(one_sequence.transpose(1, 2), cache, "slot", scale)


def _append_one(plan: Plan, x: Buffer, cache: Buffer, slots: Buffer, scale: Operand) -> None:
    plan_writes(plan, None, _to_slots(x, cache, scale), None, slots)


def _append_both(
    plan: Plan, k: Buffer, v: Buffer, k_cache: Buffer, v_cache: Buffer, slots: Buffer, *scales: Any
) -> None:
    k_write, v_write = map(_to_slots, (k, v), (k_cache, v_cache), scales)
    plan_writes(plan, None, k_write, v_write, slots)


_append_to_caches = _writing_slots(_append_both, 4)


def _append_to_buffer(
    k: Tensor, v: Tensor, buffer: Tensor, slots: Tensor, k_scale: Any, v_scale: Any, *views: Any
) -> None:
    """A view is a cache's 4 sizes, its 4 strides, and its offset from the start of ``buffer``."""
    start = buffer.storage_offset()
    k_cache, v_cache = (buffer.as_strided(view[:4], view[4:8], start + view[8]) for view in views)
    _append_to_caches(k, v, k_cache, v_cache, slots, k_scale, v_scale)


def _cache_writes(place: Any, weight: Operand, k: Buffer, *stores: Operand) -> tuple[Write, Write]:
    v, k_cache, v_cache, k_scale, v_scale, *centre = stores
    return Write(k, k_cache, place, k_scale, weight, *centre), Write(v, v_cache, place, v_scale)


def _pack(plan: Plan, k: Buffer, *stores_and_slots: Operand) -> None:
    *stores, slots = stores_and_slots
    plan_writes(plan, None, *_cache_writes("run" if slots else "same", None, k, *stores), slots)


def _unpack(plan: Plan, codes: Buffer, scales: Buffer, centre: Operand, dtype: torch.dtype) -> Any:
    out = plan.empty(codes.shape, dtype)
    plan_unpack(plan, out, codes, scales, centre)
    return out


def _rope(
    plan: Plan,
    q: Buffer,
    k: Buffer,
    cos: Buffer,
    sin: Buffer,
    q_weight: Buffer | None,
    k_weight: Buffer | None,
    *stores_and_slots: Operand,
    place: str = "same",
    heads_first: bool = False,
    emulate: str | None = None,
    **rotation: Any,
) -> Any:
    def rotated(x: Buffer, weight: Buffer | None) -> Write:
        return Write(
            x, empty_heads(plan.empty, x.shape, x.dtype, heads_first), "same", None, weight
        )

    q_write, tables = rotated(q, q_weight), Tables(Rotation(**rotation), cos, sin)
    if place == "same":
        k_write = rotated(k, k_weight)
        plan_writes(plan, q_write, k_write, None, None, tables, emulate)
        return q_write.out, k_write.out
    *stores, slots = stores_and_slots
    plan_writes(plan, q_write, *_cache_writes(place, k_weight, k, *stores), slots, tables, emulate)
    return q_write.out


def _rope_shapes(*tensors: Any, heads_first: bool = False, place: str = "same", **_: Any) -> Any:
    q, k = (empty_heads(x.new_empty, x.shape, x.dtype, heads_first) for x in tensors[:2])
    return (q, k) if place == "same" else q


def _no_result(*_: Any) -> None:
    return None


APPEND_TO_CACHE = define(
    "append_to_cache(Tensor x, Tensor(a!) cache, Tensor slots, Tensor? scale) -> ()",
    _writing_slots(_append_one, 2),
    _no_result,
)
APPEND_TO_CACHES = define(
    "append_to_caches(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots,"
    " Tensor? k_scale, Tensor? v_scale) -> ()",
    _append_to_caches,
    _no_result,
)
APPEND_TO_BUFFER = define(
    "append_to_buffer(Tensor k, Tensor v, Tensor(a!) buffer, Tensor slots, Tensor? k_scale,"
    " Tensor? v_scale, SymInt[] k_view, SymInt[] v_view) -> ()",
    _append_to_buffer,
    _no_result,
)
_FP8_CACHE = (
    "Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor(c!) k_scale, Tensor(d!) v_scale,"
    " Tensor(e!) centre"
)
# Writes tokens to an FP8 cache from position ``slots`` on, or without ``slots`` from its start.
PACK_INTO = define(
    f"pack_into(Tensor k, {_FP8_CACHE}, Tensor? slots) -> ()", planned(_pack), _no_result
)
# Sets an FP8 cache's free centres from several keys. At ``position`` 0, all are free.
SET_CENTRES = define(
    "set_centres(Tensor k, Tensor(a!) centre, Tensor? position) -> ()",
    planned(plan_centres),
    _no_result,
)
# The passes look for this op ahead of attention, and have decode read the codes instead.
UNPACK = define(
    "unpack_cache(Tensor codes, Tensor scales, Tensor? centre, ScalarType dtype) -> Tensor",
    planned(_unpack),
    lambda codes, scales, centre, dtype: codes.new_empty(codes.shape, dtype=dtype),
    only_in_graphs=True,
)

# `Write`, `Tables` and `Rotation` describe the arguments.
_ROTATED = "Tensor q, Tensor k, Tensor cos, Tensor sin, Tensor? q_weight, Tensor? k_weight"
ROTATION_OPTIONS = (
    "int pairs, bool interleaved=False, bool compact=False, float? eps=None,"
    " float weight_offset=0.0, bool layer_norm=False, bool spans_heads=False,"
    " bool heads_first=False, str? emulate=None, bool strict=False"
)
ROPE = define(
    f"rope({_ROTATED}, *, {ROTATION_OPTIONS}) -> (Tensor, Tensor)",
    planned(_rope),
    _rope_shapes,
    only_in_graphs=True,
)
ROPE_AND_STORE = define(
    f"rope_and_store({_ROTATED}, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? k_scale,"
    f" Tensor? v_scale, Tensor slots, *, str place, {ROTATION_OPTIONS}) -> Tensor",
    _writing_slots(_rope, 11),
    _rope_shapes,
)
ROPE_AND_PACK = define(
    f"rope_and_pack({_ROTATED}, {_FP8_CACHE}, Tensor slots, *, str place,"
    f" {ROTATION_OPTIONS}) -> Tensor",
    planned(_rope),
    _rope_shapes,
)
