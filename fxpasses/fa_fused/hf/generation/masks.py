"""Moves the making of the model's masks into its compiled layers, where the passes can prove them.

The model asks transformers for a mask as it always does. It gets a stand-in that holds the mask's
function, and that turns into the real mask if anything but a layer reads it.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import (
    ALL_MASK_ATTENTION_FUNCTIONS,
    AttentionMaskInterface,
    causal_mask_function,
    sdpa_mask,
)

from fa_fused.common.torch_private import DeferredTensor
from fa_fused.hf.generation.views import Place

ATTENTION_IMPLEMENTATIONS = ("sdpa", "eager")


class Padding(NamedTuple):
    """One of the two is None."""

    starts: Tensor | None  # [batch]: the first real token, if padding is only on the left
    flags: Tensor | None  # [batch, n]: the last column stands for all later tokens


def padding_of(mask: Tensor | None, batch: int, length: int, device: torch.device) -> Padding:
    """Of the first ``length`` tokens. Those that follow are real."""
    if mask is None:
        return Padding(torch.zeros(batch, dtype=torch.int64, device=device), None)
    flags = torch.zeros(batch, length + 1, dtype=torch.bool, device=device)
    flags[:, : min(length, mask.shape[1])] = mask[:, :length]
    flags[:, -1].fill_(True)
    if (flags[:, :-1] > flags[:, 1:]).any():
        return Padding(None, flags)
    return Padding((~flags).sum(1), None)


class MaskRecipe:
    def __init__(
        self, make: Callable[..., Tensor], rule: Any, padding: Padding, options: dict[str, Any]
    ) -> None:
        self.make, self.rule, self.padding, self.options = make, rule, padding, options

    def build(self, batch: int, tokens: int, keys: int, place: Place) -> Tensor:
        slots, offset = torch.arange(keys, device=self.options["device"]), place.offset
        positions, rule = slots, self.rule
        if offset is not None:
            positions = slots + offset

            def rule(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Any:
                return self.rule(b, h, q + offset, k + offset)

        starts, flags = self.padding
        if flags is not None:
            is_real = flags[:, positions.clamp(max=flags.shape[1] - 1)]
        else:
            assert starts is not None
            is_real = positions >= starts[:, None]
        if place.window:
            is_real = is_real & (slots > place.slot - place.window)
        mask = self.make(
            batch_size=batch,
            q_length=tokens,
            kv_length=keys,
            q_offset=place.slot,
            mask_function=rule,
            allow_is_causal_skip=False,
            **self.options,
        )
        if mask.dtype == torch.bool:
            return mask & is_real[:, None, None]
        return mask.where(is_real[:, None, None], torch.finfo(mask.dtype).min)

    def ranges(self, place: Place) -> Tensor | None:
        """For `RangeRecipe`, if a lone token sees all real keys up to its own."""
        starts = self.padding.starts
        is_plain = self.rule is causal_mask_function and self.make is sdpa_mask
        if not is_plain or starts is None or place.offset is not None or place.window:
            return None
        ranges = starts.new_empty((len(starts), 2), dtype=torch.int32)
        ranges[:, 0], ranges[:, 1] = starts, place.slot + 1
        return ranges


class RangeRecipe:
    """A decode step's mask. Attention takes ``ranges`` as it is, so no layer computes them."""

    def __init__(self, ranges: Tensor) -> None:
        self.ranges = ranges  # int32 [batch, 2]: a token sees keys first <= j < end

    def build(self, batch: int, tokens: int, keys: int, place: Place) -> Tensor:
        slots = torch.arange(keys, device=self.ranges.device)
        return ((slots >= self.ranges[:, :1]) & (slots < self.ranges[:, 1:]))[:, None, None]


@contextlib.contextmanager
def deferring_masks(
    config: Any, sizes: tuple[int, int], find_padding: Callable[[Tensor | None], Padding]
) -> Iterator[None]:
    """For this thread, and the decoder of that ``config``. ``find_padding`` gets its 2-D mask."""
    implementation, thread = config._attn_implementation, threading.get_ident()
    make = ALL_MASK_ATTENTION_FUNCTIONS[implementation]

    def defer(**given: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or threading.get_ident() != thread:
            return make(**given)
        if given.get("config") is not config or (given["batch_size"], given["q_length"]) != sizes:
            return make(**given)  # such as that of a vision encoder
        batch, tokens, keys = given["batch_size"], given["q_length"], given["kv_length"]
        options: Any = {
            name: given[name] for name in ("dtype", "device", "use_vmap") if name in given
        }
        padding = find_padding(given["attention_mask"])
        recipe = MaskRecipe(make, given["mask_function"], padding, options)

        def build() -> Tensor:
            offset = given["kv_offset"]
            return recipe.build(batch, tokens, keys, Place(given["q_offset"] - offset, offset))

        dtype = torch.bool if implementation == "sdpa" else options["dtype"]
        return DeferredTensor((batch, 1, tokens, keys), dtype, options["device"], build, recipe)

    AttentionMaskInterface.register(implementation, defer)
    try:
        yield
    finally:
        AttentionMaskInterface.register(implementation, make)


def recipe_in(argument: Any) -> MaskRecipe | None:
    """None too for a mask that was read, and so may have been changed."""
    is_deferred = isinstance(argument, DeferredTensor) and argument.value is None
    return argument.recipe if is_deferred else None
