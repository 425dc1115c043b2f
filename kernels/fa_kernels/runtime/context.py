"""Gives the calling thread a CUDA context.

A thread has none until its first call into the CUDA runtime, and torch's allocator makes no such
call when it reuses memory. The driver API, which encodes TMA descriptors and launches kernels for
us and for Triton, fails without one.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

_INVALID_CONTEXT = 201


class _Thread(threading.local):
    has_context = False


this_thread = _Thread()


def enter_context() -> None:
    """Makes the current device's context this thread's. A stream may be capturing meanwhile."""
    torch.cuda.set_device(torch.cuda.current_device())
    this_thread.has_context = True


def with_context(driver_function: Callable[..., Any], *args: Any) -> Any:
    """Calls it a second time if the thread turns out to have lost its context."""
    results = driver_function(*args)
    if results[0] == _INVALID_CONTEXT:
        enter_context()
        return driver_function(*args)
    return results
