"""Builds Triton kernels for a GPU that is not here, exactly as a launch there would."""

import contextlib
import re
import subprocess
import tempfile
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import jit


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

    with (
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
