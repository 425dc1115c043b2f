"""Builds, ahead of serving, every kernel that the paged ops can need."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fa_fused.common.checks import checked_integer
from fa_kernels.attention.backend import WarmUp
from fa_kernels.attention.backends import auto_order, backend_for
from fa_kernels.attention.schedule import ceil_div
from fa_kernels.runtime import builds as compiles
from fa_kernels.runtime import dry_run as rehearsal
from fa_kernels.runtime.running import run_on

Job = Callable[[], object]


class Warmup:
    """What `warmup` did, and what it missed."""

    def __init__(self, shapes: int, compiles_made: int) -> None:
        self.shapes = shapes  # distinct kinds of call
        self.compiles = compiles_made  # kernels and plans built, or loaded from a disk cache
        self._late_before = compiles.late_count()

    @property
    def late_compiles(self) -> int:
        """How many more this process has needed since. Each is also logged."""
        return compiles.late_count() - self._late_before

    def __repr__(self) -> str:
        counts = f"shapes={self.shapes}, compiles={self.compiles}"
        return f"Warmup({counts}, late_compiles={self.late_compiles})"


def warmup(
    step: Callable[[], object],
    *,
    max_batch: int,
    max_length: int,
    max_tokens: int | None = None,
    progress: bool = True,
) -> Warmup:
    """Prepares each `paged_attention` and `append_kv` in ``step`` for all sizes within the limits.

    ``step`` is called once, and may be of any size. Meanwhile no cache is read or written,
    and attention gives zeros. ``max_length`` is what a row
    of the block tables has room for. ``max_tokens`` is for calls with ``cu_seqlens_q``.
    """
    from tqdm.auto import tqdm

    if not callable(step):
        raise TypeError(f"step must be a function of no arguments, not a {type(step).__name__}")
    max_batch = checked_integer("max_batch", max_batch)
    max_length = checked_integer("max_length", max_length)
    max_tokens = None if max_tokens is None else checked_integer("max_tokens", max_tokens)
    built_before = compiles.built_count()
    with compiles.warming(), torch.no_grad():
        with rehearsal.rehearsing() as rehearsed:
            step()
        if not rehearsed.calls:
            raise ValueError(
                "step() called neither paged_attention nor append_kv. Does it replay a CUDA graph?"
            )
        jobs: list[Job] = []
        for call in filter(None, rehearsed.calls.values()):
            jobs += _attention_jobs(call, max_batch, max_length, max_tokens)
        for job in tqdm(jobs, "fa_fused warm-up", disable=not progress):
            job()
    return Warmup(len(rehearsed.calls), compiles.built_count() - built_before)


def _attention_jobs(
    seen: rehearsal.Attention, max_batch: int, max_length: int, max_tokens: int | None
) -> Iterator[Job]:
    call = seen.call
    assert call.paging is not None
    is_ragged = call.q_len is None
    if is_ragged and max_tokens is None:
        raise ValueError("step() passes cu_seqlens_q, so warmup() needs max_tokens")
    if seen.backend == "reference":
        return
    capacity = ceil_div(max_length, call.paging.page_size) * call.paging.page_size
    largest = call.resized(max_batch, max_tokens if is_ragged else max_batch, kv_len=capacity)
    # Other sizes may be given to another backend.
    names = [seen.backend]
    if is_ragged and seen.backend in auto_order(call):
        names = [name for name in auto_order(call) if not backend_for(name, call).unsupported(call)]
    elif backend_for(seen.backend, call).unsupported(largest):
        names.append("triton")
    for name in names:
        for run in backend_for(name, call).warm_ups(largest):
            yield functools.partial(_attend_to_nothing, name, seen, run)


def _attend_to_nothing(backend: str, seen: rehearsal.Attention, run: WarmUp) -> None:
    """The user's own caches give the right strides. Sequences of length 0 read none of them."""
    call, inputs = seen.call, seen.inputs
    assert call.paging is not None
    tokens, cu_seqlens = run.tokens or run.batch, inputs.cu_seqlens_q
    inputs = inputs._replace(
        q=_zeros_like(inputs.q, tokens),
        block_tables=inputs.block_tables.new_zeros(run.batch, run.width),
        seq_lens=inputs.seq_lens.new_zeros(run.batch),
        cu_seqlens_q=None if cu_seqlens is None else cu_seqlens.new_zeros(run.batch + 1),
    )
    call = call.resized(run.batch, tokens, kv_len=run.width * call.paging.page_size)
    wanted = backend_for(backend, call)
    with torch.cuda.device(inputs.q.device) if inputs.q.is_cuda else contextlib.nullcontext():
        # If it fails to build, then that is said now, and its stand-in is not what was asked for.
        run_on(backend, call, None, False, lambda on: on is wanted and run.run(call, inputs))


def _zeros_like(q: Tensor, tokens: int) -> Tensor:
    """With the strides and the alignment of ``q``, on which a kernel may be specialised."""
    shape, offset = (tokens, *q.shape[1:]), q.data_ptr() % 16 // q.element_size()
    extent = sum((size - 1) * stride for size, stride in zip(shape, q.stride(), strict=True)) + 1
    return q.new_zeros(offset + extent).as_strided(shape, q.stride(), offset)
