"""Fuses what lies between the projections and attention: QK-norm, RoPE and the cache write."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, NamedTuple, cast

import torch
from torch import fx

from fa_fused.common import torch_private
from fa_fused.common.checks import MODEL_DTYPES
from fa_fused.common.config import Settings
from fa_fused.common.report import Site
from fa_fused.graph import fusability
from fa_fused.graph.axes import Axes, arranged, behind_axis_views
from fa_fused.graph.builder import Builder, is_heads_first
from fa_fused.graph.layout import Axis, are_apart
from fa_fused.graph.nodes import (
    NoMatch,
    arguments,
    aten,
    dtype,
    expression,
    is_tensor,
    shape,
    source,
    value,
)
from fa_fused.graph.vocabulary import known_op
from fa_fused.match.key_value import static_quant
from fa_fused.match.producers import match_norm
from fa_fused.match.rope import match_rope
from fa_fused.match.rope_tables import is_same_table, real_tables
from fa_fused.match.streams import StreamMatcher, before_copies
from fa_fused.passes.streams import fuse_streams
from fa_kernels.attention.op import ATTENTION, ATTENTION_WITH_LSE
from fa_kernels.common.layout import power_of_two
from fa_kernels.kv_cache.op import (
    APPEND_TO_CACHES,
    PACK_INTO,
    ROPE,
    ROPE_AND_PACK,
    ROPE_AND_STORE,
    UNPACK,
)
from fa_kernels.kv_cache.spec import Rotation

_DENSE_AXES: Axes = (0, 1, 2, 3)
_PAGED_AXES: Axes = (None, 1, 0, 2)


class _Rotated(NamedTuple):
    """All but the weight are ``[batch, heads, tokens, channels]``."""

    rotation: Rotation
    x: fx.Node
    cos: fx.Node
    sin: fx.Node
    weight: fx.Node | None


class _Store(NamedTuple):
    """The write of new keys and values to the caches that attention reads."""

    k: fx.Node
    arguments: dict[str, Any]  # of the functionalized op
    caches: dict[fx.Node, Any]  # afterwards, each with its place among the op's results
    op: Any = ROPE_AND_STORE


def fuse_prologue(
    builder: Builder, attention: list[tuple[Site, fx.Node | None]], settings: Settings
) -> list[Site]:
    sites = []
    for site, node in attention:
        route = {"emulate": site.emulated_target, "strict": settings.strict}
        try:
            fused = _fuse(builder, node, route) if node and settings.fuse_prologue else None
            sites.append(dataclasses.replace(site, prologue=fused))
        except NoMatch as miss:
            sites.append(dataclasses.replace(site, prologue_reason=str(miss)))
    return sites


def _fuse(builder: Builder, attention: fx.Node, route: dict[str, Any]) -> str | None:
    """Returns what it fused ahead of one of our attention nodes."""
    builder.anchor = attention
    is_dense = attention.target in (ATTENTION, ATTENTION_WITH_LSE)
    axes = _DENSE_AXES if is_dense else _PAGED_AXES
    q, k, v = cast(list[fx.Node], attention.args[:3])
    if is_dense:
        store = _fp8_cache_store(k) or _dense_store(builder, k, v)
    else:
        store = _paged_store(builder, k)
    new_k = store.k if store else k
    queries, keys = _rotated(builder, q, axes), _rotated(builder, new_k, axes)
    if not queries or not keys or not _are_alike(queries, keys):
        if is_dense and not store:
            return fuse_streams(builder, q, k, route)
        if fusability.is_in_memory(q):
            return None
        StreamMatcher(builder).streams(q, axes)  # it names a step that no kernel of ours has
        raise NoMatch(
            "beside a cache, Q and the new K have to be rotated alike, straight from their"
            " projections or from an RMS norm by head, and no step may have another use"
        )
    if not (store or is_dense):
        raise NoMatch("no append_kv in this graph writes the cache")
    tensors = {"q": queries.x, "k": keys.x, "cos": queries.cos, "sin": queries.sin}
    tensors |= {"q_weight": queries.weight, "k_weight": keys.weight}  # type: ignore[dict-item]
    options = vars(queries.rotation) | route | {"heads_first": is_dense and is_heads_first(q)}
    if store and _can_follow(store, queries, keys):
        node = builder.call_anew(
            torch_private.FUNCTIONALIZED, store.op, **tensors, **store.arguments, **options
        )
        results = {cache: builder.item(node, index) for cache, index in store.caches.items()}
    else:
        node, store = builder.call_anew(ROPE, *tensors.values(), **options), None
        results = {new_k: _like(builder, builder.item(node, 1), new_k)}
    results[q] = _like(builder, builder.item(node, 0), q)
    builder.replace(results)
    steps = queries.rotation.eps is not None and "norm", "rope", store and "cache write"
    return " + ".join(step for step in steps if step)


def _can_follow(store: _Store, queries: _Rotated, keys: _Rotated) -> bool:
    dim = int(shape(keys.x)[3])
    if store.op is ROPE_AND_PACK and not 2 * keys.rotation.pairs == dim == power_of_two(dim):
        return False
    # The kernel's blocks run in any order, so none may read what another writes.
    read = (queries.x, keys.x, keys.cos, keys.sin, store.arguments["v"], store.arguments["slots"])
    written = store.arguments["_all_bases"]
    if any(torch_private.share_memory(value(a), value(b)) for a in read for b in written):
        return False
    return len(store.k.users) == 1 and shape(store.arguments["v"])[:3] == shape(keys.x)[:3]


def _like(builder: Builder, new: fx.Node, old: fx.Node) -> fx.Node:
    if len(shape(old)) == 3:
        new = builder.reshape(builder.permute(new, [0, 2, 1, 3]), shape(old))
    return new if len(old.users) == 1 else builder.with_strides_of(new, old)


def _are_alike(q: _Rotated, k: _Rotated) -> bool:
    q_shape, k_shape = shape(q.x), shape(k.x)
    is_same_size = (q_shape[0], *q_shape[2:]) == (k_shape[0], *k_shape[2:])
    tables = is_same_table(q.cos, k.cos) and is_same_table(q.sin, k.sin)
    return is_same_size and q.rotation == k.rotation and tables


def _rotated(builder: Builder, tensor: fx.Node, axes: Axes) -> _Rotated | None:
    result, axes = behind_axis_views(tensor, axes)
    if not (rope := match_rope(result)):
        return None
    rotation, rank, x, x_axes, weight = rope.rotation, len(shape(result)), rope.x, axes, None
    normed, norm_axes = behind_axis_views(x, axes)
    if norm := match_norm(before_copies(normed)):
        x, x_axes, weight = norm.x, norm_axes, norm.weight
        eps, offset = norm.producer.eps, norm.producer.weight_offset
        rotation = dataclasses.replace(rotation, eps=eps, weight_offset=offset)
    inside = fusability.between([x], tensor, (*rope.tables.nodes, weight))
    if not fusability.is_in_memory(x) or not fusability.is_closed(inside, tensor):
        return None
    if dtype(x) != dtype(tensor) or not (weight is None or value(weight).is_contiguous()):
        return None
    cos, sin = (arranged(builder, t, axes, rank) for t in real_tables(builder, rope.tables))
    return _Rotated(rotation, arranged(builder, x, x_axes, len(shape(x))), cos, sin, weight)


def _dense_store(builder: Builder, k: fx.Node, v: fx.Node) -> _Store | None:
    """``cache[:, :, positions] = new``, as transformers' StaticCache does."""
    writes = [k, v]
    if any(write.target is not aten.index_put.default for write in writes):
        return None
    keys, values = map(arguments, writes)
    positions = keys["indices"][-1]
    caches = [keys["self"], values["self"]]
    for given in (keys, values):
        cache, new = shape(given["self"]), shape(given["values"])
        if (
            given["accumulate"]
            or list(given["indices"]) != [None, None, positions]
            or not dtype(positions).is_signed
            or value(positions).device != value(k).device
            or (*cache[:2], *shape(positions), cache[3]) != new
            or dtype(given["self"]) != dtype(given["values"])
            or not _is_writable(given["self"])
        ):
            return None
    if torch_private.share_memory(*map(value, caches)):
        return None
    start = _start_of_run(positions)
    (new_k, k_scale), (new_v, v_scale) = _before_quants(builder, keys["values"], values["values"])
    stored = {"v": new_v, "k_scale": k_scale, "v_scale": v_scale, "slots": start or positions}
    stored |= {"_k_cache_base_index": 0, "_v_cache_base_index": 1, "_all_bases": caches}
    return _Store(new_k, stored | {"place": "run" if start else "position"}, {k: 1, v: 2})


def _before_quants(builder: Builder, *new: fx.Node) -> list[tuple[fx.Node, fx.Node | None]]:
    """K and V with their static scales, if only the cache takes their codes."""
    quants = [static_quant(builder, x) if len(x.users) == 1 else None for x in new]
    found = [quant for quant in quants if quant and dtype(quant.x) in MODEL_DTYPES]
    is_pair = len(found) == 2 and dtype(found[0].x) == dtype(found[1].x)
    return [*found] if is_pair else [(x, None) for x in new]


def _is_writable(cache: fx.Node) -> bool:
    """``index_put`` also takes a tensor whose elements share memory, such as an expanded one."""
    sizes, strides = shape(cache), tuple(map(expression, value(cache).stride()))
    axes = [Axis(*pair) for pair in zip(sizes, strides, strict=True)]
    # torch 2.11 copies a view from the wrong place, if it has to keep the original.
    is_own = cache.op == "placeholder" or expression(value(cache).storage_offset()) == 0
    return is_own and strides[3] == 1 and are_apart(axes)


def _start_of_run(positions: fx.Node) -> fx.Node | None:
    """``start`` in ``arange(n) + start``, which then needs no launch of its own."""
    if known_op(positions) != "add" or dtype(positions) != torch.int64:
        return None
    for steps, start in itertools.permutations(positions.all_input_nodes, 2):
        given = arguments(steps) if known_op(steps) == "iota" else {}
        is_count = (given.get("start"), given.get("step")) == (0, 1)
        is_alike = is_count and is_tensor(start) and value(start).device == value(steps).device
        if is_alike and shape(start) == () and dtype(start) in (torch.int32, torch.int64):
            return start
    return None


def _functionalized(cache: fx.Node, op: Any, fused_op: Any, place: str) -> _Store | None:
    """The write by ``op`` that ``cache`` comes from."""
    write = fusability.origin(cache)
    if write.target is not torch_private.FUNCTIONALIZED or write.args[0] is not op:
        return None
    stored: dict[str, Any] = {**write.kwargs, "place": place}
    return _Store(stored.pop("k"), stored, {item: item.args[1] for item in write.users}, fused_op)


def _fp8_cache_store(k: fx.Node) -> _Store | None:
    store = _functionalized(source(k) if k.target is UNPACK else k, PACK_INTO, ROPE_AND_PACK, "run")
    return store if store and store.arguments["slots"] is not None else None


def _paged_store(builder: Builder, k_cache: fx.Node) -> _Store | None:
    if store := _functionalized(k_cache, APPEND_TO_CACHES, ROPE_AND_STORE, "slot"):
        store.arguments["v"] = arranged(builder, store.arguments["v"], _PAGED_AXES, 3)
    return store
