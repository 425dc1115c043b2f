import logging
import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()

# Triton reads this when it is first imported. Without a GPU, kernels run under its interpreter.
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    from support.interpreter import correct_interpreter

    correct_interpreter()

# pytest gives a handler to each logger that does not propagate, which turns on torch's tracing.
logging.getLogger("torch.__trace").propagate = logging.getLogger("torch.__trace").disabled = True

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="the long mode of the property tests")
    parser.addoption("--seed", type=int, default=0, help="of the property tests")


def pytest_collection_modifyitems(items):
    has_fp8 = HAS_GPU and torch.cuda.get_device_capability() >= (8, 9)
    for item in items:
        if "gpu" in item.keywords and not has_fp8:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU with FP8 (sm89 or newer)"))
        if "hopper" in item.keywords and not (
            HAS_GPU and torch.cuda.get_device_capability()[0] == 9
        ):
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU (sm90)"))


@pytest.fixture
def interpreted_on_cpu():
    from support.compiling import codegen_only_on_gpu

    with codegen_only_on_gpu():
        yield


@pytest.fixture(autouse=True)
def _fresh_inference(monkeypatch):
    from fa_kernels.runtime import builds, execute, log

    for name in [name for name in os.environ if name.startswith("FA_FUSED_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(log, "_logged", set())
    monkeypatch.setattr(builds, "_is_warm", False)
    execute.plan_cache.cache_clear()
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    left = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    assert left == torch.float32, "this test has changed the default dtype for those after it"
