"""Builds, ahead of serving, every kernel that the paged ops can need."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fa_fused.common.checks import checked_integer
from fa_kernels.attention.backend import with_tokens
from fa_kernels.attention.dispatch import plan_scheduled
from fa_kernels.attention.schedule import Schedule
from fa_kernels.attention.selection import Route, auto_order, backend_for
from fa_kernels.attention.spec import PagedInputs
from fa_kernels.common.layout import ceil_div
from fa_kernels.runtime import builds
from fa_kernels.runtime.dry_run import dry_run
from fa_kernels.runtime.execute import execute

Job = Callable[[], object]


class Warmup:
    """What `warmup` did, and what it missed."""

    def __init__(self, shapes: int, compiles_made: int) -> None:
        self.shapes = shapes  # distinct kinds of call
        self.compiles = compiles_made  # kernels and plans built, or loaded from a disk cache
        self._late_before = builds.late_count()

    @property
    def late_compiles(self) -> int:
        """How many more this process has needed since. Each is also logged."""
        return builds.late_count() - self._late_before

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
    built_before = builds.built_count()
    with builds.warming(), torch.no_grad():
        with dry_run() as calls:
            step()
        if not calls:
            raise ValueError(
                "step() called neither paged_attention nor append_kv. Does it replay a CUDA graph?"
            )
        jobs: list[Job] = []
        for route, inputs in filter(None, calls.values()):
            jobs += _attention_jobs(route, inputs, max_batch, max_length, max_tokens)
        for job in tqdm(jobs, "fa_fused warm-up", disable=not progress):
            job()
    return Warmup(len(calls), builds.built_count() - built_before)


def _attention_jobs(
    route: Route, inputs: PagedInputs, max_batch: int, max_length: int, max_tokens: int | None
) -> Iterator[Job]:
    backend, spec = route[:2]
    if spec.is_ragged and max_tokens is None:
        raise ValueError("step() passes cu_seqlens_q, so warmup() needs max_tokens")
    if backend is None or backend == "reference":
        return
    capacity = ceil_div(max_length, spec.kv.page_size) * spec.kv.page_size
    largest = with_tokens(spec, max_batch, max_tokens or 1, capacity)
    # At other sizes, `auto` may pick another backend, or take over from one that cannot serve.
    names = [backend]
    if backend_for(backend, spec).unsupported(largest) or (
        spec.is_ragged and backend in auto_order(spec)
    ):
        names += [n for n in auto_order(spec) if not backend_for(n, spec).unsupported(spec)]
    for name in dict.fromkeys(names):
        for small, schedule in backend_for(name, spec).warm_ups(largest):
            yield functools.partial(_attend_to_nothing, Route(name, small), schedule, inputs)


def _attend_to_nothing(route: Route, schedule: Schedule | None, inputs: PagedInputs) -> None:
    """The user's own caches give the right strides. Sequences of length 0 read none of them."""
    spec, cu_seqlens = route.spec, inputs.cu_seqlens_q
    inputs = inputs._replace(
        q=_zeros_like(inputs.q, spec.tokens),
        block_tables=inputs.block_tables.new_zeros(spec.batch, spec.kv.length // spec.kv.page_size),
        seq_lens=inputs.seq_lens.new_zeros(spec.batch),
        cu_seqlens_q=None if cu_seqlens is None else cu_seqlens.new_zeros(spec.batch + 1),
    )
    execute(plan_scheduled, *inputs, route=route, schedule=schedule)


def _zeros_like(q: Tensor, tokens: int) -> Tensor:
    """With the strides and the alignment of ``q``, on which a kernel may be specialised."""
    shape, offset = (tokens, *q.shape[1:]), q.data_ptr() % 16 // q.element_size()
    extent = sum((size - 1) * stride for size, stride in zip(shape, q.stride(), strict=True)) + 1
    return q.new_zeros(offset + extent).as_strided(shape, q.stride(), offset)
