"""Masks and their summaries in plain PyTorch."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fa_kernels.attention.numerics import HIDING_GAP
from fa_kernels.attention.schedule import Tiling
from fa_kernels.attention.spec import FULL_BLOCK, MASK_BLOCK, PARTIAL_BLOCK, DenseInputs
from fa_kernels.common.layout import ceil_div


def live_entries(mask: Tensor) -> Tensor:
    """True where a key may have weight. NaN counts as live, so that it reaches the output."""
    if mask.dtype == torch.bool:
        return mask
    bias = mask.float()
    return ~((bias == -math.inf) | (bias < bias.amax(-1, keepdim=True) - HIDING_GAP))


def summarize_mask(tiles: Tensor, key_mask: Tensor, mask: Tensor, rows: int, keys: int) -> None:
    """Lists the tiles of ``rows`` x ``keys`` that attention has to visit.

    Fills ``tiles`` and ``key_mask``. For each batch entry and row tile, with n key tiles, ``tiles``
    holds 2n + 3 integers:

    - the start and the stop of the first longest run of tiles that the mask leaves untouched;
    - n + 1 ranks: how many live tiles come before each tile;
    - the indices of the live tiles, in order, then those of the others.

    ``key_mask[b, j]`` tells whether any query of any head sees key j.
    """

    def any_in_tile(flags: Tensor) -> Tensor:
        flags = F.pad(flags.any(1), (0, -flags.shape[3] % keys, 0, -flags.shape[2] % rows))
        return flags.unflatten(2, (-1, keys)).unflatten(1, (-1, rows)).any(4).any(2)

    entries = live_entries(mask)
    live = any_in_tile(entries)
    touched = any_in_tile(~mask if mask.dtype == torch.bool else (mask != 0) | ~entries)
    stops = torch.arange(1, live.shape[-1] + 1, device=mask.device)
    run_length, last = (stops - (stops * touched).cummax(-1).values).max(-1, keepdim=True)
    ranks = F.pad(live.cumsum(-1), (1, 0))
    order = (~live).int().argsort(dim=-1, stable=True)
    tiles.copy_(torch.cat([last + 1 - run_length, last + 1, ranks, order], -1).flatten())
    key_mask.copy_(entries.any(2).any(1))


def visible_keys(inputs: DenseInputs, causal: bool, queries: slice) -> Tensor:
    """Which keys the given queries see, broadcastable to ``[batch, heads, queries, kv_len]``."""
    device = inputs.q.device
    keys = torch.arange(inputs.k.shape[2], device=device)
    visible = torch.ones_like(keys, dtype=torch.bool)[None, None, None]
    if causal:
        visible = visible & (keys <= torch.arange(inputs.q.shape[2], device=device)[queries, None])
    if inputs.bounds is not None:
        visible = visible & _within(inputs.bounds, queries, keys)
    if inputs.mask is not None:
        visible = visible & live_entries(query_rows(inputs.mask, queries))
    if inputs.blocks is not None:
        states = _blocks_by_query(inputs)[:, :, queries][..., keys // MASK_BLOCK]
        partial = states == PARTIAL_BLOCK
        if inputs.block_bounds is not None:
            partial = partial & _within(inputs.block_bounds, queries, keys)
        visible = visible & (partial | (states == FULL_BLOCK))
    return visible


def _within(bounds: Tensor, queries: slice, keys: Tensor) -> Tensor:
    first, end = query_rows(bounds[:, None], queries).split(1, -1)
    return (keys >= first) & (keys < end)


def _blocks_by_query(inputs: DenseInputs) -> Tensor:
    return inputs.blocks.repeat_interleave(MASK_BLOCK, 2)[:, :, : inputs.q.shape[2]]


def key_ranges(
    bounds: Tensor | None, q_len: int, kv_len: int, causal: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The keys ``first <= j < end`` that each query may see, as two ``[batch or 1, q_len]``."""
    queries = torch.arange(q_len, device=device)[None]
    first = torch.zeros_like(queries)
    end = (queries + 1).clamp_max(kv_len) if causal else first + kv_len
    if bounds is not None:
        first, end = first.maximum(bounds[..., 0]), end.minimum(bounds[..., 1])
    return first.clamp_max(kv_len), end.clamp_min(0)


def masked_tiles(inputs: DenseInputs, causal: bool, rows: int, tiling: Tiling) -> Tensor:
    """``[batch, heads, q_len, key tiles]``: where a kernel that takes ``rows`` queries masks."""
    q_len, kv_len, device = inputs.q.shape[2], inputs.k.shape[2], inputs.q.device
    tiles = torch.arange(ceil_div(kv_len, tiling.keys), device=device)
    bounds = inputs.bounds if inputs.blocks is None else inputs.block_bounds
    first, end = (x[..., None] for x in key_ranges(bounds, q_len, kv_len, causal, device))
    masked = (tiles * tiling.keys < first) | ((tiles + 1) * tiling.keys > end)
    if inputs.mask is not None and inputs.tiles is not None:
        runs = inputs.tiles.view(len(inputs.mask), -1, 2 * len(tiles) + 3)
        untouched = (tiles >= runs[..., :1]) & (tiles < runs[..., 1:2])
        if inputs.mask.shape[2] > 1:
            untouched = untouched.repeat_interleave(tiling.rows, 1)[:, :q_len]
        masked = masked | ~untouched
    masked = F.pad(masked, (0, 0, 0, -q_len % rows)).unflatten(1, (-1, rows)).any(2)
    masked = masked.repeat_interleave(rows, 1)[:, None, :q_len]
    if inputs.blocks is not None:
        states = _blocks_by_query(inputs)[..., tiles * tiling.keys // MASK_BLOCK]
        masked = masked & ((states != FULL_BLOCK) | ((tiles + 1) * tiling.keys > kv_len))
    return masked


def query_rows(tensor: Tensor, queries: slice) -> Tensor:
    return tensor if tensor.shape[2] == 1 else tensor[:, :, queries]


def used_keys(inputs: DenseInputs, causal: bool) -> Tensor:
    """The keys that count towards 8-bit scales, as ``[batch or 1, 1, kv_len, 1]``."""
    keys = torch.arange(inputs.k.shape[2], device=inputs.k.device)[None]
    used = keys < (inputs.q.shape[2] if causal else inputs.k.shape[2])
    if inputs.span is not None:
        used = used & (keys >= inputs.span[:, :1]) & (keys < inputs.span[:, 1:])
    if inputs.mask is not None:
        used = used & live_entries(inputs.mask).any(2).any(1)
    elif inputs.key_mask is not None:
        used = used & inputs.key_mask
    return used[:, None, :, None]
