"""Runs a routed call, and keeps it running if its kernel cannot be built."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from typing import TypeVar

from fa_kernels.backends import BACKENDS, AttentionBackend, backend_for
from fa_kernels.backends.reference import ReferenceBackend
from fa_kernels.call import AttentionCall
from fa_kernels.compiles import is_build_failure

Result = TypeVar("Result")

_unbuildable: set[Hashable] = set()


def run_on(
    backend: str,
    call: AttentionCall,
    emulate: str | None,
    strict: bool,
    run: Callable[[AttentionBackend], Result],
) -> Result:
    if emulate:
        return run(ReferenceBackend(imitates=backend))
    if _unbuildable and _kind(backend, call) in _unbuildable:
        return run_on(_spare(backend, call), call, None, strict, run)
    try:
        return run(backend_for(backend, call))
    except Exception as error:
        if strict or backend == "reference" or not is_build_failure(error):
            raise
        _unbuildable.add(_kind(backend, call))
        spare = _spare(backend, call)
        logging.getLogger("fa_fused").warning(
            "fa_fused: a kernel failed to build, so this attention runs through the %s backend."
            " %s: %.300s",
            "slow reference" if spare == "reference" else spare,
            type(error).__name__,
            error,
        )
    return run_on(spare, call, None, strict, run)


def _spare(backend: str, call: AttentionCall) -> str:
    return "reference" if backend == "triton" or BACKENDS["triton"].unsupported(call) else "triton"


def _kind(backend: str, call: AttentionCall) -> Hashable:
    return backend, call.is_decode, call.resized(None, None, q_len=None, kv_len=None)
