"""Lowers FP8 matmuls to our linear node. Those that share an input become one node."""

from __future__ import annotations

import itertools
import operator
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from fa_fused.common import torch_private
from fa_fused.common.config import Settings
from fa_fused.common.report import LinearSite
from fa_fused.graph import fusability
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import CONVERT, NoMatch, aten, dtype, is_view, known_size, shape, value
from fa_fused.match.linear import Matmul, behind_reshapes, match_gate, match_matmul
from fa_kernels.linear.dispatch import unsupported_linear
from fa_kernels.linear.op import LINEAR
from fa_kernels.linear.profit import beats_torch
from fa_kernels.linear.spec import MOST_WEIGHTS, LinearInputs, LinearSpec
from fa_kernels.linear.vendor import BLOCK_DEPTH_STEP

SITES = "fa_fused_linears"  # in a linear node's meta: the indices of its matmuls in the report
_SCALE_OPS = (CONVERT, aten.reciprocal.default, aten.full.default)

Group = dict[int, Matmul]  # by index in the report


class _Choice(NamedTuple):
    backend: str  # "auto" follows the rows of each call
    emulate: str | None = None
    reason: str | None = None


def lower_linears(builder: Builder, settings: Settings) -> list[LinearSite]:
    nodes = [node for node in builder.graph.nodes if node.target in torch_private.SCALED_MMS]
    names = [torch_private.module_path(node) or f"linear_{i}" for i, node in enumerate(nodes)]
    sites = [LinearSite(name, "torch") for name in names]
    is_forced = settings.linear_backend in ("cuda", "triton")
    if nodes and settings.linear_backend != "torch":
        builder.read_sizes_from_inputs()
    groups: list[Group] = [{}]
    for index, node in enumerate(nodes):
        builder.anchor = node
        is_skipped = settings.skips(names[index])
        if is_skipped or settings.linear_backend == "torch":
            reason = "skip_layers names it" if is_skipped else "linear_backend is 'torch'"
            sites[index] = LinearSite(names[index], "torch", reason=reason)
            continue
        try:
            matmul = match_matmul(builder, node, is_forced)
            _check_support(matmul, settings)
        except NoMatch as miss:
            sites[index] = LinearSite(names[index], "torch", reason=str(miss), fallback=is_forced)
            continue
        if not _joins(matmul, list(groups[-1].values())):
            groups.append({})
        groups[-1][index] = matmul

    ours: list[tuple[Group, _Choice]] = []
    for group in filter(None, groups):
        if (choice := _choose([*group.values()], settings)).backend != "torch":
            ours.append((group, choice))
            continue
        for index in group:
            sites[index] = LinearSite(names[index], "torch", reason=choice.reason)
    results = {each.result for group, _ in ours for each in group.values()}
    later = fusability.computed_from(results, builder.graph.nodes)
    for group, choice in ours:
        after = _lower(builder, group, choice, later, settings.strict)
        backend = choice.backend.replace("auto", "cuda")
        for index in group:
            others = [names[other] for other in group if other != index]
            sites[index] = LinearSite(names[index], backend, (*others, *after), choice.reason)
    return sites


def _spec_of(matmuls: list[Matmul]) -> LinearSpec:
    """A symbolic size stands as 128, and is asked about again when it is known."""
    first, codes = matmuls[0], [each.weight.codes for each in matmuls]
    rows, depth, *widths = (known_size(size) or 128 for size in _sizes(matmuls))
    has_e5m2 = torch.float8_e5m2 in map(dtype, (first.x, *codes))
    scales = [first.x_scale, *(each.weight.scale for each in matmuls)]
    by_tensor = all(shape(scale) == (1, 1) for scale in scales)
    return LinearSpec(
        rows,
        depth,
        tuple(widths),
        dtype(first.result),
        first.by_block,
        has_e5m2=has_e5m2,
        by_tensor=by_tensor,
        has_bias=any(each.weight.bias for each in matmuls),
        fast_accum=first.fast_accum,
    )


def _sizes(matmuls: list[Matmul]) -> list[sympy.Expr]:
    widths, depths = zip(*(shape(each.weight.codes) for each in matmuls), strict=True)
    return [shape(matmuls[0].x)[0], depths[0], *widths]


def _check_support(matmul: Matmul, settings: Settings) -> None:
    """Only the CUDA kernel is measured against torch's, so `auto` takes no other."""
    target, _ = settings.target_for(value(matmul.x).device)
    backend = settings.linear_backend.replace("auto", "cuda")
    if reason := unsupported_linear(backend, _spec_of([matmul]), target):
        is_auto = settings.linear_backend == "auto"
        raise NoMatch(reason if is_auto else f"the {backend} backend cannot serve: {reason}")


def _choose(matmuls: list[Matmul], settings: Settings) -> _Choice:
    target, emulate = settings.target_for(value(matmuls[0].x).device)
    if settings.linear_backend != "auto":
        return _Choice(settings.linear_backend, emulate)
    spec = _spec_of(matmuls)
    if not all(size.is_Integer for size in _sizes(matmuls)):
        if spec.by_block and spec.depth % BLOCK_DEPTH_STEP:
            need = f"a depth that is a multiple of {BLOCK_DEPTH_STEP}, or linear_backend='cuda'"
            return _Choice("torch", reason=f"with dynamic rows, block scales need {need}")
        return _Choice("auto", emulate, "torch's own kernel takes the calls that have many rows")
    if target and beats_torch(spec, target):
        return _Choice("cuda", emulate)
    return _Choice("torch", reason=f"torch's own kernel is as fast at {spec.rows} rows")


def _joins(matmul: Matmul, group: list[Matmul]) -> bool:
    """Only neighbours in the graph are merged, so that no result is held for longer."""
    if not 0 < len(group) < MOST_WEIGHTS:
        return False
    first = group[0]
    kinds = {(dtype(each.result), each.by_block, each.fast_accum) for each in (first, matmul)}
    biases = {dtype(each.weight.bias) for each in (*group, matmul) if each.weight.bias}
    return (
        len(kinds) == 1
        and len(biases) <= 1
        and _is_same(matmul.x, first.x)
        and _is_same(matmul.x_scale, first.x_scale)
        and not fusability.between([each.result for each in group], matmul.result, [])
    )


def _is_same(a: Any, b: Any) -> bool:
    """Each linear makes its own views of the codes, and may derive its own copy of their scale."""
    if not (isinstance(a, fx.Node) and isinstance(b, fx.Node)):
        return bool(a == b)
    if a is b:
        return True
    if not (is_view(a) or a.target in _SCALE_OPS or is_view(b)) or shape(a) != shape(b):
        return False
    if (base := behind_reshapes(a)) is (other := behind_reshapes(b)):
        return True
    if base.target is not other.target or not (is_view(base) or base.target in _SCALE_OPS):
        return False
    pairs = itertools.zip_longest(base.args, other.args)
    return base.kwargs == other.kwargs and all(itertools.starmap(_is_same, pairs))


def is_constant(weight: fx.Node) -> bool:
    origin = fusability.origin(weight)
    is_written = any(user.op != "output" and user.is_impure() for user in origin.users)
    return origin.op in ("placeholder", "get_attr") and not is_written


def _feeds_attention(node: fx.Node) -> bool:
    """A write to a cache may still start early. Quants and later linears are not ours yet."""
    return any(
        getattr(user.target, "namespace", None) == LINEAR.namespace
        or ((is_view(user) or user.target is operator.getitem) and _feeds_attention(user))
        for user in node.users
    )


def _lower(
    builder: Builder, group: Group, choice: _Choice, later: set[fx.Node], strict: bool
) -> tuple[str, ...]:
    """``later`` holds what follows a linear of ours. Returns the name of a fused activation."""
    matmuls = list(group.values())
    first, gate = matmuls[0], None
    if choice.backend == "cuda" and len(matmuls) == 2 and shape(first.x)[0].is_Integer:
        gate = match_gate(*matmuls) or match_gate(*matmuls[::-1])
    weights = tuple(each.weight for each in ((gate.gate, gate.up) if gate else matmuls))
    builder.anchor, inputs = first.result, LinearInputs(first.x, first.x_scale, weights).flat()
    is_later = any(operand in later for operand in inputs)
    node = builder.call_anew(
        LINEAR,
        *inputs,
        dtype=dtype(first.result),
        by_block=first.by_block,
        fast_accum=first.fast_accum,
        # A linear lets the next kernel start only when all that came before itself has ended.
        weights_are_ready=is_later and all(is_constant(each.codes) for each in weights),
        feeds_attention=any(_feeds_attention(each.result) for each in matmuls),
        activation=gate and gate.activation,
        backend=choice.backend,
        emulate=choice.emulate,
        strict=strict,
    )
    node.meta[SITES] = list(group)
    results = [gate.result] if gate else [each.result for each in matmuls]
    builder.replace(
        {
            old: builder.with_strides_of(builder.reshape(builder.item(node, i), shape(old)), old)
            for i, old in enumerate(results)
        }
    )
    return (f"{gate.activation} * x",) if gate else ()
