"""Keeps track of the kernel variants that this process has built, built late, or failed to."""

from __future__ import annotations

import contextlib
import contextvars
import json
from collections.abc import Hashable, Iterator, Sequence
from subprocess import CalledProcessError
from typing import NamedTuple

from fa_kernels.runtime.log import logger, warn_once

_BUILD_FAILURES = ("PassManager::run failed", "kernel image is invalid", "find C compiler")
_built: set[Hashable] = set()
_unbuildable: set[Hashable] = set()
_late: list[str] = []
_is_warm = False
_is_warming = contextvars.ContextVar("is_warming", default=False)
_is_strict = contextvars.ContextVar("is_strict", default=False)


class BuildError(RuntimeError):
    """A CUDA kernel, or a vendor's, could not be built or loaded."""


class Choice(NamedTuple):
    """The backend that was chosen for some steps of a plan, and the next one if it fails."""

    what: str
    kind: Hashable  # a failure rules the backend out for all calls of this kind
    backend: str
    spare: str | None = None


def choose(what: str, kind: Hashable, backends: Sequence[str], strict: bool) -> Choice:
    names = [name for name in backends if strict or (what, kind, name) not in _unbuildable]
    return Choice(what, kind, *names[:2])


def gives_up(choice: Choice | None, error: Exception) -> bool:
    """Rules the chosen backend out, with a warning, if it failed to build and has a spare."""
    if choice is None or choice.spare is None or not _is_build_failure(error):
        return False
    _unbuildable.add(choice[:3])
    instead = "slow reference" if choice.spare == "reference" else choice.spare
    problem = f"{type(error).__name__}: {error}"[:300]
    warn_once(
        f"a kernel failed to build, so this {choice.what} runs through the {instead} backend."
        f" {problem}"
    )
    return True


def _is_build_failure(error: Exception) -> bool:
    """Whether a kernel could not be compiled, does not fit this GPU, or Triton's cache failed."""
    from triton.errors import TritonError

    kinds = BuildError, TritonError, OSError, ImportError, json.JSONDecodeError, CalledProcessError
    return isinstance(error, kinds) or any(words in str(error) for words in _BUILD_FAILURES)


@contextlib.contextmanager
def strictly(strict: bool) -> Iterator[None]:
    token = _is_strict.set(strict)
    try:
        yield
    finally:
        _is_strict.reset(token)


def report_fault(message: str) -> None:
    """Warns of a fault that a build can get around, or inside `strictly` raises it."""
    if _is_strict.get():
        raise BuildError(f"fa_fused is strict, and {message}")
    warn_once(message)


def note(name: str, variant: Hashable) -> None:
    """Call this whenever a kernel, or a cuDNN graph, may have been built or loaded."""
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
