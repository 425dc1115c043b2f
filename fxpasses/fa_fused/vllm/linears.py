"""Makes one node of each of vLLM's CUTLASS FP8 matmuls and the quant node before it."""

from __future__ import annotations

import dataclasses
from typing import Any

import sympy
import torch
from torch import fx

from fa_fused.common.config import Settings
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import NoMatch, arguments, dtype, maker_of, results_of, shape, value
from fa_fused.match.linear import behind_reshapes
from fa_fused.passes.linear_quants import QUANT_OPTIONS, only_feeds
from fa_fused.passes.linears import is_constant
from fa_fused.passes.lowering import is_plain_quant
from fa_fused.vllm.linear_op import VLLM_LINEAR
from fa_fused.vllm.nodes import name_of
from fa_kernels.linear.dispatch import unsupported_linear
from fa_kernels.linear.spec import LinearSpec
from fa_kernels.quant.op import QUANTIZE
from fa_kernels.quant.scheme import QuantScheme

_MATMUL = "_C.cutlass_scaled_mm.default"
_ONE = sympy.Integer(1)


@dataclasses.dataclass
class _Call:
    """The arguments of the new node, and the old nodes that its second result replaces."""

    tensors: dict[str, Any]
    options: dict[str, Any]
    totals: list[fx.Node] = dataclasses.field(default_factory=list)


def lower_linears(builder: Builder, settings: Settings) -> list[str]:
    outcomes = []
    for node in [node for node in builder.graph.nodes if name_of(node) == _MATMUL]:
        builder.anchor = node
        try:
            call = _matmul(builder, node, settings)
        except NoMatch as miss:
            outcomes.append(f"linear left to vLLM, as {miss}")
            continue
        if quant := _own_quant(node):
            _take_quant(call, quant)
        fused = builder.call_anew(VLLM_LINEAR, *call.tensors.values(), **call.options)
        new = dict.fromkeys(results_of(node, 1), 0) | dict.fromkeys(call.totals, 1)
        builder.replace(
            {x: builder.reshape(builder.item(fused, n), shape(x)) for x, n in new.items()}
        )
        steps = call.totals and "add", call.options.get("producer"), quant and "quant", "linear"
        outcomes.append(" + ".join(filter(None, steps)))  # type: ignore[arg-type]
    return outcomes


def _matmul(builder: Builder, node: fx.Node, settings: Settings) -> _Call:
    given: dict[str, Any] = dict(node.kwargs)
    x, codes, scales = given["a"], given["b"], (given["a_scales"], given["b_scales"])
    if settings.linear_backend == "torch":
        raise NoMatch("linear_backend is 'torch'")
    if not dtype(x) == dtype(codes) == torch.float8_e4m3fn:
        raise NoMatch("its operands are not e4m3")
    (rows, depth), width = shape(x), shape(codes)[1]
    if not (depth.is_Integer and width.is_Integer and value(codes).stride(0) == 1):
        raise NoMatch("its weight is not static, and stored by output channel")
    counts = [sympy.prod(shape(scale), _ONE) for scale in scales]
    if counts[0] not in (1, rows) or counts[1] not in (1, width):
        raise NoMatch("its scales are by block")
    target, emulate = settings.target_for(value(x).device)
    spec = LinearSpec(1, int(depth), (int(width),), dtype(given["out"]))
    if reason := unsupported_linear("cuda", spec, target):
        raise NoMatch(reason)
    x_scale, scale = (builder.reshape(a, [n, _ONE]) for a, n in zip(scales, counts, strict=True))
    bias = given["bias"] and builder.reshape(given["bias"], [width])
    tensors = {"x": x, "x_scale": x_scale, "codes": builder.permute(codes, [1, 0]), "scale": scale}
    tensors |= {"bias": bias, "scale_or_bound": None, "other": None, "norm_weight": None}
    options = {"dtype": spec.dtype, "weights_are_ready": is_constant(codes)}
    return _Call(tensors, options | {"emulate": emulate, "strict": settings.strict})


def _own_quant(matmul: fx.Node) -> fx.Node | None:
    """The quant node that makes the matmul's codes and scales, for it alone."""
    x, x_scale = (behind_reshapes(matmul.kwargs[name]) for name in ("a", "a_scales"))  # type: ignore[arg-type]
    quant = maker_of(x, 0)
    if quant is None or quant.target is not QUANTIZE or shape(x) != shape(matmul.kwargs["a"]):  # type: ignore[arg-type]
        return None
    scheme = QuantScheme.parse(arguments(quant)["scheme"])
    has_scales = scheme.is_static or maker_of(x_scale, 1) is quant
    is_own = all(maker_of(item, 2) or only_feeds(item, matmul) for item in quant.users)
    fits = is_plain_quant(quant) and scheme.granularity != "group"
    return quant if has_scales and is_own and fits else None


def _take_quant(call: _Call, quant: fx.Node) -> None:
    given = arguments(quant)
    if not QuantScheme.parse(given["scheme"]).is_static:
        call.tensors["x_scale"] = None
    call.tensors |= {"x": given["x"], "scale_or_bound": given["given"]}
    call.tensors |= {"other": given["other"], "norm_weight": given["weight"]}
    call.options |= {name: given[name] for name in QUANT_OPTIONS}
    call.totals = results_of(quant, 2)
