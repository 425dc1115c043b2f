"""How far one output of a model is from another."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fa_fused.common import torch_private

_ELEMENTS_AT_ONCE = 1 << 22  # logits are large, and are widened piece by piece
_IGNORED_LABEL = -100


class Predictions(NamedTuple):
    """A language model's figures. KL is in nats for each token, from the baseline."""

    kl: float
    top_token_agreement: float
    perplexity: float | None  # None if the call does not say which tokens come next


class Baseline:
    """The output that others are measured against. ``arguments`` tell where the padding is."""

    def __init__(self, output: Any, arguments: Mapping[str, Any]) -> None:
        self._expected = dict(_tensors(output))
        if not any(x.numel() for x in self._expected.values()):
            raise ValueError(
                "compare needs floating-point tensors in the output, such as logits, but got"
                f" {getattr(output, 'dtype', type(output).__name__)} with none"
            )
        self._arguments = {k: x for k, x in arguments.items() if isinstance(x, Tensor)}
        self._has_decoder_inputs = "encoder_last_hidden_state" in self._expected

    def error(self, output: Any) -> float:
        """The relative error of the tensor that is furthest off."""
        found = dict(_tensors(output))
        if found.keys() != self._expected.keys():
            return math.inf
        return max(self._error_of(name, x) for name, x in found.items())

    def predictions(self, output: Any) -> Predictions | None:
        """None unless the output has ``logits`` of ``[batch, tokens, vocabulary]``."""
        expected, found = self._expected.get("logits"), dict(_tensors(output)).get("logits")
        if expected is None or found is None or expected.dim() != 3:
            return None
        is_real = self._real_tokens("logits")
        targets = self._next_tokens(is_real).flatten()
        sums = torch.zeros(3, dtype=torch.float64, device=expected.device)
        for rows in _pieces(is_real.flatten().nonzero()[:, 0], expected.shape[2]):
            p, q = (x.flatten(0, 1)[rows].float().log_softmax(1) for x in (expected, found))
            sums[0] += (p.exp() * (p - q)).where(p != -math.inf, 0).sum()
            sums[1] += (p.argmax(1) == q.argmax(1)).sum()
            sums[2] += F.nll_loss(q, targets[rows], ignore_index=_IGNORED_LABEL, reduction="sum")
        kl, agreement = (sums[:2] / is_real.sum()).tolist()
        count = (targets[is_real.flatten()] != _IGNORED_LABEL).sum()
        return Predictions(
            max(kl, 0.0), agreement, (sums[2] / count).exp().item() if count else None
        )

    def _error_of(self, name: str, found: Tensor) -> float:
        expected = self._expected[name]
        if found.shape != expected.shape:
            return math.inf
        if expected.element_size() == 1:  # few ops take FP8
            expected, found = expected.float(), found.float()
        if expected.dim() > 2 and not (is_real := self._real_tokens(name)).all():
            expected, found = expected[is_real], found[is_real]
        wide = torch.promote_types(expected.dtype, torch.float32)
        off = size = 0.0
        for a, b in zip(_pieces(found.flatten()), _pieces(expected.flatten()), strict=True):
            a, b = a.to(wide), b.to(wide)
            difference = a - b
            if not difference.sum().isfinite():  # the same infinity or NaN in both is no error
                is_same = (a == b) | (a.isnan() & b.isnan())
                difference, b = difference.where(~is_same, 0), b.where(b.isfinite(), 0)
            off, size = math.hypot(off, _norm(difference)), math.hypot(size, _norm(b))
        if not off:
            return 0.0
        return off / size if size and math.isfinite(off) else math.inf

    def _real_tokens(self, name: str) -> Tensor:
        """For a tensor that starts with ``[batch, tokens]``: false where a token is padding."""
        x, given = self._expected[name], self._arguments
        mask = given.get("attention_mask")
        if self._has_decoder_inputs and not name.startswith("encoder"):
            labels = given.get("labels")
            by_label = None if labels is None else labels != _IGNORED_LABEL
            mask = given.get("decoder_attention_mask", by_label)
        elif name == "logits" and mask is not None and mask.dim() == 2:
            mask = mask[:, -x.shape[1] :]  # it also covers what a cache holds
        if mask is None or mask.shape != x.shape[:2] or not mask.any():
            return torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
        # An additive mask has no positive entry, and its zeros are the real tokens.
        return (mask != 0 if (mask > 0).any() else mask == 0).to(x.device)

    def _next_tokens(self, is_real: Tensor) -> Tensor:
        """What each position should predict, where that is known."""
        given, unknown = self._arguments, torch.full_like(is_real, _IGNORED_LABEL, dtype=torch.long)
        if self._has_decoder_inputs and "labels" in given:
            return given["labels"].to(unknown)
        tokens = given.get("decoder_input_ids" if self._has_decoder_inputs else "input_ids")
        if tokens is None or tokens.shape != is_real.shape:
            return unknown
        return F.pad(
            tokens.to(unknown).where(is_real, unknown)[:, 1:], (0, 1), value=_IGNORED_LABEL
        )


def _tensors(output: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Those with fractions, by their path. Other objects, such as a cache, are not looked into."""
    if isinstance(output, Tensor):
        if output.is_floating_point() or output.is_complex():
            yield name, output.values() if output.is_nested else output
        return
    if isinstance(output, Mapping):
        parts = dict(output)
    elif dataclasses.is_dataclass(output):
        parts = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    else:
        parts = torch_private.children_of(output)
    for key, part in parts.items():
        yield from _tensors(part, f"{name}.{key}".lstrip("."))


def _pieces(x: Tensor, width: int = 1) -> tuple[Tensor, ...]:
    return x.split(max(1, _ELEMENTS_AT_ONCE // width))


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float64)))
