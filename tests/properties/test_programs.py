"""Generated programs give what eager gives: their results, and their changes to inputs."""

import collections
import contextlib
import itertools
import logging

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import fa_fused
from support.compiling import DEVICE, PLAN, codegen_only_on_gpu
from support.generated import Program, key_marks
from support.properties import EvenChoices

# On random inputs, the worst row's relative error.
MODEL_DTYPE, EIGHT_BITS = 0.06, 0.3
BY_CODES = {torch.float8_e4m3fn: 0.07, torch.float8_e5m2: 0.15}
# On inputs that count keys, the worst element's error over the largest in its row.
ONE_KEY = 0.3


def assert_rows_close(ours, eager, limit):
    """Where eager has NaN, from an empty row of written-out attention, we may have zeros."""
    ours, eager = (torch.atleast_1d(torch.as_tensor(x)).double().cpu() for x in (ours, eager))
    is_defined = eager.isfinite().all(-1)
    if is_defined.any():
        errors, norms = (x.norm(dim=-1)[is_defined] for x in (ours - eager, eager))
        assert (errors <= limit * (norms + 0.25 * norms.mean()) + 1e-6).all(), (
            errors / norms
        ).max()


def assert_same_keys(ours, eager, key_count):
    ours, eager = (x[0].float() * x[1] if isinstance(x, tuple) else x for x in (ours, eager))
    ours, eager = (torch.atleast_1d(x).cpu().double() for x in (ours, eager))
    is_defined = eager.isfinite().all(-1)
    errors, largest = (x.abs().amax(-1)[is_defined] for x in (ours - eager, eager))
    assert (errors <= ONE_KEY * largest.clamp(min=1 / key_count)).all(), "another key is seen"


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
        if "cutlassF: no kernel found" in str(error):
            return None
        raise


def check_program(pick, caplog, tally, **forced):
    program = Program(pick)
    settings = {
        "fp8_attention": pick("never", "auto", "always"),
        "quant_backend": pick("auto", "cuda", "triton"),
    } | forced
    dynamic, graphs = pick.one_in(3), []
    print(f"{program.source}\n{program.sizes}, {program.dtype}, {settings}, {dynamic=}")

    def recording(module, inputs):
        compiled, records = fa_fused.backend(**PLAN, **settings).compile(module, inputs, None, {})
        graphs.append([site for record in records for site in record.sites])
        return compiled

    torch.compiler.reset()
    caplog.clear()
    eager = program.function()
    compiled = torch.compile(eager, backend=recording, dynamic=dynamic, fullgraph=True)
    for seed, longer, counts_keys in ((0, 0, False), (1, 6 * dynamic, False), (2, 0, True)):
        given, eager_given = (program.inputs(seed, DEVICE, longer, counts_keys) for _ in range(2))
        for tensor in given[:6]:  # Dynamo cannot follow a symbolic head size through `chunk`
            torch._dynamo.mark_static(tensor, tensor.dim() - 1)
        with codegen_only_on_gpu():
            results = compiled(*given)
        assert not [record for record in caplog.records if record.exc_info], "a rewrite failed"
        sites = list(itertools.chain(*graphs))
        expected = run_eagerly(eager, eager_given, all(site.fused for site in sites))
        if expected is None:
            return
        limit = EIGHT_BITS if any(s.query_dtype.itemsize == 1 for s in sites) else MODEL_DTYPE
        for ours, theirs in zip([*results, *given], [*expected, *eager_given], strict=True):
            if counts_keys:
                assert_same_keys(ours, theirs, program.sizes.kv_len)
            else:
                assert_alike(ours, theirs, limit)
        if DEVICE == "cpu":
            assert memory_of([results, given]) == memory_of([expected, eager_given])
    tally["programs"] += 1
    tally["attention"] += program.attention_count
    for name in ("fused", "output_quant", "prologue"):
        tally[name] += sum(bool(getattr(site, name)) for site in graphs[0])


def check_programs(seeds, caplog, capsys, **forced):
    tally = collections.Counter()
    caplog.set_level(logging.DEBUG, "fa_fused")
    for pick in map(EvenChoices, seeds):
        capsys.readouterr()  # a failure then prints its own program alone
        with pick.usually(torch.no_grad, torch.inference_mode)():
            check_program(pick, caplog, tally, **forced)
    print(dict(tally))
    # Near misses and float32 make up the rest. A long run has enough programs to ask for more.
    shares = {"fused": 0.25}
    if tally["programs"] >= 100:
        shares = {"fused": 0.45, "output_quant": 0.2, "prologue": 0.005}
    for name, share in shares.items():
        assert tally[name] >= share * tally["attention"], f"too little was fused: {tally}"


@pytest.mark.parametrize("part", range(20))
def test_programs_agree_with_eager(part, request, caplog, capsys):
    """On a CPU, the rewritten graph is interpreted."""
    is_long, seed = map(request.config.getoption, ("long", "seed"))
    if part > 3 and not is_long:
        pytest.skip("only under --long")
    count = 8 if DEVICE == "cuda" else 100 if is_long else 16
    check_programs([f"{seed} {part} {n}" for n in range(count)], caplog, capsys)


def test_that_test_fails_without_fusion(caplog, capsys):
    with pytest.raises(AssertionError, match="too little was fused"):
        check_programs(range(2), caplog, capsys, skip_layers="*")


@pytest.mark.parametrize(("count", "dim"), [(3, 32), (16, 16), (64, 32), (140, 32), (140, 64)])
@pytest.mark.parametrize("share", [0.7, 1.0])
def test_any_one_wrong_key_is_noticed_and_the_coarsest_rounding_is_not(count, dim, share):
    def attended(seen):
        return seen.float() @ key_marks(count, dim).float() / seen.sum()

    seen = (torch.rand(count) < share) | (torch.arange(count) < 2)
    assert_same_keys(attended(seen).to(torch.float8_e5m2), attended(seen), count)
    for key in range(count):
        with pytest.raises(AssertionError, match="another key"):
            assert_same_keys(attended(seen ^ (torch.arange(count) == key)), attended(seen), count)
