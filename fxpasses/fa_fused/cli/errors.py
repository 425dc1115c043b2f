"""A command's errors: one line, with the cause and what to do about it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import torch

# Dynamo quotes an op's own error far into its message.
_FAILED_OP = re.compile(r"failed to run FX node.*got \w+\((['\"])(.+?)\1\)", re.DOTALL)


class UsageError(Exception):
    pass


@contextlib.contextmanager
def failing_as(what: str, remedy: str = "") -> Iterator[None]:
    """Give a ``remedy`` only if it fits whatever may fail inside."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # transformers and torch raise many kinds
        inner = getattr(error, "inner_exception", error)  # Dynamo wraps a backend's error
        if isinstance(inner, torch.OutOfMemoryError):
            raise UsageError(
                f"{what}: out of memory. Try fewer --tokens, --batch or --layers."
            ) from error
        raise UsageError(f"{what}: {cause_of(inner)}. {remedy}".strip()) from error


def cause_of(error: BaseException) -> str:
    """Its first line, and the next if the first only leads up to it."""
    if found := _FAILED_OP.search(str(error)):
        return found[2].partition("\\n")[0].rstrip(".")
    first, *rest = [x.strip() for x in str(error).splitlines() if x.strip()] or [""]
    text = " ".join([first, *rest[: first.endswith(":")]]).rstrip(".")
    is_bare = not text or isinstance(error, LookupError | AttributeError | AssertionError)
    return f"{type(error).__name__} {text}".strip() if is_bare else text


def check_plot(path: Path | None) -> None:
    """Ahead of a long run, so that it does not fail at its end."""
    if path is None:
        return
    if path.exists() or not path.parent.is_dir():
        raise UsageError(f"cannot create {path}; name a new file in a folder")
    with failing_as("--plot needs matplotlib", "Install it, or leave --plot out."):
        from matplotlib.backend_bases import FigureCanvasBase
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise UsageError(f"{path} names no image format; end it in .png, .svg or .pdf")
