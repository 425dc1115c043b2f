"""The paged cache in plain PyTorch. It reads lengths on the host, so no CUDA graph can hold it."""

from __future__ import annotations

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fa_kernels.attention.numerics import has_half_scores
from fa_kernels.attention.reference.dense import (
    coded_weights,
    grouped_matmul,
    half_sums,
    rounded,
    row_scales,
)
from fa_kernels.attention.schedule import CUDA_KEYS
from fa_kernels.attention.spec import AttentionSpec, PagedInputs
from fa_kernels.quant.reference import cast_without_overflow, saturating_cast

_QUERIES_AT_ONCE = 256


def _by_head(scale: Tensor | None) -> Tensor | float:
    """Broadcasts against ``[..., heads, *, dim]``."""
    return 1.0 if scale is None else scale.float().reshape(-1, 1, 1)


def paged_attention(
    spec: AttentionSpec, inputs: PagedInputs, like_cuda: bool
) -> tuple[Tensor, Tensor]:
    """The output and its log-sum-exp."""
    tokens = inputs.q.shape[0]
    q = inputs.q.transpose(0, 1).float()
    if spec.quantizes_query and inputs.q_scale is None:
        q = rounded(q, (-1,), spec.query_dtype)
    elif spec.quantizes_query:
        q_scale = _by_head(inputs.q_scale)
        q = saturating_cast(q / q_scale, spec.query_dtype).float() * q_scale

    edges = list(range(tokens + 1))
    if inputs.cu_seqlens_q is not None:
        edges = [0, *inputs.cu_seqlens_q[1:].clamp(0, tokens).tolist()]
    lengths = inputs.seq_lens.clamp(0, spec.kv.length).tolist()
    out = inputs.q.new_zeros((tokens, spec.heads, spec.value_dim))
    lse = q.new_full((tokens, spec.heads), -math.inf)
    for sequence, (begin, end) in enumerate(itertools.pairwise(edges)):
        for start in range(begin, end, _QUERIES_AT_ONCE):
            stop = min(start + _QUERIES_AT_ONCE, end)
            positions = range(lengths[sequence] - end + start, lengths[sequence] - end + stop)
            rows, sums = _attend(spec, inputs, q[:, start:stop], sequence, positions, like_cuda)
            out[start:stop] = cast_without_overflow(rows.transpose(0, 1), out.dtype)
            lse[start:stop] = sums.T
    return out, lse


def _attend(
    spec: AttentionSpec,
    inputs: PagedInputs,
    q: Tensor,
    sequence: int,
    positions: range,
    like_cuda: bool,
) -> tuple[Tensor, Tensor]:
    """For the queries at these positions of one sequence. Heads come first in both results."""
    page_size, window, softcap = spec.kv.page_size, spec.mask.window, spec.softcap
    first = max(0, positions.start - window + 1) if window else 0
    keys = torch.arange(first, max(first, positions.stop), device=q.device)
    pages = inputs.block_tables[sequence, keys // page_size].long()
    exists = (pages >= 0) & (pages < inputs.k_cache.shape[0])
    keys, pages = keys[exists], pages[exists]
    k, v = (
        cache[pages, :, keys % page_size].float().transpose(0, 1)
        for cache in (inputs.k_cache, inputs.v_cache)
    )
    sinks = q.new_zeros((*q.shape[:2], 1))
    sinks += -math.inf if inputs.sinks is None else _by_head(inputs.sinks)
    if len(keys) == 0:
        return q.new_zeros((*q.shape[:2], spec.value_dim)), sinks[..., 0]

    k_scale, v = _by_head(inputs.k_scale), v * _by_head(inputs.v_scale)
    if like_cuda and has_half_scores(spec):
        q_scale = row_scales(q) if inputs.q_scale is None else _by_head(inputs.q_scale)
        headroom = ((q / q_scale).abs().sum(-1, True) / 128).clamp_min(1).log2().ceil().exp2()
        scores = half_sums((q / q_scale)[None], k[None], headroom)[0] * q_scale
        logits = (scores.reshape(len(k), -1, len(keys)) * k_scale).view_as(scores) * spec.scale
    else:
        logits = grouped_matmul(q[None], (k * k_scale).mT[None])[0] * spec.scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    distance = torch.arange(positions.start, positions.stop, device=q.device)[:, None] - keys
    logits = logits.where((distance >= 0) & (distance < (window or math.inf)), -math.inf)
    logits = torch.cat([logits, sinks], -1)
    weights = logits.softmax(-1).where(logits.amax(-1, keepdim=True) != -math.inf, 0)
    weights, sunk = weights[..., :-1], weights[..., -1:]
    if like_cuda:
        weights = coded_weights(F.pad(weights, (first % CUDA_KEYS, 0)), CUDA_KEYS)
        weights = weights[..., first % CUDA_KEYS :]
        weights = weights / (weights.sum(-1, keepdim=True) + sunk).clamp_min(2.0**-126)
    return grouped_matmul(weights[None], v[None])[0], logits.logsumexp(-1)
