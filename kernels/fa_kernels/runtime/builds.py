"""Keeps track of the kernel variants that this process has built, built late, or failed to."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import json
from collections.abc import Callable, Hashable, Iterator, Mapping
from subprocess import CalledProcessError
from typing import TypeVar

from fa_kernels.runtime.log import logger, warn_once

Result = TypeVar("Result")

_BUILD_FAILURES = ("PassManager::run failed", "kernel image is invalid", "find C compiler")
_built: set[Hashable] = set()
_unbuildable: set[Hashable] = set()
_late: list[str] = []
_is_warm = False
_is_warming = contextvars.ContextVar("is_warming", default=False)
_is_strict = contextvars.ContextVar("is_strict", default=False)


class BuildError(RuntimeError):
    """A CUDA kernel, or a library's, could not be built or loaded."""


def is_build_failure(error: Exception) -> bool:
    """Whether a kernel could not be compiled, does not fit this GPU, or Triton's cache failed."""
    from triton.errors import TritonError

    kinds = BuildError, TritonError, OSError, ImportError, json.JSONDecodeError, CalledProcessError
    return isinstance(error, kinds) or any(words in str(error) for words in _BUILD_FAILURES)


def first_that_builds(
    what: str, kind: Hashable, attempts: Mapping[str, Callable[[], Result]], strict: bool
) -> Result:
    """Runs the first backend whose kernels for this ``kind`` of call build, and warns of others."""
    names = [name for name in attempts if not _unbuildable or (name, kind) not in _unbuildable]
    for name, spare in itertools.pairwise(names):
        token = _is_strict.set(strict)
        try:
            return attempts[name]()
        except Exception as error:
            if strict or not is_build_failure(error):
                raise
            _unbuildable.add((name, kind))
            instead = "slow reference" if spare == "reference" else spare
            problem = f"{type(error).__name__}: {error}"[:300]
            warn_once(
                f"a kernel failed to build, so this {what} runs through the {instead} backend."
                f" {problem}"
            )
        finally:
            _is_strict.reset(token)
    return attempts[names[-1]]()


def report_fault(message: str) -> None:
    """For a fault that a build has got around."""
    if _is_strict.get():
        raise BuildError(f"fa_fused is strict, and {message}")
    warn_once(message)


def note(name: str, variant: Hashable) -> None:
    """Call this whenever a kernel, or a library's plan, may have been built or loaded."""
    if (name, variant) in _built:
        return
    _built.add((name, variant))
    if _is_warm and not _is_warming.get():
        _late.append(name)
        logger.warning(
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
