"""Whether dense K and V are worth bringing to 8 bits first."""

from __future__ import annotations

from typing import NamedTuple

from fa_kernels.attention.schedule import HOPPER_ROWS
from fa_kernels.attention.spec import AttentionCall

TOO_SHORT = "the sequence is too short to repay quantizing Q, K and V"


class Overheads(NamedTuple):
    """What an 8-bit route costs, as the count of (query, key) pairs whose gain repays it.

    These are fitted to `benchmarks/routes.py` on an H200, so that no case there loses.
    """

    key: int
    query: int
    launch: int


def unprofitable_8_bits(call: AttentionCall, overheads: Overheads) -> str | None:
    """A symbolic size counts as large, and is asked about again when it is known."""
    if not call.quantizes_keys:
        return None
    if call.is_decode:
        return "decode is bound by reading its 16-bit K and V"
    if call.q_len is None or call.kv_len is None:
        return None
    # Under a mask, the keys beyond the queries' count may well be an empty part of a cache.
    is_masked = call.causal or call.bounded or call.mask_kind
    keys = min(call.q_len, call.kv_len) if is_masked else call.kv_len
    seen = (keys + HOPPER_ROWS) // 2 if call.causal or call.bounded else keys
    gain = call.heads * call.q_len * (seen - overheads.query) - call.kv_heads * keys * overheads.key
    if gain * (call.batch or overheads.launch) < overheads.launch:
        return TOO_SHORT
    return None
