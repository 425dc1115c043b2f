"""Builds kernels for a GPU that is not here, exactly as a launch there would."""

import contextlib
import re
import subprocess
import tempfile
import types
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from fa_kernels.runtime import cuda_launch, tensor_map
from fa_kernels.runtime import nvrtc as cuda_build


class _AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return f"absent sm{self.capability}"

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


@contextlib.contextmanager
def building_for(capability):
    """Inside, a launch compiles its kernel and runs nothing. Yields the list of those built."""
    built = []
    launch = jit.JITFunction.run

    def build(kernel, *args, warmup, **kwargs):
        built.append(launch(kernel, *args, warmup=True, **kwargs))

    def build_cuda(name, constants, blocks, threads, shared_bytes, overlaps):
        asm = {"cubin": cuda_build.cubin(name, constants, capability)}
        metadata = types.SimpleNamespace(shared=shared_bytes)
        built.append(types.SimpleNamespace(name=f"{name}.cu", asm=asm, metadata=metadata))
        return lambda packed: None

    with (
        mock.patch.object(cuda_launch, "_launcher", build_cuda),
        mock.patch.object(tensor_map, "_encoded", lambda *_: b""),
        mock.patch.object(triton.runtime.driver, "_active", _AbsentGpu(capability)),
        mock.patch.object(jit.JITFunction, "run", build),
    ):
        yield built


def cuobjdump(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        return subprocess.check_output([tool, flag, file.name], text=True)


def registers_and_spills(kernel):
    usage = re.search(r"REG:(\d+) STACK:(\d+)", cuobjdump(kernel, "-res-usage"))
    return int(usage[1]), int(usage[2])
