"""Keeps track of the kernel variants that this process has built, and of those built too late."""

from __future__ import annotations

import contextlib
import contextvars
import logging
from collections.abc import Hashable, Iterator

_built: set[Hashable] = set()
_late: list[str] = []
_is_warm = False
_is_warming = contextvars.ContextVar("is_warming", default=False)


class BuildError(RuntimeError):
    """A CUDA kernel, or a library's, could not be built or loaded."""


def is_build_failure(error: Exception) -> bool:
    """Whether a kernel could not be compiled, or does not fit this GPU."""
    from triton.errors import TritonError

    return isinstance(error, BuildError | TritonError) or "PassManager::run failed" in str(error)


def note(name: str, variant: Hashable) -> None:
    """Call this whenever a kernel, or a library's plan, may have been built or loaded."""
    if (name, variant) in _built:
        return
    _built.add((name, variant))
    if _is_warm and not _is_warming.get():
        _late.append(name)
        logging.getLogger("fa_fused").warning(
            "fa_fused: %s was compiled after warmup(), for a call that it did not cover.", name
        )


def built_count() -> int:
    return len(_built)


def late_count() -> int:
    return len(_late)


@contextlib.contextmanager
def warming() -> Iterator[None]:
    """What is built after this block, and outside another one, is late."""
    global _is_warm
    token = _is_warming.set(True)
    try:
        yield
        _is_warm = True
    finally:
        _is_warming.reset(token)
