"""Drops a concat that only puts a tensor's slices together again.

A model may part its text from its image after each block and join them before the next. That
would hide a block's residual add from the norm after it.
"""

from __future__ import annotations

import sympy
from torch import fx

from fa_fused.graph import fusability
from fa_fused.graph.builder import Builder, significant_strides
from fa_fused.graph.nodes import arguments, aten, is_fp8_cast, shape
from fa_fused.match.streams import slice_of


def drop_needless_concats(builder: Builder) -> None:
    if not any(map(is_fp8_cast, builder.graph.nodes)):
        return
    for cat in builder.graph.find_nodes(op="call_function", target=aten.cat.default):
        whole = _sliced(cat)
        # A result must not come to share memory with an input or another result.
        if whole and not fusability.is_returned(cat):
            cat.replace_all_uses_with(whole)
            pieces = cat.all_input_nodes
            builder.erase(cat)
            for piece in [piece for piece in pieces if not piece.users]:
                builder.erase(piece)


def _sliced(cat: fx.Node) -> fx.Node | None:
    given, wholes, end = arguments(cat), set(), sympy.Integer(0)
    dim = given["dim"] % len(shape(cat))
    for piece in given["tensors"]:
        if not (found := slice_of(piece, dim)) or found[1] != end:
            return None
        wholes.add(found[0])
        end += shape(piece)[dim]
    whole = wholes.pop()
    is_alike = (shape(whole), significant_strides(whole)) == (shape(cat), significant_strides(cat))
    return (
        whole if is_alike and not wholes and fusability.origin(whole).op != "placeholder" else None
    )
