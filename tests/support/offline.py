"""Builds kernels for a GPU that is not here, exactly as a launch there would."""

import re
import subprocess
import tempfile
import types
from pathlib import Path
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from fa_kernels.runtime.cuda_launch import CudaLaunch, cubin
from fa_kernels.runtime.triton_launch import TritonLaunch


class _AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return f"absent sm{self.capability}"

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def kernels_of(plan):
    """Compiles each launch of the plan for its target."""
    built, capability = [], plan.target.capability
    for step, _ in plan.steps:
        if isinstance(step, TritonLaunch):
            with mock.patch.object(triton.runtime.driver, "_active", _AbsentGpu(capability)):
                built.append(step.compile())
        elif isinstance(step, CudaLaunch):
            asm = {"cubin": cubin(step.source, step.constants, capability)}
            metadata = types.SimpleNamespace(shared=step.shared_bytes)
            built.append(
                types.SimpleNamespace(name=Path(step.source).name, asm=asm, metadata=metadata)
            )
    return built


def cuobjdump(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        return subprocess.check_output([tool, flag, file.name], text=True)


def registers_and_spills(kernel):
    usage = re.search(r"REG:(\d+) STACK:(\d+)", cuobjdump(kernel, "-res-usage"))
    return int(usage[1]), int(usage[2])
