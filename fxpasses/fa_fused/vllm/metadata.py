"""Cuts vLLM's batch into at most two calls: its decodes, and its prompts."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)


class Part(NamedTuple):
    """Neighbouring requests. The tensors are as for `paged_attention`."""

    tokens: slice
    block_tables: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor | None


@dataclasses.dataclass
class Metadata(AttentionMetadata):
    parts: list[Part]


class MetadataBuilder(AttentionMetadataBuilder[Metadata]):
    """A batch of decodes gets views of vLLM's own buffers, which it refills before a replay."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # vLLM then puts decodes first, and those with draft tokens count as decodes.
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        batch = common_attn_metadata
        if batch.causal is not True:
            raise ValueError("fa_fused attends causally; pick another --attention-backend")
        edges = batch.query_start_loc_cpu.numpy()[: batch.num_reqs + 1]
        is_prompt = np.diff(edges) > self.reorder_batch_threshold
        decodes = int(is_prompt.argmax()) if is_prompt.any() else batch.num_reqs
        runs = (0, decodes), (decodes, batch.num_reqs)
        return Metadata([_part(batch, edges, *run) for run in runs if run[0] < run[1]])


def _part(batch: CommonAttentionMetadata, edges: np.ndarray, first: int, end: int) -> Part:
    """Of the requests ``first`` to ``end``. Those without tokens are vLLM's padding."""
    start, counts = int(edges[first]), np.diff(edges[first : end + 1])
    tables, lengths = batch.block_table_tensor[first:end], batch.seq_lens[first:end]
    # The padding is kept, as a replay of a CUDA graph may have real requests in its place.
    stop = int(edges[end]) if end < batch.num_reqs else max(batch.num_actual_tokens, start)
    is_one_each = counts.max() == 1 and (np.diff(counts) <= 0).all()
    if is_one_each and stop - start == end - first:
        return Part(slice(start, stop), tables, lengths, None)
    cu_seqlens = batch.query_start_loc[first : end + 1]
    return Part(slice(start, stop), tables, lengths, cu_seqlens - start if start else cu_seqlens)
