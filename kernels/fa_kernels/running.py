"""Runs a routed call, and keeps it running if its kernel cannot be built."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Hashable

from fa_kernels.backends import BACKENDS, AttentionBackend
from fa_kernels.backends.triton import is_build_failure
from fa_kernels.call import AttentionCall, AttentionOutputs

_unbuildable: set[Hashable] = set()


def run_on(
    backend: str,
    call: AttentionCall,
    emulate: str | None,
    strict: bool,
    run: Callable[[AttentionBackend], AttentionOutputs],
) -> AttentionOutputs:
    if emulate or (_unbuildable and _kind(backend, call) in _unbuildable):
        backend = "reference"
    try:
        return run(BACKENDS[backend])
    except Exception as error:
        if strict or backend == "reference" or not is_build_failure(error):
            raise
        _unbuildable.add(_kind(backend, call))
        logging.getLogger("fa_fused").warning(
            "fa_fused: a kernel failed to build, so this attention runs through the slow reference"
            " backend. %s: %.300s",
            type(error).__name__,
            error,
        )
        return run(BACKENDS["reference"])


def _kind(backend: str, call: AttentionCall) -> Hashable:
    paging = call.paging and dataclasses.replace(call.paging, tokens=None)
    sizeless = dataclasses.replace(call, batch=None, q_len=None, kv_len=None, paging=paging)
    return backend, call.is_decode, sizeless
