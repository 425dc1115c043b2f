"""Runs a routed call, and keeps it running if its kernel cannot be built."""

from __future__ import annotations

import functools
from collections.abc import Callable

from fa_kernels.backends import BACKENDS, AttentionBackend, backend_for
from fa_kernels.backends.reference import ReferenceBackend
from fa_kernels.call import AttentionCall
from fa_kernels.compiles import Result, first_that_builds


def run_on(
    backend: str,
    call: AttentionCall,
    emulate: str | None,
    strict: bool,
    run: Callable[[AttentionBackend], Result],
) -> Result:
    if emulate:
        return run(ReferenceBackend(imitates=backend))
    names = [backend]
    if backend != "reference":
        names += ["reference"] if BACKENDS["triton"].unsupported(call) else ["triton", "reference"]
    attempts = {name: functools.partial(run, backend_for(name, call)) for name in names}
    kind = call.is_decode, call.resized(None, None, q_len=None, kv_len=None)
    return first_that_builds("attention", kind, attempts, strict)
