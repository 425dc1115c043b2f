import subprocess
import sys

IMPORT = """
import sys, torch
for extra in ("transformers", "torchao", "flashinfer", "cudnn", "matplotlib"):
    sys.modules[extra] = None
def fail():
    raise AssertionError("CUDA was started")
torch.cuda._lazy_init = fail
import torch._inductor.codegen.custom_extern_kernel_codegen as registry
import fa_fused
fa_fused.backend(), fa_fused.FusionPass()
assert not [name for name in registry.CUSTOM_EXTERN_KERNEL_CODEGEN if "fa_fused" in name]
assert not torch.cuda.is_initialized()
try:
    fa_fused.hf
except ImportError as error:
    print(error)
"""


def test_it_needs_no_extra_patches_nothing_and_does_not_start_cuda():
    result = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "the hf extra" in result.stdout
