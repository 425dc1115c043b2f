"""Builds a ``.cu`` file with NVRTC, through a disk cache.

A cache entry is a cubin behind its own SHA-256, and appears by an atomic rename. So processes
may share the folder, and a damaged entry is simply built again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import os
import re
import struct
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fa_kernels.runtime.builds import BuildError, report_fault

Constants = Mapping[str, bool | int | float | torch.dtype]

_TYPES = {
    torch.float32: "float",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int8: "s8",
}
_DIGEST_BYTES = 32


@functools.cache
def missing_compiler() -> str | None:
    """Why NVRTC cannot be used, or None if it can. Starts no CUDA context."""
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:  # a broken install fails in many ways
        return f"NVRTC cannot be loaded through cuda-bindings ({type(error).__name__})"
    return None


@functools.cache
def read(source: str) -> str:
    """``source`` is a path in this package, as in the kernels' own ``#include`` lines."""
    return (Path(__file__).parents[1] / source).read_text()


def _included_by(text: str) -> dict[str, str]:
    """The files that ``text`` includes, directly or not."""
    found: dict[str, str] = {}
    for source in re.findall(r'^#include "(.+)"', text, re.M):
        found |= {source: read(source)} | _included_by(read(source))
    return found


def cubin(source: str, constants: Constants, capability: int, checks: str = "") -> bytes:
    """Builds ``source`` with ``constants`` declared ahead of it, and ``checks`` after it."""
    from cuda.bindings import nvrtc

    lines = ['#include "common/cuda/types.cuh"', *map(_declaration, constants.items())]
    program = "\n".join([*lines, f'#include "{source}"', checks])
    architecture = "sm_90a" if capability == 90 else f"sm_{capability}"
    key = repr((program, architecture, _included_by(program), nvrtc.nvrtcVersion()[1:]))
    digest = hashlib.sha256(key.encode()).hexdigest()[:32]
    path = cache_folder() / f"{Path(source).stem}-{digest}.bin"
    entry = None
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return entry[_DIGEST_BYTES:]
    built = _compile(source, program, architecture)
    if _store(path, hashlib.sha256(built).digest() + built) and entry is not None:
        report_fault(f"{path.parent} held damaged kernels, which have been built again.")
    return built


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fa_fused")


def _declaration(constant: tuple[str, Any]) -> str:
    name, value = constant
    if isinstance(value, torch.dtype):
        return f"using {name} = {_TYPES[value]};"
    if isinstance(value, float):
        largest = torch.finfo(torch.float32).max
        (single,) = struct.unpack("f", struct.pack("f", min(abs(value), largest)))
        return f"constexpr float {name} = {math.copysign(single, value).hex()}f;"
    return f"constexpr {type(value).__name__} {name} = {str(value).lower()};"


def _compile(source: str, text: str, architecture: str) -> bytes:
    from cuda.bindings import nvrtc

    headers = _included_by(text)
    names, texts = [list(map(str.encode, each)) for each in (headers, headers.values())]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"main.cu", len(names), texts, names)
    try:
        options = [
            f"--gpu-architecture={architecture}".encode(),
            b"--std=c++20",
            b"-default-device",
        ]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
            nvrtc.nvrtcGetProgramLog(program, log)
            raise BuildError(f"NVRTC failed on {source}: {log.decode(errors='replace')}")
        built = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
        nvrtc.nvrtcGetCUBIN(program, built)
        return built
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _store(path: Path, entry: bytes) -> bool:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(entry)
            draft.replace(path)
    except OSError as error:
        report_fault(
            f"cannot write to {path.parent} ({error.strerror}), so CUDA kernels are built anew in"
            " each process. Set XDG_CACHE_HOME to a writable folder."
        )
        return False
    return True
