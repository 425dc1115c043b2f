"""Two ways to compute one node: with the rounding of compiled code, and with hardly any."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fa_fused.common import torch_private
from fa_fused.graph.nodes import CONVERT, aten
from fa_kernels.linear.spec import BLOCK

Read = Callable[[fx.Node], Any]  # gives the value of an input
Compute = Callable[[fx.Node, Read], Any]

_HALVES = torch.bfloat16, torch.float16
_MATMULS = aten.mm.default, aten.addmm.default, aten.bmm.default
_ANY_FLOAT = *_MATMULS, aten.cat.default, aten.amax.default, aten.max.default


def as_compiled(node: fx.Node, read: Read) -> Any:
    """Inductor fuses a chain of pointwise ops, works in fp32, and rounds only what it stores."""
    if _is_pointwise(node):
        dtype = node.meta["val"].dtype
        is_stored = dtype not in _HALVES or not all(map(_is_pointwise, node.users))
        result = _in_fp32(node, read)
        return result.to(dtype) if is_stored else result
    if node.target in _MATMULS and (value := node.meta["val"]).device.type == "cpu":
        # The same sums, several times sooner on a CPU that has no 16-bit matmul.
        return _in_fp32(node, read).to(value.dtype)
    return _call(node, node.target, read)


def unrounded(node: fx.Node, read: Read) -> Any:
    """Values stay in fp32, until an op needs its own dtypes, as attention does.

    Otherwise the least change to one layer makes all later ones round differently. Behind FP8
    linears, that moves the output by more than most layers' own error.
    """
    if _is_pointwise(node) or node.target in _ANY_FLOAT:
        return _in_fp32(node, read)
    if node.target is torch_private.SCALED_MMS[0]:
        return _call(node, _scaled_mm, lambda x: _widened(read(x)))
    if getattr(node.target, "is_view", False) and node.target is not aten.view.dtype:
        return _call(node, node.target, read)
    return _call(node, node.target, functools.partial(_narrowed, read))


def _call(node: fx.Node, function: Any, read: Read) -> Any:
    args: Any = fx.map_arg(node.args, read)
    return args[0] if node.op == "output" else function(*args, **fx.map_arg(node.kwargs, read))


def _in_fp32(node: fx.Node, read: Read) -> Tensor:
    value = node.meta["val"]
    is_rounding = node.target is CONVERT and _is_narrow(value)
    function = (lambda x, *_, **__: x.float()) if is_rounding else node.target
    result: Tensor = _call(node, function, lambda x: _widened(read(x)))
    if all(type(x) is int for x in value.stride()) and result.stride() != value.stride():
        return result.new_empty_strided(value.shape, value.stride()).copy_(result)  # for as_strided
    return result


def _scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any = None, *_: Any, **__: Any
) -> Tensor:
    product = _scaled(a, scale_a) @ _scaled(b, scale_b)
    return product if bias is None else product + bias


def _scaled(x: Tensor, scale: Tensor) -> Tensor:
    for dim, count in enumerate(scale.shape):
        if count not in (1, x.shape[dim]):
            scale = scale.repeat_interleave(BLOCK, dim).narrow(dim, 0, x.shape[dim])
    return x * scale


def _is_pointwise(node: fx.Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_tagged and isinstance(node.meta.get("val"), Tensor) and not node.is_impure()


def _is_narrow(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.element_size() < 4


def _widened(x: Any) -> Any:
    return x.float() if _is_narrow(x) else x


def _narrowed(read: Read, node: fx.Node) -> Any:
    value = node.meta.get("val")
    return read(node).to(value.dtype) if _is_narrow(value) else read(node)  # type: ignore[union-attr]
