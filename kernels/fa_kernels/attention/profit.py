"""Whether dense K and V are worth bringing to 8 bits first."""

from __future__ import annotations

from typing import NamedTuple

from fa_kernels.attention.schedule import CUDA_ROWS
from fa_kernels.attention.spec import AttentionSpec

TOO_SHORT = "the sequence is too short to repay quantizing Q, K and V"


class Overheads(NamedTuple):
    """What an 8-bit route costs, as the count of (query, key) pairs whose gain repays it.

    These are fitted to `benchmarks/routes.py` on an H200.
    """

    key: int
    query: int
    launch: int


def unprofitable_8_bits(spec: AttentionSpec, overheads: Overheads) -> str | None:
    """A symbolic size counts as large, and is asked about again when it is known."""
    if not spec.quantizes_keys:
        return None
    if spec.is_decode:
        return "decode is bound by reading its 16-bit K and V"
    q_len, kv_len = spec.queries.length, spec.kv.length
    if q_len is None or kv_len is None:
        return None
    # Under a mask, the keys beyond the queries' count may well be an empty part of a cache.
    is_masked = spec.mask.causal or spec.mask.has_ranges or spec.mask.kind
    keys = min(q_len, kv_len) if is_masked else kv_len
    visible = (keys + CUDA_ROWS) // 2 if spec.mask.causal or spec.mask.has_ranges else keys
    gain = spec.heads * q_len * (visible - overheads.query) - spec.kv_heads * keys * overheads.key
    if gain * (spec.batch or overheads.launch) < overheads.launch:
        return TOO_SHORT
    return None
