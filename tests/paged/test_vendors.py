"""The backends over vendors' kernels, as far as they can be checked without a GPU.

`test_attention.py` runs XQA and cuDNN for real. Here a stand-in takes FlashInfer's place: it
accepts only what the installed FlashInfer's functions accept, and trusts its inputs as they do.
"""

import ast
import importlib.util
import sys
import types
from pathlib import Path

import pytest
import torch

import fa_fused
from fa_kernels.attention.paged_op import describe_paged, eager_route
from fa_kernels.attention.selection import backend_for
from fa_kernels.attention.spec import PagedInputs, Queries
from fa_kernels.attention.vendor.paged import unusable_package
from fa_kernels.runtime.target import NAMED_TARGETS
from support import numerics, paging, planning, programs, routes
from support.compiling import DEVICE, explain_on_cpu
from support.paging import E4M3, paged, running_count

FUNCTIONS = {
    "decode": "trtllm_batch_decode_with_kv_cache",
    "prefill": "trtllm_batch_context_with_kv_cache",
}
INSTALLED = importlib.util.find_spec("flashinfer")


def attend_like_flashinfer(query, kv_cache, block_tables, seq_lens, out, **given):
    assert not given["workspace_buffer"][: 8 << 20].any()
    assert given["kv_layout"] == "HND"
    assert block_tables.dtype == seq_lens.dtype == torch.int32
    edges = given.get("cum_seq_lens_q", torch.arange(len(query) + 1)).tolist()
    window = given["window_left"] + 1 or None
    for row, length in enumerate(seq_lens.tolist()):
        # Whole pages are read, and a hidden key only gets the weight 0.
        pages = block_tables[row, : -(-length // kv_cache[0].shape[2])].long()
        k, v = (x.float()[pages].transpose(1, 2).flatten(0, 1).cpu() for x in kv_cache)
        q = query[edges[row] : edges[row + 1]].float() * given["bmm1_scale"] * k.shape[2] ** 0.5
        sequence = [(k[:length], v[:length])]
        result = paging.exact(q, sequence, [len(q)], window, sinks=given["sinks"]) + 0 * v.sum()
        out[edges[row] : edges[row + 1]] = result.to(out) * given["bmm2_scale"]


@pytest.fixture
def flashinfer_calls(monkeypatch):
    calls = []
    root = types.SimpleNamespace(__version__="0.6.13")
    monkeypatch.setitem(sys.modules, "flashinfer", root)
    for module, name in FUNCTIONS.items():

        def stand_in(module=module, **given):
            calls.append((module, given))
            attend_like_flashinfer(**given)

        functions = types.SimpleNamespace(**{name: stand_in})
        monkeypatch.setitem(sys.modules, f"flashinfer.{module}", functions)
    unusable_package.cache_clear()
    yield calls
    unusable_package.cache_clear()


def run_trtllm(target, counts):
    """The first sequence ends with its page, and is the only one with no stale NaN."""
    lengths = [320, 21, 0]
    sequences = [torch.randn(2, n, 2, 64).to(E4M3).float().unbind() for n in lengths]
    q = torch.randn(sum(counts), 4, 64).to(DEVICE, torch.float16)
    scales = torch.tensor([0.5, 2.0]), torch.tensor([4.0, 0.25])
    sinks = torch.linspace(-1, 2, 4, device=DEVICE)
    edges = running_count(counts) if max(counts) > 1 else None
    inputs = PagedInputs(
        q, *paged(sequences, width=32), edges, None, *(s.to(DEVICE) for s in scales), sinks
    )
    route = eager_route(describe_paged(inputs, NAMED_TARGETS[target], None, 300, None), "trtllm")
    assert route.backend == "trtllm"
    out = planning.run(backend_for("trtllm", route.spec).plan, route.spec, inputs, None)[0]
    real = [(k * scales[0][:, None], v * scales[1][:, None]) for k, v in sequences]
    return out, paging.exact(q, real, counts, 300, sinks=sinks)


ROUTES = [("sm120", [1, 1, 1]), ("sm100", [1, 1, 1]), ("sm100", [5, 2, 0])]


@pytest.mark.parametrize(("target", "counts"), ROUTES)
def test_trtllm_gets_what_it_needs_and_its_result_is_repaired(flashinfer_calls, target, counts):
    out, exact = run_trtllm(target, counts)
    assert numerics.relative_error(out, exact) < numerics.FP8_ATTENTION
    ((module, given),) = flashinfer_calls
    assert module == ("decode" if max(counts) == 1 else "prefill")
    assert given["query"].dtype == (E4M3 if target == "sm100" else torch.float16)
    assert given["out"][counts[0]].isnan().all()
    v_scale = torch.tensor([4, 4, 0.25, 0.25], device=DEVICE)[:, None]
    assert torch.equal(out[0], (given["out"][0] * v_scale).half())


@pytest.mark.skipif(not INSTALLED, reason="needs flashinfer-python, even without its dependencies")
@pytest.mark.parametrize(("target", "counts"), ROUTES)
def test_the_calls_fit_flashinfers_signatures(flashinfer_calls, target, counts):
    run_trtllm(target, counts)
    ((module, given),) = flashinfer_calls
    tree = ast.parse(Path(INSTALLED.origin).with_name(f"{module}.py").read_text())
    (function,) = (node for node in tree.body if getattr(node, "name", "") == FUNCTIONS[module])
    names = [parameter.arg for parameter in function.args.args]
    assert set(names[: -len(function.args.defaults)]) <= set(given) <= set(names)


@pytest.mark.usefixtures("flashinfer_calls")
def test_xqa_restores_the_query_dtype_and_keeps_the_fp8_output():
    def program(*arguments):
        return programs.static(fa_fused.paged_attention(*arguments).flatten(1), 0.01)

    arguments = torch.randn(1, 4, 64).half(), *paged([torch.randn(2, 40, 2, 64).unbind()])
    arguments = [x.cpu() for x in arguments]
    (site,) = explain_on_cpu(program, *arguments, attention_backend="trtllm", target="sm90").sites
    assert (site.backend, site.query_dtype) == ("trtllm", torch.float16)
    assert site.output_quant.granularity == "static"
    assert site.reason == "the query is back in the model dtype: XQA refuses an FP8 query"


def decode_call(dtype=torch.float16, **changes):
    inputs = PagedInputs(
        torch.zeros(1, 4, 64).half(), *paged([torch.zeros(2, 9, 2, 64)], 16, dtype)
    )
    call = describe_paged(inputs, NAMED_TARGETS["sm90"])
    return routes.changed(call, **changes)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (None, "is not installed"),
        ("raise OSError('libfoo.so')", "fails to import: OSError: libfoo.so"),
        ("import its_dependency", "fails to import: ModuleNotFoundError"),
        ("__version__ = '0.2.1.post1'", "0.2.1.post1 is older than"),
    ],
)
@pytest.mark.parametrize(("backend", "module"), [("trtllm", "flashinfer"), ("cudnn", "cudnn")])
def test_a_missing_or_broken_package(backend, module, source, reason, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)
    monkeypatch.setitem(sys.modules, module, None)
    if source:
        del sys.modules[module]
        (tmp_path / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
    unusable_package.cache_clear()
    route = eager_route(decode_call(), backend)
    unusable_package.cache_clear()
    assert route.backend == "triton"
    assert reason in route.fallbacks[0]


@pytest.mark.parametrize(
    ("backend", "changes", "reason"),
    [
        ("trtllm", {"queries": Queries("ragged", 1)}, "XQA takes one query a sequence"),
        ("trtllm", {"target": NAMED_TARGETS["sm89"]}, "no TRTLLM kernel for sm89"),
        ("trtllm", {"batch": 65536}, "at most 65535"),
        ("cudnn", {"dtype": E4M3}, "reads no FP8 cache"),
        ("cuda", {}, "read only e4m3 pages"),
    ],
)
def test_reasons(backend, changes, reason):
    assert reason in eager_route(decode_call(**changes), backend).fallbacks[0]


def test_cudnn_plans_do_not_follow_growing_tables():
    calls = [decode_call(kv_len=16 * width) for width in range(1, 257)]
    assert len({backend_for("cudnn", call).padded_sizes(call) for call in calls}) == 1
