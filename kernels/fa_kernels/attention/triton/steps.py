"""The steps that the prefill and decode kernels share: tile schedule, masks, online softmax."""

from __future__ import annotations

import triton
import triton.language as tl

from fa_kernels.attention import numerics

LOG2E = tl.constexpr(1.4426950408889634)
NEG_INF = tl.constexpr(float("-inf"))
P_SHIFT = tl.constexpr(numerics.P_SHIFT)
P_REACH = tl.constexpr(numerics.P_REACH)
# Without it, fp16 would flush the weights of a long, flat tail behind one strong key.
_FP16_LIFT = tl.constexpr(32768.0)


@triton.jit
def key_ranges(bounds, strides, batch, queries, kv_len, CAUSAL: tl.constexpr):
    """The keys ``first <= j < end`` that each query may see, within ``0..kv_len``."""
    first = tl.zeros_like(queries)
    end = first + kv_len
    if bounds is not None:
        rows = bounds + batch * strides[0] + queries * strides[1]
        first = tl.maximum(tl.load(rows), 0)
        end = tl.minimum(tl.maximum(tl.load(rows + strides[2]), 0), kv_len)
    if CAUSAL:
        end = tl.minimum(end, queries + 1)
    return tl.minimum(first, kv_len), end


@triton.jit
def tile_schedule(first, end, summary, kv_len, KEYS: tl.constexpr):
    """Which key tiles a block of queries visits, as positions in its list of live tiles.

    Positions ``start..stop`` are visited. Of those, ``clear_start..clear_stop`` need no mask, and
    are the neighbouring tiles ``position + shift``. Without a summary every tile is listed.
    """
    stop = tl.cdiv(tl.max(end, 0), KEYS)
    start = tl.minimum(tl.min(tl.where(first < end, first, kv_len), 0) // KEYS, stop)
    clear_start = tl.cdiv(tl.max(first, 0), KEYS)
    clear_stop = tl.min(end, 0) // KEYS
    if summary is not None:
        clear_start = tl.maximum(clear_start, tl.load(summary))
        clear_stop = tl.minimum(clear_stop, tl.load(summary + 1))
    clear_start = tl.minimum(tl.maximum(clear_start, start), stop)
    clear_stop = tl.minimum(tl.maximum(clear_stop, clear_start), stop)
    shift = clear_start
    if summary is not None:
        ranks = summary + 2
        start, stop = tl.load(ranks + start), tl.load(ranks + stop)
        clear_start, clear_stop = tl.load(ranks + clear_start), tl.load(ranks + clear_stop)
    return start, clear_start, clear_stop, stop, shift - clear_start


@triton.jit
def listed_tile(summary, position, kv_len, KEYS: tl.constexpr):
    if summary is not None:
        position = tl.load(summary + 3 + tl.cdiv(kv_len, KEYS) + position)
    return position


@triton.jit
def masked_logits(
    logits, keys, first, end, mask_rows, key_stride, kv_len,
    RANGED: tl.constexpr, MASK: tl.constexpr,
):  # fmt: skip
    """Applies mask and ranges. ``mask_rows`` points at each query's row, or at the only one."""
    exists = keys < kv_len
    offsets = keys.to(tl.int64) * key_stride
    if MASK == "keys":
        allowed = tl.load(mask_rows + offsets, mask=exists, other=0) != 0
        logits = tl.where(allowed[None, :], logits, NEG_INF)
    elif MASK == "bool":
        entries = tl.load(mask_rows[:, None] + offsets[None, :], mask=exists[None, :], other=0)
        logits = tl.where(entries != 0, logits, NEG_INF)
    elif MASK == "bias":
        entries = tl.load(mask_rows[:, None] + offsets[None, :], mask=exists[None, :], other=0.0)
        logits += entries.to(tl.float32)
    if RANGED:
        visible = (keys[None, :] >= first[:, None]) & (keys[None, :] < end[:, None])
        logits = tl.where(visible, logits, NEG_INF)
    elif MASK is None or MASK == "bias":
        logits = tl.where(exists[None, :], logits, NEG_INF)
    return logits


@triton.jit
def soft_capped(logits, cap, NATURAL: tl.constexpr):
    """``cap * tanh(logits / cap)``, where tanh(x) = 1 - 2 / (exp(2x) + 1)."""
    if cap is not None:
        UNIT: tl.constexpr = LOG2E if NATURAL else 1.0
        logits = (1.0 - 2.0 / (tl.exp2(logits * (2.0 * UNIT / cap)) + 1.0)) * (cap * (LOG2E / UNIT))
    return logits


@triton.jit
def before_any_key(sinks, has_sink, ROWS: tl.constexpr, NATURAL: tl.constexpr):
    """A row's maximum and total. A sink is one more logit, which has no value."""
    row_max = tl.full((ROWS,), NEG_INF, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks).to(tl.float32) * (1.0 if NATURAL else LOG2E)
        row_max = tl.where(has_sink, sink, row_max)
    return row_max, tl.where(row_max == NEG_INF, 0.0, 1.0)


@triton.jit
def key_span(span, span_strides, batch, key_limit):
    """The keys ``first <= j < end`` that hold all the ranges of a sequence's queries."""
    first, end = 0, key_limit
    if span is not None:
        first = tl.maximum(tl.load(span + batch * span_strides[0]), 0)
        end = tl.minimum(tl.load(span + batch * span_strides[0] + span_strides[1]), key_limit)
    return first, end


@triton.jit
def key_is_used(keys, span_first, span_end, key_mask):
    """Whether some query may see a key. The others hold anything, NaN too, and are not read."""
    used = (keys >= span_first) & (keys < span_end)
    if key_mask is not None:
        used = used & (tl.load(key_mask + keys, mask=used, other=0) != 0)
    return used


@triton.jit
def softmax_step(
    scores, factor, row_max, anchor, total,
    SCALED: tl.constexpr, NATURAL: tl.constexpr, FP8_WEIGHTS: tl.constexpr, headroom=None,
):  # fmt: skip
    """One tile of online softmax. Returns its weights, and the factor for what came before.

    Logits are ``scores * factor``, or ``scores`` if SCALED, in which case some may be -inf. They
    are in log2 units unless NATURAL: an additive mask of ``finfo.min`` overflows in those.
    Weights and ``total`` are relative to ``anchor``: the row's maximum, or for FP8 weights
    the tile's own. A key's ``headroom`` counts towards that maximum, but not towards its weight.
    """
    UNIT: tl.constexpr = LOG2E if NATURAL else 1.0
    SHIFT: tl.constexpr = P_SHIFT if FP8_WEIGHTS else 0.0
    tile_max = tl.max(scores if headroom is None else scores + headroom[None, :], 1)
    if not SCALED:
        tile_max = tile_max * factor
    row_max = tl.maximum(row_max, tile_max)
    new_anchor = row_max
    if FP8_WEIGHTS:
        new_anchor = tl.maximum(tile_max, row_max - P_REACH / UNIT)
    if SCALED:
        base = tl.where(new_anchor == NEG_INF, 0.0, new_anchor)
        weights = tl.exp2((scores - base[:, None]) * UNIT + SHIFT)
    else:
        base = new_anchor
        weights = tl.exp2(scores * (factor * UNIT)[:, None] + (base * -UNIT + SHIFT)[:, None])
    rescale = tl.exp2((anchor - base) * UNIT)
    return weights, rescale, row_max, new_anchor, total * rescale + tl.sum(weights, 1)


@triton.jit
def add_values(acc, rescale, weights, v_tile):
    """P x V in 16 bits, for the split-KV kernels. `summed_values` finishes the sum."""
    if v_tile.dtype != tl.bfloat16:
        v_tile = v_tile.to(tl.float16)
        weights *= _FP16_LIFT
    return tl.dot(weights.to(v_tile.dtype), v_tile, acc * rescale[:, None])


@triton.jit
def summed_values(acc, V_DTYPE: tl.constexpr):
    if tl.bfloat16 != V_DTYPE:
        acc *= 1.0 / _FP16_LIFT
    return acc


@triton.jit
def log_sum_exp(anchor, total, NATURAL: tl.constexpr):
    """In natural units, from a total of weights that are relative to ``anchor``."""
    return anchor * (1.0 if NATURAL else 1.0 / LOG2E) + tl.log(total)


@triton.jit
def normalized(acc, total):
    """A row with nothing to attend to gives zeros."""
    return tl.where(total[:, None] == 0, 0.0, acc * (1.0 / total)[:, None])
