"""Launches a CUDA kernel on torch's current device and stream.

``name``.cu defines ``name_kernel``, whose one argument is a ``struct Params``. The struct is read
from the source, so the two sides cannot disagree on its layout.
"""

from __future__ import annotations

import ctypes
import functools
import re
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fa_kernels.runtime import builds as compiles
from fa_kernels.runtime import replay, tensor_map
from fa_kernels.runtime.builds import BuildError
from fa_kernels.runtime.context import enter_context
from fa_kernels.runtime.nvrtc import Constants, cubin, sources

_FORMATS = {"int": "i", "i64": "q", "float": "f", "TensorMap": f"{tensor_map.SIZE}s"}
_DEFAULT_SHARED_LIMIT = 48 << 10
# After one of these, from a bad address to a failed assertion, every driver call returns it.
_KERNEL_FAULTS = (700, 702, 710, *range(714, 720))


def launch(
    name: str,
    constants: Constants,
    blocks: int,
    threads: int,
    shared_bytes: int = 0,
    overlaps: bool = False,
    **params: Any,
) -> None:
    """A pointer is a tensor or None, and an array a tuple.

    ``overlaps``: the kernel calls ``wait_for_earlier_kernels``, and so may be started early.
    """
    fields, layout = _layout(name)
    assert params.keys() == fields.keys(), params.keys() ^ fields.keys()
    arguments: list[Any] = []
    for field, is_array in fields.items():
        arguments += params[field] if is_array else [params[field]]
    encoders = {}
    for index, argument in enumerate(arguments):
        if isinstance(argument, tensor_map.TensorMap):
            arguments[index], encoders[index] = argument.tensor, argument.encoder()
        elif argument is None:
            arguments[index] = 0
    enqueue = _launcher(name, constants, blocks, threads, shared_bytes, overlaps)

    def run(*values: Any) -> None:
        if encoders:
            values = tuple(encoders[i](v) if i in encoders else v for i, v in enumerate(values))
        enqueue(layout.pack(*values))

    run(*[a.data_ptr() if isinstance(a, Tensor) else a for a in arguments])
    replay.note_launch(run, arguments)


@functools.cache
def _layout(name: str) -> tuple[dict[str, bool], struct.Struct]:
    """Each field, with whether it is an array, and the struct's binary format."""
    body = re.findall(r"struct Params \{(.*?)\n\};", sources()[f"{name}.cu"], re.S)[0]
    fields, codes = {}, ""
    for kind, declarators in re.findall(r"^\s*(?:const )?(\w+\*?) ([^;/]+);", body, re.M):
        for field, count in re.findall(r"(\w+)(?:\[(\d+)\])?", declarators):
            fields[field] = bool(count)
            codes += count + ("P" if kind.endswith("*") else _FORMATS[kind])
    return fields, struct.Struct(codes + "64x")  # covers any padding at its end


def _launcher(
    name: str, constants: Constants, blocks: int, threads: int, shared_bytes: int, overlaps: bool
) -> Callable[[bytes], None]:
    import triton
    from cuda.bindings import driver

    current_stream = triton.runtime.driver.active.get_current_stream  # it makes no Stream object
    device = torch.cuda.current_device()
    function = _function(name, tuple(constants.items()), device, shared_bytes)
    pointers = ctypes.c_char_p * 1

    configs: dict[int, Any] = {}  # by stream

    def configured(stream: int) -> Any:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.blockDimX, config.sharedMemBytes = blocks, threads, shared_bytes
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.hStream = stream
        if overlaps and torch.cuda.get_device_capability(device)[0] >= 9:
            early = driver.CUlaunchAttribute()
            early.id = (
                driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        return configs.setdefault(stream, config)

    def enqueue(packed: bytes) -> None:
        params = pointers(packed)
        stream = current_stream(device)
        config = configs.get(stream) or configured(stream)
        (status,) = driver.cuLaunchKernelEx(config, function, ctypes.addressof(params), 0)
        if status == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT:
            enter_context()
            (status,) = driver.cuLaunchKernelEx(config, function, ctypes.addressof(params), 0)
        if status:
            raise RuntimeError(f"launching {name}_kernel failed: {status.name}")

    return enqueue


@functools.cache
def _function(
    name: str, constants: tuple[tuple[str, Any], ...], device: int, shared_bytes: int
) -> Any:
    from cuda.bindings import driver

    major, minor = torch.cuda.get_device_capability(device)
    built = cubin(name, dict(constants), major * 10 + minor)
    enter_context()
    module = _checked(driver.cuModuleLoadData(built))
    function = _checked(driver.cuModuleGetFunction(module, f"{name}_kernel".encode()))
    if shared_bytes > _DEFAULT_SHARED_LIMIT:
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
    compiles.note(f"{name}_kernel", (constants, device))
    return function


def _checked(results: tuple[Any, ...]) -> Any:
    if results[0].value in _KERNEL_FAULTS:
        raise RuntimeError(f"an earlier kernel has failed on this GPU: {results[0].name}")
    if results[0]:
        raise BuildError(f"the CUDA driver could not load a kernel: {results[0].name}")
    return results[-1]
