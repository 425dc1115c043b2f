"""A small page allocator over the tensors that `paged_attention` reads."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from fa_fused.paged import append_kv
from fa_kernels.plan import ceil_div
from fa_kernels.scheme import FP8_DTYPES


class CacheFullError(RuntimeError):
    """A `PagedKVCache` has too few free pages. Nothing was allocated."""


class PagedKVCache:
    """K and V for all layers, with one block table for each sequence that the layers share.

    ``k[layer]`` and ``v[layer]`` are the caches. ``k_scale`` and ``v_scale`` broadcast to
    ``[layers, kv_heads]``. An FP8 cache needs them: the largest value to expect, over 448.
    """

    def __init__(
        self,
        layers: int,
        pages: int,
        kv_heads: int,
        head_dim: int,
        *,
        page_size: int = 64,
        dtype: torch.dtype = torch.float8_e4m3fn,
        device: torch.device | str = "cpu",
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
    ) -> None:
        if min(layers, pages, kv_heads, head_dim, page_size) < 1:
            raise ValueError("layers, pages, kv_heads, head_dim and page_size must be positive")
        if dtype in FP8_DTYPES and (k_scale is None or v_scale is None):
            raise ValueError("an FP8 cache needs k_scale and v_scale")
        self.page_size = page_size
        shape = (pages, kv_heads, page_size, head_dim)
        # Separate tensors: torch.compile updates an input in place best if nothing aliases it.
        self.k = [torch.zeros(shape, dtype=dtype, device=device) for _ in range(layers)]
        self.v = [torch.zeros(shape, dtype=dtype, device=device) for _ in range(layers)]
        self.k_scale, self.v_scale = (
            torch.ones(layers, kv_heads, device=device).mul_(1.0 if scale is None else scale)
            for scale in (k_scale, v_scale)
        )
        if not all((s.isfinite() & (s > 0)).all() for s in (self.k_scale, self.v_scale)):
            raise ValueError("k_scale and v_scale must be positive and finite")
        self._free = list(reversed(range(pages)))
        self._pages: dict[Hashable, list[int]] = {}
        self._lengths: dict[Hashable, int] = {}

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def allocate(self, new_tokens: Mapping[Hashable, int]) -> Tensor:
        """Lengthens each sequence, starting those that are new. Returns the new tokens' slots."""
        if any(count < 0 for count in new_tokens.values()):
            raise ValueError("a count of new tokens is negative")
        lengths = {name: self._lengths.get(name, 0) + count for name, count in new_tokens.items()}
        missing = {
            name: ceil_div(length, self.page_size) - len(self._pages.get(name, ()))
            for name, length in lengths.items()
        }
        if (needed := sum(missing.values())) > len(self._free):
            raise CacheFullError(
                f"the cache is full: {needed} pages needed, {len(self._free)} free"
            )
        slots: list[int] = []
        for name, length in lengths.items():
            pages = self._pages.setdefault(name, [])
            pages += [self._free.pop() for _ in range(missing[name])]
            for position in range(length - new_tokens[name], length):
                page, offset = divmod(position, self.page_size)
                slots.append(pages[page] * self.page_size + offset)
        self._lengths |= lengths
        return torch.tensor(slots, dtype=torch.int64, device=self.k_scale.device)

    def append(self, layer: int, k: Tensor, v: Tensor, slots: Tensor) -> None:
        k_scale, v_scale = self.k_scale[layer], self.v_scale[layer]
        append_kv(k, v, self.k[layer], self.v[layer], slots, k_scale=k_scale, v_scale=v_scale)

    def tables(self, sequences: Sequence[Hashable], width: int = 0) -> tuple[Tensor, Tensor]:
        """``block_tables``, padded with -1 to at least ``width`` pages, and ``seq_lens``."""
        rows = [self._pages_of(name) for name in sequences]
        width = max([width, *map(len, rows)])
        tables = [row + [-1] * (width - len(row)) for row in rows]
        lengths = [self._lengths[name] for name in sequences]
        device = self.k_scale.device
        return (
            torch.tensor(tables, dtype=torch.int32, device=device).view(len(rows), width),
            torch.tensor(lengths, dtype=torch.int32, device=device),
        )

    def free(self, sequence: Hashable) -> None:
        self._free += self._pages_of(sequence)
        del self._pages[sequence], self._lengths[sequence]

    def _pages_of(self, sequence: Hashable) -> list[int]:
        if sequence not in self._pages:
            raise KeyError(f"the cache holds no sequence {sequence!r}")
        return self._pages[sequence]
