"""Generated programs give what eager gives: their results, and their changes to inputs."""

import contextlib
import logging

import hypothesis
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import fa_fused
from support.compiling import DEVICE, PLAN, without_codegen
from support.generated import Program
from support.properties import for_examples

# The worst row's relative error. One wrong key among twenty gives about 0.2.
MODEL_DTYPE, EIGHT_BITS = 0.06, 0.3
BY_CODES = {torch.float8_e4m3fn: 0.07, torch.float8_e5m2: 0.15}


def assert_rows_close(ours, eager, limit):
    """Where eager has NaN, from an empty row of written-out attention, we may have zeros."""
    ours, eager = (torch.atleast_1d(torch.as_tensor(x)).double().cpu() for x in (ours, eager))
    is_defined = eager.isfinite().all(-1)
    if is_defined.any():
        errors, norms = (x.norm(dim=-1)[is_defined] for x in (ours - eager, eager))
        assert (errors <= limit * (norms + 0.25 * norms.mean()) + 1e-6).all(), (
            errors / norms
        ).max()


def assert_same_layout(ours, eager):
    assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype)


def assert_alike(ours, eager, limit):
    if not isinstance(eager, tuple):
        assert_same_layout(ours, eager)
        assert_rows_close(ours, eager, limit if eager.is_floating_point() else 0)
        return
    (codes, scale, use), (eager_codes, eager_scale, eager_use) = ours, eager
    assert_same_layout(codes, eager_codes)
    assert_same_layout(torch.as_tensor(scale), torch.as_tensor(eager_scale))
    limit += BY_CODES[codes.dtype]
    assert_rows_close(codes.float() * scale, eager_codes.float() * eager_scale, limit)
    if eager_use is not None:
        assert_rows_close(use, eager_use, limit)
    # A scale that is rounded to a power of two may fall either way.
    scale, eager_scale = (torch.as_tensor(x).flatten() for x in (scale, eager_scale))
    counts = eager_scale.isfinite() & (scale != 2 * eager_scale) & (2 * scale != eager_scale)
    assert ((scale - eager_scale).abs() < limit * (eager_scale + eager_scale.nanmean()))[
        counts
    ].all()


def memory_of(results):
    """The strides of each tensor, and which of them share memory."""
    tensors = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor)]
    addresses = [x.untyped_storage().data_ptr() for x in tensors]
    strides = [
        [step for n, step in zip(x.shape, x.stride(), strict=True) if n > 1] for x in tensors
    ]
    return strides, [addresses.index(address) for address in addresses]


def run_eagerly(program, inputs, is_fused):
    # On a GPU, torch's other kernels give an empty row something else than zeros.
    by_math = DEVICE == "cuda" and is_fused
    try:
        with sdpa_kernel(SDPBackend.MATH) if by_math else contextlib.nullcontext():
            return program(*inputs)
    except RuntimeError as error:  # eager SDPA itself fails on some misaligned fp32 inputs
        hypothesis.assume("cutlassF: no kernel found" not in str(error))
        raise


def check_program(pick, caplog, generates_code):
    program = Program(pick)
    settings = {
        "fp8_attention": pick("never", "auto", "always"),
        "quant_backend": pick("auto", "cuda", "triton"),
    }
    dynamic, sites = pick.one_in(3), []
    hypothesis.note(f"{program.source}\n{program.sizes}, {program.dtype}, {settings}, {dynamic=}")

    def recording(module, inputs):
        compiled, records = fa_fused.backend(**PLAN, **settings).compile(module, inputs, None, {})
        sites.extend(site for record in records for site in record.sites)
        return compiled

    torch.compiler.reset()
    caplog.clear()
    eager = program.function()
    compiled = torch.compile(eager, backend=recording, dynamic=dynamic, fullgraph=True)
    for seed, longer in ((0, 0), (1, 6 * dynamic)):
        given, eager_given = (program.inputs(seed, DEVICE, longer) for _ in range(2))
        for tensor in given[:6]:  # Dynamo cannot follow a symbolic head size through `chunk`
            torch._dynamo.mark_static(tensor, tensor.dim() - 1)
        with contextlib.nullcontext() if generates_code else without_codegen():
            results = compiled(*given)
        assert not [record for record in caplog.records if record.exc_info], "a rewrite failed"
        expected = run_eagerly(eager, eager_given, all(site.fused for site in sites))
        limit = EIGHT_BITS if any(s.query_dtype.itemsize == 1 for s in sites) else MODEL_DTYPE
        for ours, theirs in zip([*results, *given], [*expected, *eager_given], strict=True):
            assert_alike(ours, theirs, limit)
        if DEVICE == "cpu":
            assert memory_of([results, given]) == memory_of([expected, eager_given])
    hypothesis.event(f"fused: {any(site.fused for site in sites)}")
    hypothesis.event(f"with its quant: {any(site.output_quant for site in sites)}")
    hypothesis.event(f"with its prologue: {any(site.prologue for site in sites)}")


@pytest.mark.parametrize("part", range(20))
def test_programs_agree_with_eager(part, request, caplog):
    """On a CPU, the rewritten graph is interpreted."""
    if part > 3 and not request.config.getoption("long"):
        pytest.skip("only under --long")

    def check(pick):
        with pick.usually(torch.no_grad, torch.inference_mode)():
            check_program(pick, caplog, generates_code=DEVICE == "cuda")

    caplog.set_level(logging.DEBUG, "fa_fused")
    count = 50 if DEVICE == "cpu" else 6
    for_examples(request, 6, count, check)
