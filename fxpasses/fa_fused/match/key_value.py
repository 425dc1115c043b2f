"""Looks behind K and V for repeated heads, and for an FP8 cache that was dequantized."""

from __future__ import annotations

import math
from typing import NamedTuple, cast

import torch
from torch import fx

from fa_fused.graph import layout as layouts
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import (
    CONVERT,
    arguments,
    aten,
    dtype,
    is_float_cast,
    is_fp8_cast,
    is_tensor,
    is_view,
    keeps_order,
    shape,
    source,
    value,
)
from fa_fused.graph.vocabulary import known_op
from fa_fused.match.scale_formula import clamp_bounds
from fa_kernels.kv_cache.op import UNPACK
from fa_kernels.quant.scheme import FP8_DTYPES


class Fp8Cache(NamedTuple):
    codes: fx.Node
    scale: fx.Node | None  # [batch or 1, kv_heads or 1], or as `fa_kernels.kv_cache.fp8_cache` says
    centre: fx.Node | None = None
    is_fp8_cache: bool = False


def without_repeats(builder: Builder, k: fx.Node, v: fx.Node) -> tuple[fx.Node, fx.Node]:
    """K and V with each head once, if both repeat their heads as GQA does."""
    once = _unrepeated(builder, k), _unrepeated(builder, v)
    return once if shape(once[0])[1] == shape(once[1])[1] else (k, v)


def _unrepeated(builder: Builder, tensor: fx.Node) -> fx.Node:
    chain, base = [], tensor
    while is_view(base) or is_float_cast(base) or _is_broadcast(base):
        chain.append(base)
        base = source(base)
        if _is_broadcast(chain[-1]) and shape(chain[-1]) != shape(base):
            break
    else:
        return tensor
    while keeps_order(base) and len(shape(base)) > 4:
        chain.append(base)
        base = source(base)

    layout: layouts.Layout | None = layouts.row_major(shape(base))
    for node in reversed(chain):
        if layout and _is_broadcast(node):
            layout = layouts.broadcast(layout, shape(node))
        else:
            layout = layout and layouts.after(node, layout)
    # Copies of a head must be neighbours: heads [0, 1, 0, 1] are not GQA.
    if not layout or not layout[1] or layout[1][-1].step != 0:
        return tensor
    layout = (layout[0], layout[1][:-1], *layout[2:])
    if layouts.repeats(layout):
        return tensor
    for node in reversed(chain):
        if is_float_cast(node):
            base = builder.cast(base, dtype(node))
    return layouts.arrange(builder, base, layout)


def _is_broadcast(node: fx.Node) -> bool:
    """An ``expand``, or a ``repeat`` of dimensions of size 1, which gives the same values."""
    if node.target is not aten.repeat.default:
        return node.target is aten.expand.default
    sizes = zip(shape(source(node))[::-1], shape(node)[::-1], strict=False)
    return all(old in (1, new) for old, new in sizes)


def fp8_cache(builder: Builder, tensor: fx.Node) -> Fp8Cache | None:
    """Matches ``codes.to(dtype) * scale``, with at most one scale for each sequence and head.

    Or else the unpacking of an `FP8Cache`.
    """
    node = _before_casts(tensor)
    if node.target is UNPACK:
        given = arguments(node)
        return Fp8Cache(given["codes"], given["scales"], given["centre"], is_fp8_cache=True)
    if codes := _fp8_source(node):
        return Fp8Cache(codes, None)
    if known_op(node) != "mul":
        return None
    device = value(tensor).device
    for left, scale in (node.args, node.args[::-1]):
        codes = _fp8_source(_before_casts(left)) if is_tensor(left) else None  # type: ignore[arg-type]
        if codes is None or shape(codes) != shape(tensor):
            continue
        if isinstance(scale, int | float):
            return Fp8Cache(codes, builder.full([1, 1], scale, torch.float32, device))
        if isinstance(scale, fx.Node) and is_tensor(scale) and value(scale).device == device:
            sizes = ((layouts.ONE,) * 4 + shape(scale))[-4:]
            if sizes[2:] == (1, 1):
                return Fp8Cache(codes, builder.reshape(scale, sizes[:2]))
    return None


class StaticQuant(NamedTuple):
    x: fx.Node
    scale: fx.Node  # one, or one for each head


def static_quant(builder: Builder, codes: fx.Node) -> StaticQuant | None:
    """Matches ``(x.float() / scale).clamp(-448, 448).to(fp8)``, where only ``codes`` is used."""
    if not is_fp8_cast(codes):
        return None
    limit, low, high = torch.finfo(dtype(codes)).max, -math.inf, math.inf
    node = source(codes)
    while len(node.users) == 1 and known_op(node) in ("clamp", "clamp_min", "clamp_max"):
        bounds = clamp_bounds(node, source(node))
        if bounds is None or bounds[0] > -limit or bounds[1] < limit:
            return None
        node, low, high = source(node), max(low, bounds[0]), min(high, bounds[1])
    is_division = known_op(node) == "div" and dtype(node) == torch.float32
    if not is_division or len(node.users) != 1 or (low, high) != (-limit, limit):
        return None
    x, scale = cast(tuple[fx.Node, fx.Node], node.args)
    if not (is_tensor(x) and is_tensor(scale)) or shape(x) != shape(codes):
        return None
    batch, heads, *rest = ((layouts.ONE,) * 4 + shape(scale))[-4:]
    is_alike = value(scale).device == value(x).device and dtype(scale).is_floating_point
    if (batch, *rest) != (1, 1, 1) or not is_alike:
        return None
    is_widened = is_float_cast(x) and dtype(x) == torch.float32 and len(x.users) == 1
    return StaticQuant(source(x) if is_widened else x, builder.reshape(scale, [heads]))


def are_alike(k: Fp8Cache, v: Fp8Cache) -> bool:
    """Whether one kernel can read both."""
    if k.is_fp8_cache or v.is_fp8_cache:
        return k.is_fp8_cache and v.is_fp8_cache and k.centre is not None and v.centre is None
    return dtype(k.codes) == dtype(v.codes)


def _before_casts(node: fx.Node) -> fx.Node:
    while is_float_cast(node):
        node = source(node)
    return node


def _fp8_source(node: fx.Node) -> fx.Node | None:
    is_widened = node.target is CONVERT and dtype(node).is_floating_point
    return source(node) if is_widened and dtype(source(node)) in FP8_DTYPES else None
