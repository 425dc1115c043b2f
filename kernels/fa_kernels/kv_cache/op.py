"""The custom ops ahead of attention: RoPE, and writes to a cache.

A graph is traced with one op for each cache. If an op writes two views of one buffer, Inductor
copies the second, and torch 2.11 copies it from the wrong offset. So the passes join the two
writes later, when they can see whether the caches share a buffer.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fa_kernels.attention.spec import empty_outputs
from fa_kernels.kv_cache.reference import write as reference
from fa_kernels.kv_cache.spec import Rotation, Tables, Write
from fa_kernels.runtime import dry_run as rehearsal
from fa_kernels.runtime.registration import define
from fa_kernels.runtime.replay import replayed
from fa_kernels.runtime.running import by_triton_or_reference


def _write_heads(
    q: Write | None, k: Write, *rest: Any, emulate: Any = None, strict: bool = False
) -> None:
    def by_triton() -> None:
        from fa_kernels.kv_cache.triton.write import write_heads

        write_heads(q, k, *rest)

    by_reference = functools.partial(reference.write_heads, q, k, *rest)
    what = "cache write" if q is None else "RoPE"
    is_fp8 = k.out.dtype.itemsize == 1
    by_triton_or_reference(what, k.x, by_triton, by_reference, is_fp8, emulate, strict)


def _into_slots(run: Any, slots: Tensor, *tensors: Tensor | None, options: Any = ()) -> Any:
    """``run`` writes to these slots of a paged cache, unless this is a rehearsal."""

    def repeat(other_slots: Tensor) -> Sequence[Tensor]:
        return replayed(run, (other_slots, *tensors), *options)

    if (rehearsed := rehearsal.current.get()) is None:
        return repeat(slots)
    rehearsed.note((slots, *tensors), *options)
    return repeat(slots.new_full(slots.shape, -1))


def _run_append(tensors: Sequence[Any]) -> Sequence[Tensor]:
    slots, *given = tensors
    k, *v = (
        Write(x.unsqueeze(0).transpose(1, 2), cache, "slot", scale)
        for x, cache, scale in zip(given[::3], given[1::3], given[2::3], strict=True)
    )
    _write_heads(None, k, v[0] if v else None, slots, None)
    return ()


# Takes the slots, and one or two of (values, cache, scale).
_append = functools.partial(_into_slots, _run_append)


def _append_to_cache(x: Tensor, cache: Tensor, slots: Tensor, scale: Tensor | None) -> None:
    _append(slots, x, cache, scale)


def _append_to_caches(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: Any,
    v_scale: Any,
) -> None:
    _append(slots, k, k_cache, k_scale, v, v_cache, v_scale)


def _append_to_buffer(
    k: Tensor, v: Tensor, buffer: Tensor, slots: Tensor, k_scale: Any, v_scale: Any, *views: Any
) -> None:
    """A view is a cache's 4 sizes, its 4 strides, and its offset from the start of ``buffer``."""
    start = buffer.storage_offset()
    k_cache, v_cache = (buffer.as_strided(view[:4], view[4:8], start + view[8]) for view in views)
    _append(slots, k, k_cache, k_scale, v, v_cache, v_scale)


def _cache_writes(k: Tensor, place: Any, weight: Any, v: Tensor, *cache: Any) -> list[Write]:
    k_cache, v_cache, k_scale, v_scale, *centre = cache
    return [Write(k, k_cache, place, k_scale, weight, *centre), Write(v, v_cache, place, v_scale)]


def _run_pack(tensors: Sequence[Any]) -> Sequence[Tensor]:
    k, *stores, slots = tensors
    place = "same" if slots is None else "run"
    _write_heads(None, *_cache_writes(k, place, None, *stores), slots, None)
    return ()


def _pack_into(*tensors: Any) -> None:
    replayed(_run_pack, tensors)


def _empty_like(x: Tensor, heads_first: bool) -> Tensor:
    return empty_outputs(x, x.shape[3], None, heads_first).out


def _run_rope(tensors: Sequence[Any], *options: Any) -> Sequence[Tensor]:
    slots, q, k, cos, sin, q_weight, k_weight, *stores = tensors
    heads_first, place, emulate, strict, *rotation = options
    q_write = Write(q, _empty_like(q, heads_first), "same", weight=q_weight)
    v_write = None
    if stores:
        k_write, v_write = _cache_writes(k, place, k_weight, *stores)
    else:
        k_write = Write(k, _empty_like(k, heads_first), "same", weight=k_weight)
    tables = Tables(Rotation(**dict(rotation)), cos, sin)
    _write_heads(q_write, k_write, v_write, slots, tables, emulate=emulate, strict=strict)
    return (q_write.out,) if stores else (q_write.out, k_write.out)


def _rope(
    *tensors: Any,
    heads_first: bool = False,
    place: str = "same",
    emulate: str | None = None,
    strict: bool = False,
    **rotation: Any,
) -> Any:
    options = heads_first, place, emulate, strict, *rotation.items()
    if place == "same":
        return replayed(_run_rope, (None, *tensors), *options)
    if place == "slot":
        return _into_slots(_run_rope, tensors[-1], *tensors[:-1], options=options)[0]
    return replayed(_run_rope, (tensors[-1], *tensors[:-1]), *options)[0]


def _rope_shapes(*tensors: Any, heads_first: bool = False, place: str = "same", **_: Any) -> Any:
    q, k = (_empty_like(x, heads_first) for x in tensors[:2])
    return (q, k) if place == "same" else q


def _no_result(*_: Any) -> None:
    return None


APPEND_TO_CACHE = define(
    "append_to_cache(Tensor x, Tensor(a!) cache, Tensor slots, Tensor? scale) -> ()",
    _append_to_cache,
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
_PACKED = (
    "Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor(c!) k_scale, Tensor(d!) v_scale,"
    " Tensor(e!) centre"
)
# To a "run", or without ``slots`` to the "same" place.
PACK_INTO = define(f"pack_into(Tensor k, {_PACKED}, Tensor? slots) -> ()", _pack_into, _no_result)

# `Write`, `Tables` and `Rotation` describe the arguments.
_ROTATED = "Tensor q, Tensor k, Tensor cos, Tensor sin, Tensor? q_weight, Tensor? k_weight"
_ROTATION = (
    "int pairs, bool interleaved=False, bool compact=False, float? eps=None,"
    " float weight_offset=0.0, bool heads_first=False, str? emulate=None, bool strict=False"
)
ROPE = define(
    f"rope({_ROTATED}, *, {_ROTATION}) -> (Tensor, Tensor)",
    _rope,
    _rope_shapes,
    only_in_graphs=True,
)
ROPE_AND_STORE = define(
    f"rope_and_store({_ROTATED}, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? k_scale,"
    f" Tensor? v_scale, Tensor slots, *, str place, {_ROTATION}) -> Tensor",
    _rope,
    _rope_shapes,
)
ROPE_AND_PACK = define(
    f"rope_and_pack({_ROTATED}, {_PACKED}, Tensor slots, *, str place, {_ROTATION}) -> Tensor",
    _rope,
    _rope_shapes,
)
