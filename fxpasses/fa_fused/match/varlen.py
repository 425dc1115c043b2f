"""Reads a call of ``varlen_attn``, or of the FlashAttention op behind it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import fx

from fa_fused.common import torch_private
from fa_fused.graph.nodes import (
    NoMatch,
    arguments,
    dtype,
    expression,
    fixed_integer,
    known_size,
    shape,
    value,
)
from fa_fused.match.attention import Attention, check_options
from fa_kernels.attention.spec import MOST_KEYS

_READ = {"query", "key", "value", "max_q", "max_k", "is_causal", "scale", "dropout_p"}
_READ |= {"cu_seq_q", "cu_seq_k", "cum_seq_q", "cum_seq_k"}
_READ |= {"window_size", "window_size_left", "window_size_right"}
# The heads' counts tell GQA, splits only change the order of a sum, and no debug mask is used.
_WITHOUT_EFFECT = {"enable_gqa", "num_splits", "return_debug_mask"}


class Sequences(NamedTuple):
    """Each sequence's last query lines up with its last key, and the window lies around that."""

    query_starts: fx.Node  # int32 [sequences + 1]
    key_starts: fx.Node
    left: int | None  # how many earlier keys a query sees, or None for all
    right: int | None
    longest: int | None  # the most keys of a sequence, if that is a constant


def read_sequences(node: fx.Node, attention: Attention) -> Sequences:
    check_options(attention)
    given = arguments(node)
    for name, argument in given.items():
        if argument is not None and name not in _READ | _WITHOUT_EFFECT:
            raise NoMatch(f"varlen attention with {name} is not supported")
    starts = [given.get(f"cu_seq_{x}") or given.get(f"cum_seq_{x}") for x in "qk"]
    tensors = attention.q, attention.k, attention.v
    if starts[0] is None or starts[1] is None or any(len(shape(x)) != 3 for x in tensors):
        raise NoMatch("q, k and v are not [tokens, heads, head size] with cumulative lengths")
    if any(0 in shape(x) for x in tensors):
        raise NoMatch("an input is empty")
    if len({dtype(x) for x in tensors}) > 1 or shape(attention.v)[2] != shape(attention.out)[2]:
        raise NoMatch("q, k and v differ in dtype or head size")
    for each in filter(None, starts):
        is_list = len(shape(each)) == 1 and shape(each)[0] not in (0, 1)
        if not is_list or dtype(each) != torch.int32 or value(each).device != value(node)[0].device:
            raise NoMatch("the cumulative lengths are not an int32 vector on the device of q")

    max_q, max_k = (expression(given[name]) for name in ("max_q", "max_k"))
    longest = known_size(max_k)
    left, right = (_limit(side, longest) for side in _window(node))
    right = 0 if attention.causal else right
    # FlashAttention takes max_k for "no limit", which is one for a sequence with more queries.
    has_no_more_queries = starts[0] is starts[1] or (max_k - max_q).is_nonnegative
    is_exact = right == 0 or (left is None if right is None else longest is not None)
    if not (is_exact or has_no_more_queries):
        raise NoMatch("this window depends on max_k, as a sequence may have more queries than keys")
    return Sequences(starts[0], starts[1], left, right, longest)


def _window(node: fx.Node) -> list[int]:
    given = arguments(node)
    if node.target is torch_private.VARLEN:
        sides = (-1, -1) if given["window_size"] is None else given["window_size"]
    else:
        sides = given["window_size_left"], given["window_size_right"]
    window = [-1 if side is None else fixed_integer(side, "the window") for side in sides]
    if len(window) != 2 or any(abs(side) >= 2**31 for side in window):
        raise NoMatch("the window is not two 32-bit integers")
    return window


def _limit(side: int, longest: int | None) -> int | None:
    """FlashAttention drops a side that is negative, or at least max_k."""
    return side if 0 <= side < min(longest or MOST_KEYS, MOST_KEYS) else None
