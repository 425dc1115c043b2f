"""Reads a call of ``flex_attention``: its options, its score_mod and its BlockMask."""

from __future__ import annotations

import dataclasses
import math
import operator
from typing import Any, NamedTuple

from torch import fx

from fa_fused.common import torch_private
from fa_fused.graph.nodes import (
    NoMatch,
    constant,
    fixed_integer,
    is_float_cast,
    keeps_order,
    shape,
    source,
)
from fa_fused.graph.vocabulary import known_op
from fa_fused.match.attention import Attention, check_attention
from fa_kernels.attention.spec import MOST_KEYS

# These tune the stock kernel, or promise it something. Others, such as SM_SCALE, change its result.
_KNOWN_OPTIONS = {"BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2", "USE_TMA"}
_KNOWN_OPTIONS |= {"num_warps", "num_stages", "FORCE_USE_FLEX_ATTENTION", "WRITE_DQ"}
_KNOWN_OPTIONS |= {"ROWS_GUARANTEED_SAFE", "BLOCKS_ARE_CONTIGUOUS", "OUTPUT_MAX"}
_READ_OPTIONS = {"BACKEND", "PRESCALE_QK", "OUTPUT_LOGSUMEXP"}
_OTHER_SCORE_MOD = "the score_mod is neither a constant factor nor a soft cap with a constant cap"


class BlockList(NamedTuple):
    counts: fx.Node  # [batch, heads, rows of blocks]
    indices: fx.Node  # [batch, heads, rows of blocks, slots]. Slots past the count hold anything


class BlockMask(NamedTuple):
    """A query sees the keys of its full blocks, and in partial ones those that mask_mod allows."""

    partial: BlockList
    full: BlockList | None
    rows: int  # the queries of a block
    keys: int
    mask_mod: fx.Graph  # its inputs are the four positions, and then ``captures``
    captures: tuple[Any, ...]

    @property
    def is_one_block(self) -> bool:
        """As a call without a BlockMask has it: mask_mod alone decides."""
        is_listed = tuple(map(constant, self.partial)) == (1, 0)
        return is_listed and self.full is None and min(self.rows, self.keys) >= MOST_KEYS


def read_flex(node: fx.Node, attention: Attention) -> tuple[Attention, BlockMask]:
    """``attention`` with its score_mod as a scale and a soft cap, and the mask."""
    given = torch_private.flex_arguments(node)
    if not given["is_known"]:
        raise NoMatch("flex_attention has arguments that this version of fa_fused does not know")
    check_attention(node, attention)
    factor, softcap = _read_score_mod(_subgraph(given["score_mod"]))
    _check_options(given["options"], attention, softcap)
    partial = BlockList(*given["partial"])
    full = None if given["full"][0] is None else BlockList(*given["full"])
    for counts, indices in filter(None, (partial, full)):
        if (len(shape(counts)), len(shape(indices))) != (3, 4) or 0 in shape(indices):
            raise NoMatch("the BlockMask is empty, or lacks a batch or a head dimension")
    rows, keys = (fixed_integer(size, "the block size") for size in given["block_size"])
    mask_mod, captures = _subgraph(given["mask_mod"]), tuple(given["mask_captures"])
    attention = dataclasses.replace(attention, scale=given["scale"] * factor, softcap=softcap)
    return attention, BlockMask(partial, full, rows, keys, mask_mod, captures)


def _subgraph(node: fx.Node) -> fx.Graph:
    return operator.attrgetter(str(node.target))(node.graph.owning_module).graph


def result_of(graph: fx.Graph) -> fx.Node:
    results = graph.output_node().all_input_nodes
    if len(results) != 1:
        raise NoMatch("a score_mod or a mask_mod does not return one tensor")
    return results[0]


def _check_options(options: dict[str, Any], attention: Attention, softcap: float | None) -> None:
    for name in options:
        if name.removeprefix("fwd_").removeprefix("bwd_") not in _KNOWN_OPTIONS | (
            _READ_OPTIONS & {name}
        ):
            raise NoMatch(f"the kernel option {name} is not supported")
    if (backend := options.get("BACKEND", "AUTO")) not in ("AUTO", "TRITON"):
        raise NoMatch(f"the call asks for flex_attention's {backend} backend")
    if softcap and options.get("PRESCALE_QK"):
        raise NoMatch("under PRESCALE_QK, the soft cap applies to scores in another unit")
    if attention.lse and not options.get("OUTPUT_LOGSUMEXP"):
        raise NoMatch("the op's log-sum-exp is used, but the call does not ask for it")


def _read_score_mod(graph: fx.Graph) -> tuple[float, float | None]:
    """The factor and the cap in ``cap * tanh(factor * score / cap)``, or in ``factor * score``."""
    score = graph.find_nodes(op="placeholder")[0]
    node, outer = _before_factors(result_of(graph))
    cap, inner = None, 1.0
    if known_op(node) == "tanh":
        cap, (node, inner) = outer, _before_factors(source(node))
    if node is not score or not all(0 < factor < math.inf for factor in (inner, outer)):
        raise NoMatch(_OTHER_SCORE_MOD)
    return inner * outer, cap


def _before_factors(node: fx.Node) -> tuple[fx.Node, float]:
    """What ``node`` is a constant multiple of, and that constant."""
    factor = 1.0
    while True:
        args: Any = node.args
        if is_float_cast(node) or keeps_order(node):
            node = source(node)
        elif known_op(node) in ("mul", "div") and (number := constant(args[1])):
            node, factor = args[0], factor * number if known_op(node) == "mul" else factor / number
        elif known_op(node) == "mul" and (number := constant(args[0])):
            node, factor = args[1], factor * number
        else:
            return node, factor
