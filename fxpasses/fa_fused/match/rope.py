"""Matches a rotary embedding, backwards from its result.

Each channel of a real result is traced to a sum of terms. So one rule covers every spelling.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import fx

from fa_fused.graph.nodes import NoMatch, dtype, is_float_cast, keeps_order, shape, source
from fa_fused.graph.vocabulary import known_op
from fa_fused.match.linear import behind_reshapes
from fa_fused.match.producers import before_widening
from fa_fused.match.rope_tables import Table, Tables, spans_channels
from fa_fused.match.rope_terms import Term, Tracer
from fa_kernels.kv_cache.spec import Rotation

_COMPLEX = torch.complex64, torch.complex128


class Rope(NamedTuple):
    rotation: Rotation
    x: fx.Node
    tables: Tables


def match_rope(result: fx.Node) -> Rope | None:
    """Its ``x`` may be wider than ``result``: Inductor drops a rounding that is widened again."""
    return _complex_product(result) or _real_terms(result, False) or _real_terms(result, True)


def _complex_product(result: fx.Node) -> Rope | None:
    """Neighbouring channels as complex numbers, times a table."""
    *leading, dim = shape(result)
    pairs = behind_reshapes(source(result) if is_float_cast(result) else result)
    if known_op(pairs) != "view_as_real" or known_op(product := source(pairs)) != "mul":
        return None
    if not dim.is_Integer or shape(product) != (*leading, dim / 2):
        return None
    for data, table in itertools.permutations(product.all_input_nodes, 2):
        is_table = dtype(table) in _COMPLEX and spans_channels(table, product)
        if is_table and known_op(data) == "view_as_complex" and shape(data) == shape(product):
            chain = [source(data)]
            while keeps_order(chain[-1]) or before_widening(chain[-1]) is not chain[-1]:
                chain.append(source(chain[-1]))
            for x in reversed(chain):
                if shape(x) == shape(result):
                    tables = Tables("complex", Table(table), Table(table))
                    return Rope(Rotation(int(dim) // 2, True, True), x, tables)
    return None


def _real_terms(result: fx.Node, tables_first: bool) -> Rope | None:
    """``tables_first`` tells the factors of the first product apart, if both have its shape."""
    try:
        tracer = Tracer(result, tables_first)
        first = {term.channel == 0: term for term in tracer.terms(result, (0,), False)}
        if len(first) != 2:
            return None
        channels = [
            collections.Counter(tracer.terms(result, (c,), False)) for c in range(tracer.dim)
        ]
    except NoMatch:
        return None
    pairs = sum(len(terms) == 2 for terms in channels) // 2
    ropes = _candidates(first[True], first[False], pairs)
    return next((rope for rope in ropes if channels == _channels_of(rope, tracer.dim)), None)


def _candidates(own: Term, other: Term, pairs: int) -> Iterator[Rope]:
    """The rotations whose first channel is the sum of these two."""
    if own.table is None or other.table is None:
        return
    cos, sin = own.table._replace(sign=own.sign), other.table._replace(sign=-other.sign)
    is_interleaved = other.channel == 1
    for compact in (False, True):
        yield Rope(Rotation(pairs, is_interleaved, compact), own.x, Tables("real", cos, sin))
    if is_interleaved:
        columns = Tables("matrix", cos, sin._replace(sign=other.sign))
        yield Rope(Rotation(pairs, interleaved=True), own.x, columns)


def _channels_of(rope: Rope, dim: int) -> list[collections.Counter[Term]]:
    """Counted, because a term that is added twice is another formula."""
    rotation, x, (form, first, second) = rope

    def term(channel: int, table: Table, entry: int, sign: int = 1) -> Term:
        return Term(x, channel, sign * table.sign, table._replace(sign=1), entry)

    channels = [{Term(x, channel)} for channel in range(dim)]
    for pair in range(rotation.pairs):
        a, b = (2 * pair, 2 * pair + 1) if rotation.interleaved else (pair, pair + rotation.pairs)
        for own, other, sign in ((a, b, -1), (b, a, 1)):
            entry = pair if rotation.compact else own
            if form == "matrix":
                channels[own] = {term(a, first, entry), term(b, second, entry)}
            else:
                channels[own] = {term(own, first, entry), term(other, second, entry, sign)}
    return [collections.Counter(terms) for terms in channels]
