"""Launches CUDA kernels, with PDL (programmatic dependent launch) where the GPU has it.

``name``.cu defines ``name_kernel``, whose one argument is a ``struct Params``. Its fields are read
from the source, and the build asserts that the compiler lays them out as we do.
"""

from __future__ import annotations

import ctypes
import functools
import re
import struct
from pathlib import PurePath
from typing import Any, NamedTuple

import torch

from fa_kernels.runtime import builds, nvrtc, tensor_map
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.context import with_context
from fa_kernels.runtime.plan import Plan, Run

_FORMATS = {"int": "i", "i64": "q", "float": "f", "TensorMap": f"{tensor_map.SIZE}s"}
# After one of these, from a bad address to a failed assertion, every driver call returns it.
_KERNEL_FAULTS = (700, 702, 710, *range(714, 720))


class CudaLaunch(NamedTuple):
    source: str  # its path in this package
    constants: nvrtc.Constants
    blocks: int
    threads: int
    shared_bytes: int
    cluster: int  # blocks that share their memory
    pdl: bool  # whether it may start while the kernel before it ends
    params: dict[str, Any]  # a pointer is a buffer or None, and an array a sequence

    def build(self) -> Run:
        from cuda.bindings import driver

        fields, layout, _ = _params_layout(self.source)
        assert self.params.keys() == fields.keys(), self.params.keys() ^ fields.keys()
        template: list[Any] = []
        for field, is_array in fields.items():
            given = self.params[field]
            template += [x or 0 for x in (given if is_array else [given])]
        pointers = [(i, x.slot) for i, x in enumerate(template) if type(x) is Buffer]
        maps = [(i, x) for i, x in enumerate(template) if type(x) is tensor_map.TensorMap]
        constants, device = tuple(self.constants.items()), torch.cuda.current_device()
        function, attributes = _function(self.source, constants, device, self.shared_bytes)
        attributes = attributes if self.pdl else []
        if self.cluster > 1:
            attributes = [*attributes, _cluster_attribute(self.cluster)]
        one_pointer = ctypes.c_char_p * 1

        @functools.cache
        def config_for(stream: int) -> Any:
            config = driver.CUlaunchConfig()
            config.gridDimX, config.blockDimX, config.hStream = self.blocks, self.threads, stream
            config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
            config.sharedMemBytes = self.shared_bytes
            config.attrs, config.numAttrs = attributes, len(attributes)
            return config

        def run(slots: list[Any], stream: int) -> None:
            values = template.copy()
            for index, slot in pointers:
                values[index] = slots[slot].data_ptr()
            for index, tiled in maps:
                values[index] = tiled.encoded(slots[tiled.buffer.slot].data_ptr())
            params = one_pointer(layout.pack(*values))
            arguments = config_for(stream), function, ctypes.addressof(params), 0
            if status := with_context(driver.cuLaunchKernelEx, *arguments)[0]:
                raise RuntimeError(f"launching {self.source} failed: {status.name}")

        return run


def launch(
    plan: Plan,
    source: str,
    constants: nvrtc.Constants,
    blocks: int,
    threads: int,
    shared_bytes: int = 0,
    cluster: int = 1,
    pdl: bool = True,
    **params: Any,
) -> None:
    plan.add(CudaLaunch(source, constants, blocks, threads, shared_bytes, cluster, pdl, params))


def cubin(source: str, constants: nvrtc.Constants, capability: int) -> bytes:
    return nvrtc.cubin(source, constants, capability, _params_layout(source)[2])


@functools.cache
def _params_layout(source: str) -> tuple[dict[str, bool], struct.Struct, str]:
    """Each field, with whether it is an array; the binary format; and the C++ that checks it."""
    body = re.findall(r"struct Params \{(.*?)\n\};", nvrtc.read(source), re.S)[0]
    fields, codes, checks = {}, "", []
    for kind, declarators in re.findall(r"^\s*(?:const )?(\w+\*?) ([^;/]+);", body, re.M):
        for field, count in re.findall(r"(\w+)(?:\[(\d+)\])?", declarators):
            code = int(count or 1) * ("P" if kind.endswith("*") else _FORMATS[kind])
            fields[field], codes = bool(count), codes + code
            checks.append(f"END_OF({field}) == {struct.calcsize(codes)}")
    checks.append(f"sizeof(Params) - {struct.calcsize(codes)} < alignof(Params)")
    # NVRTC has no offsetof, and this is how its front end spells it.
    lines = ["#define END_OF(f) (__INTADDR__(&((Params*)0)->f) + sizeof(Params::f))"]
    lines += [f'static_assert({check}, "the host packs Params otherwise");' for check in checks]
    return fields, struct.Struct(codes + "64x"), "\n".join(lines)  # 64 covers the padding


@functools.cache
def _function(
    source: str, constants: tuple[tuple[str, Any], ...], device: int, shared_bytes: int
) -> tuple[Any, list[Any]]:
    """The loaded kernel, and the attributes to launch it with."""
    from cuda.bindings import driver

    major, minor = torch.cuda.get_device_capability(device)
    built, name = cubin(source, dict(constants), major * 10 + minor), PurePath(source).stem
    module = _checked(with_context(driver.cuModuleLoadData, built))
    function = _checked(driver.cuModuleGetFunction(module, f"{name}_kernel".encode()))
    if shared_bytes:  # the default limit of 48 KB also counts what the kernel declares
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
    builds.note(f"{name}_kernel", (constants, device))
    pdl = driver.CUlaunchAttribute()
    pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    pdl.value.programmaticStreamSerializationAllowed = 1
    return function, [pdl] if major >= 9 else []


def _cluster_attribute(blocks: int) -> Any:
    from cuda.bindings import driver

    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size = attribute.value.clusterDim
    size.x, size.y, size.z = blocks, 1, 1
    return attribute


def _checked(results: tuple[Any, ...]) -> Any:
    if results[0].value in _KERNEL_FAULTS:
        raise RuntimeError(f"an earlier kernel has failed on this GPU: {results[0].name}")
    if results[0]:
        raise builds.BuildError(f"the CUDA driver could not load a kernel: {results[0].name}")
    return results[-1]
