"""One attention call: its description, and its tensors."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fa_kernels.quant.scheme import FP8_DTYPES, QuantScheme
from fa_kernels.runtime.target import Target

# Up to this many queries a sequence, a call is bound by reading K and V.
MAX_DECODE_QUERIES = 16

# Positions, their products with split counts, and counts of programs stay within 32 bits.
MOST_KEYS = 1 << 28
MOST_QUERY_ROWS = 1 << 30

# An additive mask hides a key that lies this far below the largest entry of its row. Such a key
# weighs exactly 0 in fp32 unless the row's logits differ by about as much.
HIDING_GAP = 30000.0

# "keys" is a bool mask that is the same for all heads and queries, such as padding.
MaskKind = Literal["keys", "bool", "bias"]


@dataclasses.dataclass(frozen=True)
class Paging:
    """What only a call over a paged cache has. Its queries are the last tokens of a sequence."""

    page_size: int
    tokens: int | None
    window: int | None = None  # it counts the current token
    is_regular: bool = True  # K and V have the same strides, and rows aligned to 16 bytes
    is_huge: bool = False  # offsets into a cache need more than 31 bits
    has_row_strides: bool = True  # K's strides are multiples of the head size


@dataclasses.dataclass(frozen=True)
class AttentionCall:
    """What matching, selection, launch planning and the report know of a call.

    A batch size or a length is None while it is symbolic, so that a compiled graph's route
    cannot depend on it. Over a paged cache, ``q_len`` is 1, or None for ragged queries, and
    ``kv_len`` is what the block tables have room for.
    """

    target: Target | None
    dtype: torch.dtype  # the model's
    batch: int | None
    heads: int
    kv_heads: int
    q_len: int | None
    kv_len: int | None
    head_dim: int
    value_dim: int
    scale: float
    query_dtype: torch.dtype
    kv_dtype: torch.dtype
    causal: bool = False  # as in SDPA: query i sees keys 0..i
    bounded: bool = False  # each query sees one range of keys
    mask_kind: MaskKind | None = None
    output_quant: QuantScheme | None = None
    softcap: float | None = None
    has_sinks: bool = False
    is_packed: bool = False  # K and V are as `packed` says
    paging: Paging | None = None

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def is_decode(self) -> bool:
        return self.q_len is not None and self.q_len <= MAX_DECODE_QUERIES

    @property
    def is_wide(self) -> bool:
        return max(self.head_dim, self.value_dim) > 128

    @property
    def quantizes_query(self) -> bool:
        return self.query_dtype != self.dtype

    @property
    def has_fp8_cache(self) -> bool:
        return self.kv_dtype in FP8_DTYPES

    @property
    def quantizes_keys(self) -> bool:
        return self.quantizes_query and not self.has_fp8_cache

    @property
    def quantizes_values(self) -> bool:
        """Decode gains nothing from an 8-bit P and V, and keeps them in 16 bits."""
        return self.quantizes_keys and not self.is_decode

    @property
    def centres_keys(self) -> bool:
        """Only plain softmax is blind to a shift of a whole row of logits."""
        return self.softcap is None and not self.has_sinks

    @property
    def hides_keys(self) -> bool:
        """Whether a key that one query sees may be hidden from another."""
        return self.causal or self.bounded or self.mask_kind in ("bool", "bias")

    def beyond_limits(self) -> str | None:
        """Of the GPU kernels. A symbolic size passes here, and is checked when it is known."""
        tokens = self.paging.tokens if self.paging else (self.batch or 1) * (self.q_len or 1)
        if max(self.kv_len or 0, self.q_len or 0) > MOST_KEYS:
            return f"the kernels take at most {MOST_KEYS} tokens a sequence"
        if (tokens or 1) * self.heads > MOST_QUERY_ROWS:
            return f"the kernels take at most {MOST_QUERY_ROWS} queries, over all heads"
        return None

    def resized(self, batch: int | None, tokens: int | None, **changes: Any) -> AttentionCall:
        paging = self.paging and dataclasses.replace(self.paging, tokens=tokens)
        return dataclasses.replace(self, batch=batch, paging=paging, **changes)


class AttentionInputs(NamedTuple):
    """The tensors of a call. A dimension of a mask or a scale may be 1, and then broadcasts."""

    q: Tensor  # [batch, heads, q_len, head_dim]
    k: Tensor  # [batch, kv_heads, kv_len, head_dim]
    v: Tensor  # [batch, kv_heads, kv_len, value_dim]
    k_scale: Tensor | None = None  # [batch, kv_heads] for an FP8 k; if packed [..., kv_len, 1]
    v_scale: Tensor | None = None
    bounds: Tensor | None = None  # int32 [batch, q_len, 2]: a query sees keys first <= j < end
    span: Tensor | None = None  # int32 [batch, 2]: the least first and the greatest end
    mask: Tensor | None = None  # bool or additive [batch, heads, q_len, kv_len]
    tiles: Tensor | None = None  # `summarize_mask` makes these two from the mask
    seen: Tensor | None = None
    out_scale: Tensor | None = None  # one element, for a static output quant
    sinks: Tensor | None = None  # fp32 [heads]
    k_centre: Tensor | None = None  # fp32 [batch, kv_heads, centres, head_dim], if packed
    key_groups: Tensor | None = None  # `group_keys` makes it. Without it, K has one centre


class PagedInputs(NamedTuple):
    """The tensors of a call over a paged cache. A scale has one element, or one for each head."""

    q: Tensor  # [tokens, heads, head_dim]
    k_cache: Tensor  # [pages, kv_heads, page_size, head_dim]
    v_cache: Tensor
    block_tables: Tensor  # [batch, pages of a sequence]
    seq_lens: Tensor  # [batch]
    cu_seqlens_q: Tensor | None = None  # [batch + 1]
    q_scale: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    sinks: Tensor | None = None  # [heads]
    out_scale: Tensor | None = None


class AttentionOutputs(NamedTuple):
    out: Tensor  # [batch, heads, q_len, value_dim]; token-major in memory if it is FP8
    scales: Tensor  # fp32, of `QuantScheme.scale_shape`; empty unless the scheme is dynamic


def mask_kind_of(dtype: torch.dtype, varies_by_row: bool) -> MaskKind:
    if dtype != torch.bool:
        return "bias"
    return "bool" if varies_by_row else "keys"


def empty_outputs(
    q: Tensor, value_dim: int, quant: QuantScheme | None = None, heads_first: bool = False
) -> AttentionOutputs:
    batch, heads, q_len, _ = q.shape
    dtype = quant.dtype if quant else q.dtype
    if heads_first:
        out = q.new_empty((batch, heads, q_len, value_dim), dtype=dtype)
    else:
        out = q.new_empty((batch, q_len, heads, value_dim), dtype=dtype).transpose(1, 2)
    shape = quant.scale_shape((batch, q_len), heads * value_dim) if quant else (0,)
    return AttentionOutputs(out, q.new_empty(shape, dtype=torch.float32))


def empty_paged_outputs(q: Tensor, value_dim: int, quant: QuantScheme | None) -> AttentionOutputs:
    """The output is ``[tokens, heads, value_dim]``, and dense."""
    tokens, heads, _ = q.shape
    out = q.new_empty((tokens, heads, value_dim), dtype=quant.dtype if quant else q.dtype)
    shape = quant.scale_shape((tokens,), heads * value_dim) if quant else (0,)
    return AttentionOutputs(out, q.new_empty(shape, dtype=torch.float32))
