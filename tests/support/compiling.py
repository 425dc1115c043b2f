"""Runs programs through the passes.

On a GPU the rewritten graph is compiled and runs our kernels. On a CPU it is planned for sm90 and
interpreted: building C++ for each small program would take most of an hour. `test_backend.py`
and `test_models.py` take Inductor's whole path there too.
"""

import contextlib
from unittest import mock

import torch

import fa_fused
from fa_fused.common import torch_private

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PLAN = {} if DEVICE == "cuda" else {"target": "sm90"}


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def without_codegen():
    interpreted = torch_private.compile_without_codegen
    return mock.patch.object(torch_private, "compile_with_inductor", interpreted)


def codegen_only_on_gpu():
    return contextlib.nullcontext() if DEVICE == "cuda" else without_codegen()


def explain_on_cpu(fn, *args, **settings):
    with without_codegen():
        return fa_fused.explain(fn, **settings)(*args)


def explain(fn, *args, **settings):
    if DEVICE == "cuda":
        return fa_fused.explain(fn, **settings)(*args)
    return explain_on_cpu(fn, *args, **PLAN | settings)


def random_qkv(
    batch=2, heads=4, kv_heads=None, q_len=40, kv_len=None, dim=32, dtype=None, device=DEVICE
):
    kv_shape = (batch, kv_heads or heads, kv_len or q_len, dim)
    shapes = (batch, heads, q_len, dim), kv_shape, kv_shape
    return [torch.randn(shape).to(device, dtype or torch.bfloat16) for shape in shapes]
