"""Lowers each FP8 quant to one of our kernels, with its producer, or leaves it to Inductor."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch
from torch import fx

from fa_fused.common import torch_private
from fa_fused.common.checks import MODEL_DTYPES
from fa_fused.common.config import Settings
from fa_fused.common.report import QuantSite
from fa_fused.graph import fusability
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import NoMatch, arguments, dtype, is_fp8_cast, shape, value
from fa_fused.match.lone_quant import LoneQuant, match_lone_quant
from fa_fused.match.producers import (
    Produced,
    match_activation,
    match_concat,
    match_modulated_norm,
    match_norm,
    with_residual,
)
from fa_fused.passes.quant_rows import as_rows, as_runs, in_place, is_dense_view
from fa_fused.passes.sharing import SHARED
from fa_kernels.quant.dispatch import fastest_quant, unsupported_quant
from fa_kernels.quant.op import QUANTIZE
from fa_kernels.quant.spec import LANE_GROUPS, WIDEST_ROW, Producer

KEEPS_QUANT = "fa_fused_keeps_quant"  # in an attention result's meta: its quant is the site's
_NOT_IN_ROWS = "its input is not laid out in rows, and Inductor transposes faster"


class _Choice(NamedTuple):
    backend: str
    emulate: str | None
    reason: str | None = None


def lower_quants(builder: Builder, settings: Settings) -> list[QuantSite]:
    sites: list[QuantSite] = []
    nodes = [node for node in builder.graph.nodes if is_fp8_cast(node) or node.target is QUANTIZE]
    if nodes:
        builder.read_sizes_from_inputs()
    for node in nodes:
        builder.anchor = node
        layer = torch_private.module_path(node) or f"quant_{len(sites)}"
        site = QuantSite(layer, "inductor", shared=node.meta.get(SHARED, 1))
        try:
            quant = match_lone_quant(builder, node, settings.quant_backend in ("cuda", "triton"))
            if quant is None or _follows_attention(quant.x):
                continue
            site = dataclasses.replace(site, scheme=quant.scheme)
            site = _lower(builder, quant, site, settings)
        except NoMatch as miss:
            if node.target is not QUANTIZE:
                site = dataclasses.replace(site, reason=str(miss))
            else:
                site = dataclasses.replace(site, backend=str(node.kwargs.get("backend", "auto")))
        is_forced = settings.quant_backend in ("cuda", "triton") and not settings.skips(layer)
        fell_back = is_forced and site.backend != settings.quant_backend and bool(site.reason)
        sites.append(dataclasses.replace(site, fallback=fell_back))
    return sites


def _follows_attention(x: fx.Node) -> bool:
    while not x.meta.get(KEEPS_QUANT) and fusability.is_free(x):
        x = x.all_input_nodes[0]
    return bool(x.meta.get(KEEPS_QUANT))


def _choose(quant: LoneQuant, settings: Settings) -> _Choice:
    target, emulate = settings.target_for(value(quant.x).device)
    wanted = settings.quant_backend if quant.backend == "auto" else quant.backend
    if wanted in ("inductor", "reference"):
        raise NoMatch(f"quant_backend is '{wanted}'")
    fastest, refusal = fastest_quant(target), None
    if wanted != "auto":
        if (refusal := unsupported_quant(wanted, target)) is None:
            return _Choice(wanted, emulate)
        refusal = f"the {wanted} backend cannot serve: {refusal}"
    if reason := unsupported_quant(fastest, target):
        raise NoMatch(refusal or reason)
    return _Choice(fastest, emulate, refusal)


def _lower(builder: Builder, quant: LoneQuant, site: QuantSite, settings: Settings) -> QuantSite:
    if settings.skips(site.layer):
        raise NoMatch("skip_layers names it")
    choice = _choose(quant, settings)
    made = _producer(quant)
    is_optional = settings.quant_backend == "auto" and quant.codes is not None
    if is_optional and quant.codes:
        if not (made or fusability.is_in_memory(quant.x)):
            raise NoMatch("Inductor fuses it with the work before it, which is faster")
        if not fusability.is_read_from_memory(quant.codes):
            raise NoMatch("Inductor fuses it with what uses its codes")

    steps = made or Produced(Producer(""), quant.x)
    x, rows = steps.x, _rows(builder, quant, steps, is_optional)
    options = {"scheme": str(quant.scheme), "backend": choice.backend, "emulate": choice.emulate}
    if made:
        producer = dataclasses.replace(made.producer, rounds=dtype(quant.x) == dtype(x))
        options |= {"producer": producer.kind} | dict(list(vars(producer).items())[1:])
    by_run = [each and as_runs(builder, each) for each in (steps.weight, steps.gate, steps.shift)]
    tensors = rows[0], quant.scale_or_bound, rows[1], *by_run, rows[2]
    node = builder.call_anew(QUANTIZE, *tensors, **options, strict=settings.strict)
    results = quant.results(builder.item(node, 0), builder.item(node, 1))
    if made and made.total:
        results[made.total] = builder.reshape(builder.item(node, 2), shape(made.total))
    builder.replace({old: builder.with_strides_of(new, old) for old, new in results.items()})
    name = _name(made) if made else None
    return dataclasses.replace(site, backend=choice.backend, producer=name, reason=choice.reason)


def _name(made: Produced) -> str:
    kind = made.producer.kind
    if made.producer.is_norm:
        added = made.other and ("gated add" if made.gate else "add")
        return " + ".join(filter(None, (added, kind, made.shift and "shift")))  # type: ignore[arg-type]
    return kind + " * x" * bool(made.other) + " + concat" * bool(made.prefix)


def _rows(
    builder: Builder, quant: LoneQuant, steps: Produced, is_optional: bool
) -> list[fx.Node | None]:
    """``x``, ``other`` and ``prefix``. ``is_optional``: it declines rather than have one copied."""
    by_row, width = (steps.x, steps.other, steps.prefix), None if steps.prefix else quant.width
    if steps.producer.kind and not (steps.producer.is_norm or steps.prefix):
        may_chunk = quant.scheme.group_size in (0, *LANE_GROUPS)
        if views := in_place(builder, [x for x in by_row if x], quant.width, may_chunk):
            return [*views, None, None][:3]
        if is_optional:
            raise NoMatch(_NOT_IN_ROWS)
    rows = [operand and as_rows(builder, operand, width) for operand in by_row]
    pairs = zip(rows, by_row, strict=True)
    if is_optional and not all(is_dense_view(view, x) for view, x in pairs if view and x):
        raise NoMatch(_NOT_IN_ROWS)
    return rows


def is_plain_quant(node: fx.Node) -> bool:
    """Whether a quant node has only the steps that a linear node can take over."""
    given = arguments(node)
    is_by_run = given["weight"] is not None and len(shape(given["weight"])) == 2
    has_more = is_by_run or any(given[name] for name in ("gate", "shift", "prefix"))
    return not has_more and given["producer"] != "layer_norm"


def _producer(quant: LoneQuant) -> Produced | None:
    matchers = match_norm, match_modulated_norm, match_activation, match_concat
    found = filter(None, (match(quant.x) for match in matchers if quant.is_only_use))
    return next(filter(None, (_worth_fusing(quant, made) for made in found)), None)


def _worth_fusing(quant: LoneQuant, made: Produced) -> Produced | None:
    """If it serves only this quant, and Inductor would not fuse it with more."""
    if dtype(quant.x) not in (dtype(made.x), torch.float32) or dtype(made.x) not in MODEL_DTYPES:
        return None
    operands = [operand for operand in (made.x, made.other, made.prefix) if operand]
    inside = fusability.between(operands, quant.x, [made.weight, made.shift])
    if not fusability.is_closed(inside, quant.x):
        return None
    if made.producer.is_norm or made.prefix:
        is_whole_row = shape(quant.x)[-1] == quant.width <= WIDEST_ROW
        if not is_whole_row or quant.scheme.group_size not in (0, *LANE_GROUPS):
            return None
    operands += _as_large_as(quant.x, made.weight, made.shift)
    if not all(fusability.is_stored_anyway(x, inside) for x in operands if x is not made.x):
        return None
    if made.producer.is_norm and (summed := with_residual(made)).other:
        parts = [summed.x, summed.other, *_as_large_as(quant.x, summed.gate)]
        adding = fusability.between(parts, made.x, [summed.gate])
        if all(fusability.is_stored_anyway(x, adding) for x in parts):
            return summed
    return made if fusability.is_stored_anyway(made.x, inside) else None


def _as_large_as(x: fx.Node, *by_run: fx.Node | None) -> list[fx.Node]:
    """Those with a row for each of several rows. A smaller one costs little to store."""
    whole = [each for each in by_run if each and shape(each) == shape(x)]
    return whole if any(size != 1 for size in shape(x)[:-1]) else []
