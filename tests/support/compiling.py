"""Runs programs through the passes.

On a GPU the rewritten graph is compiled and runs our kernels. On a CPU it is planned for sm90 and
interpreted: building C++ for each small program would take most of an hour. `test_backend.py`
and `test_models.py` take Inductor's whole path there too.
"""

import contextlib
from unittest import mock

import torch
from torch._inductor import compile_fx
from torch._inductor.fx_passes.post_grad import view_to_reshape

import fa_fused
from fa_fused import torch_private

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PLAN = {} if DEVICE == "cuda" else {"target": "sm90"}


def _interpret(module, inputs, **_):
    view_to_reshape(module)
    with torch._inductor.virtualized.V.set_fake_mode(compile_fx.fake_tensor_prop(module, inputs)):
        compile_fx._recursive_post_grad_passes(module, is_inference=True)
    module.recompile()

    def run(args):
        return module(*args)

    run._boxed_call = True
    return run


@contextlib.contextmanager
def without_codegen():
    def compile_and_interpret(module, inputs, patches):
        with (
            torch._inductor.config.patch(patches),
            torch._functorch.config.patch(enable_autograd_cache=False),
        ):
            return compile_fx.compile_fx(module, inputs, inner_compile=_interpret)

    with mock.patch.object(torch_private, "compile_with_inductor", compile_and_interpret):
        yield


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
