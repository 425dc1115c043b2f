"""Picks Triton or `reference` for the work on a cache, and adds it to a plan."""

from __future__ import annotations

from fa_kernels.kv_cache.reference.fp8_cache import set_centres, unpack_into
from fa_kernels.kv_cache.reference.write import write_heads
from fa_kernels.kv_cache.spec import Tables, Write
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.target import portable_backends


def plan_writes(
    plan: Plan,
    q: Write | None,
    k: Write,
    v: Write | None,
    slots: Buffer | None,
    tables: Tables | None = None,
    emulate: str | None = None,
) -> None:
    if k.x.numel() == 0:
        return
    backends = portable_backends(None if emulate else plan.target, k.out.dtype.itemsize == 1)
    kind = k.x.dtype, k.out.dtype, k.x.shape[3]
    if plan.choose("RoPE" if tables else "cache write", kind, backends) == "reference":
        return plan.call(write_heads, q, k, v, slots, tables)
    from fa_kernels.kv_cache.triton import write

    write.write_heads(plan, q, k, v, slots, tables)


def plan_centres(plan: Plan, k: Buffer, centre: Buffer, position: Buffer | None) -> None:
    if k.numel() == 0:
        return
    kind = k.dtype, k.shape[3]
    if plan.choose("cache centring", kind, portable_backends(plan.target)) == "reference":
        return plan.call(set_centres, k, centre, position)
    from fa_kernels.kv_cache.triton import centres

    centres.set_centres(plan, k, centre, position)


def plan_unpack(
    plan: Plan, out: Buffer, codes: Buffer, scales: Buffer, centre: Buffer | None
) -> None:
    backends = portable_backends(plan.target if out.numel() else None, needs_fp8=True)
    if plan.choose("cache unpacking", (out.dtype, out.shape[3]), backends) == "reference":
        return plan.call(unpack_into, out, codes, scales, centre)
    from fa_kernels.kv_cache.triton.fp8_cache import unpack

    unpack(plan, out, codes, scales, centre)
