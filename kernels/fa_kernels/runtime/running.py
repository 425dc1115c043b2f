"""Runs a call, and keeps it running if its kernel cannot be built."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import Tensor

from fa_kernels.attention.backends import BACKENDS, AttentionBackend, backend_for
from fa_kernels.attention.reference.backend import ReferenceBackend
from fa_kernels.attention.spec import AttentionCall
from fa_kernels.attention.triton.backend import can_run_triton
from fa_kernels.runtime.builds import Result, first_that_builds
from fa_kernels.runtime.target import target_of


def run_on(
    backend: str,
    call: AttentionCall,
    emulate: str | None,
    strict: bool,
    run: Callable[[AttentionBackend], Result],
) -> Result:
    if backend != "reference" and (reason := call.beyond_limits()):
        raise ValueError(f"{reason}; with dynamic=False, such a call is left to stock Inductor")
    if emulate:
        return run(ReferenceBackend(imitates=backend))
    names = [backend]
    if backend != "reference":
        names += ["reference"] if BACKENDS["triton"].unsupported(call) else ["triton", "reference"]
    attempts = {name: functools.partial(run, backend_for(name, call)) for name in names}
    kind = call.is_decode, call.resized(None, None, q_len=None, kv_len=None)
    return first_that_builds("attention", kind, attempts, strict)


def by_triton_or_reference(
    what: str,
    like: Tensor,
    by_triton: Callable[[], None],
    by_reference: Callable[[], None],
    needs_fp8: bool,
    emulate: str | None = None,
    strict: bool = False,
) -> None:
    """For the small kernels around attention, which only Triton has."""
    if like.numel() == 0:
        return
    attempts = {"triton": by_triton, "reference": by_reference}
    target = None if emulate else target_of(like.device)
    if not (target and can_run_triton(target) and (target.has_fp8 or not needs_fp8)):
        del attempts["triton"]
    first_that_builds(what, (what, needs_fp8, like.dtype, like.shape[-1]), attempts, strict)
