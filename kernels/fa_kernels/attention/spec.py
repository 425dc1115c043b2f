"""One attention call: its description, and its tensors."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, NamedTuple

import torch

from fa_kernels.common.layout import Empty, empty_heads
from fa_kernels.quant.scheme import FP8_DTYPES, QuantScheme
from fa_kernels.runtime.buffer import Operand
from fa_kernels.runtime.target import NAMED_TARGETS, Target

# Up to this many queries a sequence, a call is bound by reading K and V.
MAX_DECODE_QUERIES = 16

# Positions, their products with split counts, and counts of programs stay within 32 bits.
MOST_KEYS = 1 << 28
MOST_QUERY_ROWS = 1 << 30

# Of a table of blocks: a block's queries and keys, and the states other than hidden.
MASK_BLOCK, PARTIAL_BLOCK, FULL_BLOCK = 128, 1, 2

# A size is None while it is symbolic, so that a compiled graph's route cannot depend on it. By the
# time a call is planned, all sizes are known.
Size = int | Any

# "keys" is a bool mask that is the same for all heads and queries, such as padding.
MaskKind = Literal["keys", "bool", "bias"]


class Queries(NamedTuple):
    """Dense queries have ``length`` tokens in each sequence, and ragged ones in all together."""

    layout: Literal["dense", "ragged"]
    length: Size


class KV(NamedTuple):
    """How K and V are stored. "fp8_cache" is the format of `fa_kernels.kv_cache.fp8_cache`."""

    layout: Literal["dense", "paged", "fp8_cache"]
    dtype: torch.dtype
    length: Size  # of a sequence; if paged, what the block tables have room for
    # The rest describes a paged cache.
    page_size: int = 0
    is_regular: bool = True  # K and V have the same strides, and rows aligned to 16 bytes
    is_huge: bool = False  # offsets into a cache need more than 31 bits
    has_row_strides: bool = True  # K's strides are multiples of the head size


class Mask(NamedTuple):
    """Over a paged cache, the queries are a sequence's last tokens, and only ``window`` applies."""

    causal: bool = False  # as in SDPA: query i sees keys 0..i
    has_ranges: bool = False  # each query sees one range of keys
    kind: MaskKind | None = None  # of the mask tensor, if there is one
    window: int | None = None  # it counts the current token
    has_blocks: bool = False  # a table says which blocks of queries and keys are hidden or full


class Epilogue(NamedTuple):
    quant: QuantScheme | None = None
    heads_first: bool = False  # the memory order of a dense 16-bit output; FP8 is by token
    returns_lse: bool = False

    @staticmethod
    def of_node(
        quant: str | None, heads_first: bool = False, returns_lse: bool = False
    ) -> Epilogue:
        """A graph node carries its scheme as text."""
        return Epilogue(QuantScheme.parse(quant) if quant else None, heads_first, returns_lse)


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """What matching, selection, planning and the report know of a call."""

    target: Target | None
    dtype: torch.dtype  # the model's
    query_dtype: torch.dtype  # in the first matmul
    batch: Size
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    queries: Queries
    kv: KV
    mask: Mask = Mask()  # noqa: RUF009
    epilogue: Epilogue = Epilogue()  # noqa: RUF009
    softcap: float | None = None
    has_sinks: bool = False

    @property
    def gpu(self) -> Target:
        """Off the GPU, the reference and Triton's interpreter take Hopper's tiles."""
        return self.target or NAMED_TARGETS["sm90"]

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def tokens(self) -> Size:
        """The queries of one head, over the whole batch."""
        length = self.queries.length
        return length if self.is_ragged else length and self.batch and length * self.batch

    @property
    def is_empty(self) -> bool:
        return 0 in (self.batch, self.tokens, self.kv.length)

    @property
    def is_ragged(self) -> bool:
        return self.queries.layout == "ragged"

    @property
    def is_paged(self) -> bool:
        return self.kv.layout == "paged"

    @property
    def has_fp8_cache(self) -> bool:
        return self.kv.layout == "fp8_cache"

    @property
    def has_fp8_kv(self) -> bool:
        return self.kv.dtype in FP8_DTYPES

    @property
    def is_decode(self) -> bool:
        layout, length = self.queries
        is_short = layout == "dense" and length is not None and length <= MAX_DECODE_QUERIES
        return is_short and not self.mask.has_blocks

    @property
    def is_wide(self) -> bool:
        return max(self.head_dim, self.value_dim) > 128

    @property
    def quantizes_query(self) -> bool:
        return self.query_dtype != self.dtype

    @property
    def quantizes_keys(self) -> bool:
        return self.quantizes_query and not self.has_fp8_kv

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
        mask = self.mask
        return mask.causal or mask.has_ranges or mask.has_blocks or mask.kind in ("bool", "bias")

    @property
    def window(self) -> int:
        """The most keys that one query sees."""
        return min(self.mask.window or self.kv.length, self.kv.length)

    def beyond_limits(self) -> str | None:
        """Why the call is too large for the GPU kernels. A symbolic size is checked once known."""
        q_len = 1 if self.is_ragged else self.queries.length or 1
        if max(self.kv.length or 0, q_len) > MOST_KEYS:
            return f"the kernels take at most {MOST_KEYS} tokens a sequence"
        if (self.tokens or q_len) * self.heads > MOST_QUERY_ROWS:
            return f"the kernels take at most {MOST_QUERY_ROWS} queries, over all heads"
        return None

    def resized(self, batch: Size, queries: Size, keys: Size) -> AttentionSpec:
        """``queries`` and ``keys`` are the new lengths of `Queries` and `KV`."""
        sized, kv = Queries(self.queries.layout, queries), self.kv._replace(length=keys)
        return dataclasses.replace(self, batch=batch, queries=sized, kv=kv)


class DenseInputs(NamedTuple):
    """The tensors of a call. A dimension of a mask or a scale may be 1, and then broadcasts."""

    q: Operand  # [batch, heads, q_len, head_dim]
    k: Operand  # [batch, kv_heads, kv_len, head_dim]
    v: Operand  # [batch, kv_heads, kv_len, value_dim]
    k_scale: Operand = None  # [batch, kv_heads] for an FP8 k; in an FP8 cache [..., kv_len, 1]
    v_scale: Operand = None
    bounds: Operand = None  # int32 [batch, q_len, 2]: a query sees keys first <= j < end
    span: Operand = None  # int32 [batch, 2]: the least first and the greatest end
    mask: Operand = None  # bool or additive [batch, heads, q_len, kv_len]
    tiles: Operand = None  # `summarize_mask` makes these two from the mask
    key_mask: Operand = None  # bool [batch, kv_len]: the keys that some query sees
    out_scale: Operand = None  # one element, for a static output quant
    sinks: Operand = None  # fp32 [heads]
    k_centre: Operand = None  # fp32 [batch, kv_heads, centres, head_dim], of an FP8 cache
    key_groups: Operand = None  # `group_keys` makes it. Without it, K has one centre
    short_tiles: Operand = None  # in place of ``tiles``, should short inputs stay in 16 bits
    # uint8 [batch, heads, query blocks, key blocks]: 0, PARTIAL_BLOCK or FULL_BLOCK. It excludes
    # ``causal`` and ``mask``. ``bounds`` then has to cover all that the blocks let a query see.
    blocks: Operand = None
    block_bounds: Operand = None  # like ``bounds``: what a query sees of the partial blocks
    out: Operand = None  # the caller's own output, laid out as `empty_outputs` would


class PagedInputs(NamedTuple):
    """The tensors of a call over a paged cache. A scale has one element, or one for each head."""

    q: Operand  # [tokens, heads, head_dim]
    k_cache: Operand  # [pages, kv_heads, page_size, head_dim]
    v_cache: Operand
    block_tables: Operand  # [batch, pages of a sequence]
    seq_lens: Operand  # [batch]
    cu_seqlens_q: Operand = None  # [batch + 1]
    q_scale: Operand = None
    k_scale: Operand = None
    v_scale: Operand = None
    sinks: Operand = None  # [heads]
    out_scale: Operand = None
    out: Operand = None
    out_scales: Operand = None  # the caller's own place for dynamic scales


class Outputs(NamedTuple):
    out: Operand  # shaped like q, with V's head size
    scales: Operand  # fp32, of `QuantScheme.scale_shape`; empty unless the scheme is dynamic
    lse: Operand = None  # fp32, shaped like q without its last dimension; natural log; dense


class Partials(NamedTuple):
    """What the splits of a decode kernel leave for `merge`."""

    sums: Operand  # [heads * pieces, padded value_dim], in the order of token, head and split
    stats: Operand  # [heads * pieces, 2]
    spans: Operand = None  # [tokens, 2]: the first piece and the count, where those vary


def mask_kind_of(dtype: torch.dtype, varies_by_row: bool) -> MaskKind:
    if dtype != torch.bool:
        return "bias"
    return "bool" if varies_by_row else "keys"


def empty_outputs(empty: Empty, q: Operand, value_dim: int, epilogue: Epilogue) -> Outputs:
    """``q`` is that of `DenseInputs` or of `PagedInputs`."""
    quant, (*rows, _) = epilogue.quant, q.shape
    shape, dtype = (*rows, value_dim), quant.dtype if quant else q.dtype
    if len(rows) == 3:
        out = empty_heads(empty, shape, dtype, epilogue.heads_first and not quant)
    else:
        out = empty(shape, dtype=dtype)
    scales = quant.scale_shape(tuple(rows[::2]), rows[1] * value_dim) if quant else (0,)
    lse = empty(rows, dtype=torch.float32) if epilogue.returns_lse else None
    return Outputs(out, empty(scales, dtype=torch.float32), lse)
