"""Turns the biases and fills of written-out attention into one additive mask.

A fill replaces a logit, where a mask can only add to it. The two differ in a row that has no
ordinary key: there the filled logits are equal, and the row averages their values. So a finite
fill becomes a number so large that adding a logit does not change it.
"""

from __future__ import annotations

import functools
import itertools
import math

import torch
from torch import fx

from fa_fused.graph.builder import Builder
from fa_fused.graph.frame import Frame
from fa_fused.graph.nodes import CONVERT, NoMatch, aten, dtype, is_view, shape, source, value
from fa_fused.graph.ranges import range_of
from fa_fused.graph.vocabulary import known_op
from fa_fused.match.written_out import HIDING_FILL, Bias, Fill

_ABSORBING = -(2.0**100)
_NO_WEIGHT = 100  # a logit this far below another has no weight beside it
_TIE = 16  # the program's own rounding makes fills equal that are this close


def check_masks(masks: list[Bias | Fill]) -> None:
    """Declines the fills that no additive mask can stand for."""
    levels = _levels(masks)
    if any(a - b < _NO_WEIGHT for a, b in itertools.pairwise(levels)):
        raise NoMatch("masked logits get several values that lie close together")
    if not _fills_lie_below_biases(masks):
        for fill in filter(_is_moderate, masks):
            if -fill.factor * torch.finfo(dtype(fill.at)).eps < 2 * _TIE:
                raise NoMatch("beside a bias, masked logits need a lower value, such as -inf")


def additive_mask(builder: Builder, frame: Frame, masks: list[Bias | Fill]) -> fx.Node | None:
    if not masks:
        return None
    tensors = [
        frame.broadcasting(builder, _own_copy(builder, mask.tensor), shape(mask.at)[:-2])
        for mask in masks
    ]
    is_one_bias = len(masks) == 1 and isinstance(masks[0], Bias) and masks[0].factor == 1
    if is_one_bias and dtype(tensors[0]).is_floating_point:
        return tensors[0]
    writer = _Writer(builder, value(masks[0].at).device)
    if not any(map(_is_moderate, masks)):
        return writer.sum(masks, tensors)
    if _fills_lie_below_biases(masks):  # then only their order matters
        ranks = {level: _ABSORBING * 2**rank for rank, level in enumerate(_levels(masks))}
        ranked = [
            m._replace(factor=ranks.get(m.factor, m.factor)) if isinstance(m, Fill) else m
            for m in masks
        ]
        return writer.sum(ranked, tensors)
    return writer.with_absorbing_rows(masks, tensors)


def _fills_lie_below_biases(masks: list[Bias | Fill]) -> bool:
    """Whether no bias is added to a fill, and none can bring a real logit down to one."""
    biases = [mask for mask in masks if isinstance(mask, Bias)]
    if not all(isinstance(mask, Fill) for mask in masks[len(biases) :]):
        return False
    lowest = 0.0
    for bias in biases:
        if (limits := range_of(bias.tensor)) is None:
            return False
        lowest += min(bias.factor * edge for edge in limits)
    return all(fill.factor <= lowest + HIDING_FILL for fill in masks[len(biases) :])


def _is_moderate(mask: Bias | Fill) -> bool:
    return isinstance(mask, Fill) and mask.factor > _ABSORBING


def _levels(masks: list[Bias | Fill]) -> list[float]:
    fills = {mask.factor for mask in masks if isinstance(mask, Fill)}
    return sorted(fills - {-math.inf}, reverse=True)


def _own_copy(builder: Builder, node: fx.Node) -> fx.Node:
    """``node`` before it was broadcast, by ops that the original attention does not share.

    Inductor's attention patterns match only while nothing else uses their ops, and a site that we
    leave alone should still get them.
    """
    while node.target is aten.expand.default:
        node = source(node)
    chain = []
    while len(node.users) == 1 and (is_view(node) or node.target is CONVERT or _compares(node)):
        chain.append(node)
        node = source(node)
    for op in reversed(chain):
        node = builder.call(op.target, node, *op.args[1:], **op.kwargs)  # type: ignore[arg-type]
    return node


def _compares(node: fx.Node) -> bool:
    return known_op(node) in ("eq", "ne")


class _Writer:
    def __init__(self, builder: Builder, device: torch.device) -> None:
        self._builder, self._device = builder, device

    def _where(self, flags: fx.Node, *sides: fx.Node | float) -> fx.Node:
        tensors = (self._number(side) if isinstance(side, float) else side for side in sides)
        return self._builder.call(aten.where.self, flags, *tensors)

    def _number(self, number: float) -> fx.Node:
        lowest = torch.finfo(torch.float32).min
        number = number if number == -math.inf else max(number, lowest)
        return self._builder.full([], number, torch.float32, self._device)

    def sum(self, masks: list[Bias | Fill], tensors: list[fx.Node]) -> fx.Node:
        """What the masks make of logits that are zero."""
        builder, total = self._builder, self._number(0.0)
        for mask, tensor in zip(masks, tensors, strict=True):
            if isinstance(mask, Fill):
                sides = float(mask.factor), total
                total = self._where(tensor, *(sides if mask.hides else sides[::-1]))
                continue
            bias = builder.cast(tensor, torch.float32)
            bias = bias if mask.factor == 1 else builder.call(aten.mul.Tensor, bias, mask.factor)
            total = bias if mask is masks[0] else builder.call(aten.add.Tensor, total, bias)
        return total

    def with_absorbing_rows(self, masks: list[Bias | Fill], tensors: list[fx.Node]) -> fx.Node:
        """A bias may lie above or below a fill, so each row finds out whether a fill is highest."""
        call, total = self._builder.call, self.sum(masks, tensors)
        flags = [
            tensor if mask.hides else call(aten.logical_not.default, tensor)
            for mask, tensor in zip(masks, tensors, strict=True)
            if isinstance(mask, Fill) and _is_moderate(mask)
        ]
        filled = functools.reduce(functools.partial(call, aten.bitwise_or.Tensor), flags)
        tie = call(aten.sub.Tensor, call(aten.amax.default, total, [3], True), _TIE)
        highest = call(aten.ge.Tensor, total, tie)
        averages = call(aten.any.dim, call(aten.bitwise_and.Tensor, filled, highest), 3, True)
        return self._where(
            averages,
            self._where(highest, _ABSORBING, -math.inf),
            self._where(filled, -math.inf, total),
        )
