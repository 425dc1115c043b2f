"""A small page allocator over the tensors that `paged_attention` reads."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping

import torch
from torch import Tensor

from fa_fused.common.checks import CACHE_DTYPES, check_choice, checked_integer, checked_number
from fa_fused.serving.paged import append_kv
from fa_kernels.common.layout import ceil_div
from fa_kernels.quant.scheme import FP8_DTYPES


class CacheFullError(RuntimeError):
    """A `PagedKVCache` has too few free pages. Nothing was allocated."""


class PagedKVCache:
    """K and V for all layers, with one block table for each sequence that the layers share.

    ``k[layer]`` and ``v[layer]`` are the caches. ``k_scale`` and ``v_scale`` broadcast to
    ``[layers, kv_heads]``. An FP8 cache needs them: the largest value to expect, over 448.
    Only one thread at a time may allocate and free.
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
        layers, pages = checked_integer("layers", layers), checked_integer("pages", pages)
        kv_heads = checked_integer("kv_heads", kv_heads)
        self.page_size = checked_integer("page_size", page_size)
        shape = (pages, kv_heads, self.page_size, checked_integer("head_dim", head_dim))
        check_choice("dtype", dtype, CACHE_DTYPES)
        if dtype in FP8_DTYPES and (k_scale is None or v_scale is None):
            raise ValueError("an FP8 cache needs k_scale and v_scale")
        # A tensor that is made in inference mode cannot be written to outside it.
        with torch.inference_mode(False):
            self.k_scale = _scale_table("k_scale", k_scale, (layers, kv_heads), device)
            self.v_scale = _scale_table("v_scale", v_scale, (layers, kv_heads), device)
            # Separate tensors: torch.compile updates an input in place best if nothing aliases it.
            self.k = [torch.zeros(shape, dtype=dtype, device=device) for _ in range(layers)]
            self.v = [torch.zeros(shape, dtype=dtype, device=device) for _ in range(layers)]
        self._free = list(reversed(range(pages)))
        self._pages: dict[Hashable, list[int]] = {}
        self._lengths: dict[Hashable, int] = {}

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def allocate(self, new_tokens: Mapping[Hashable, int]) -> Tensor:
        """Lengthens each sequence, starting those that are new. Returns the new tokens' slots."""
        if not hasattr(new_tokens, "items"):
            kind = type(new_tokens).__name__
            raise TypeError(f"new_tokens must map each sequence to a count, not be a {kind}")
        positions = {}
        for name, count in new_tokens.items():
            count = checked_integer("a count of new tokens", count, least=0)
            length = self._lengths.get(name, 0)
            positions[name] = range(length, length + count)
        missing = {
            name: ceil_div(new.stop, self.page_size) - len(self._pages.get(name, ()))
            for name, new in positions.items()
        }
        if (needed := sum(missing.values())) > len(self._free):
            raise CacheFullError(
                f"the cache is full: {needed} pages needed, {len(self._free)} free"
            )
        kept = len(self._free) - needed
        taken, grown = self._free[kept:], {}
        slots: list[int] = []
        for name, new in positions.items():
            pages = self._pages.get(name, [])
            if missing[name]:
                pages = pages + [taken.pop() for _ in range(missing[name])]
            grown[name] = pages
            for position in new:
                page, offset = divmod(position, self.page_size)
                slots.append(pages[page] * self.page_size + offset)
        result = torch.tensor(slots, dtype=torch.int64, device=self.k_scale.device)
        # Nothing has changed up to here, so an error, even a lack of GPU memory, loses no page.
        del self._free[kept:]
        self._pages |= grown
        self._lengths |= {name: new.stop for name, new in positions.items()}
        return result

    def append(self, layer: int, k: Tensor, v: Tensor, slots: Tensor) -> None:
        layer = checked_integer("layer", layer, least=-len(self.k))
        if layer >= len(self.k):
            raise IndexError(f"layer {layer} is not among the cache's {len(self.k)} layers")
        k_scale, v_scale = self.k_scale[layer], self.v_scale[layer]
        append_kv(k, v, self.k[layer], self.v[layer], slots, k_scale=k_scale, v_scale=v_scale)

    def tables(self, sequences: Iterable[Hashable], width: int = 0) -> tuple[Tensor, Tensor]:
        """``block_tables``, padded with -1, and ``seq_lens``. Width 0 fits the longest sequence."""
        names, width = list(sequences), checked_integer("width", width, least=0)
        rows = [self._pages_of(name) for name in names]
        longest = max([0, *map(len, rows)])
        if 0 < width < longest:
            raise ValueError(f"width {width} is too small for a sequence of {longest} pages")
        width = width or longest
        tables = [row + [-1] * (width - len(row)) for row in rows]
        lengths = [self._lengths[name] for name in names]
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


def _scale_table(
    name: str, scale: Tensor | float | None, shape: tuple[int, int], device: torch.device | str
) -> Tensor:
    table = torch.ones(shape, dtype=torch.float32, device=device)
    if scale is None:
        return table
    if not isinstance(scale, Tensor):
        return table.fill_(checked_number(name, scale))
    sizes = zip(reversed(scale.shape), reversed(shape), strict=False)
    if scale.dim() > 2 or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"{name} must broadcast to {list(shape)}, and {list(scale.shape)} does not"
        )
    table.copy_(scale.detach())
    if scale.dtype == torch.bool or not (table.isfinite() & (table > 0)).all():
        raise ValueError(f"{name} must be positive and finite")
    return table
