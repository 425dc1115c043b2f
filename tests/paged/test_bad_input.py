"""Bad input to the public functions gets a clear error, and changes nothing."""

import logging
import math
import sys

import numpy as np
import pytest
import torch

import fa_fused
from support.compiling import DEVICE, PLAN, without_codegen
from support.paging import E4M3, paged

NO_INTEGERS = [True, np.True_, torch.tensor(True), 2.0, math.nan, "2", -1, torch.tensor(2.0)]
NO_NUMBERS = [True, np.True_, "2", [2.0], -1.0, 0, math.nan, math.inf, 1e60, 1e-60]
SIZES = {"layers": 2, "pages": 8, "kv_heads": 2, "head_dim": 32, "page_size": 4}


def new_cache(**changes):
    given = SIZES | {"device": DEVICE, "k_scale": 0.5, "v_scale": 2}
    return fa_fused.PagedKVCache(**given | changes)


def arguments(dtype=E4M3):
    sequences = [torch.randn(2, length, 2, 32).unbind() for length in (40, 7)]
    return torch.randn(2, 4, 32).to(DEVICE, torch.float16), *paged(sequences, dtype=dtype)


def assert_holds_only_five_tokens_of_a(cache):
    assert cache.free_pages == 6
    assert [x.tolist() for x in cache.tables(["a"])] == [[[0, 1]], [5]]
    with pytest.raises(KeyError):
        cache.tables(["b"])


@pytest.mark.parametrize("count", [*NO_INTEGERS, None], ids=repr)
def test_a_bad_count_allocates_nothing(count):
    cache = new_cache()
    cache.allocate({"a": 5})
    with pytest.raises(ValueError, match="a count of new tokens must be"):
        cache.allocate({"a": 9, "b": count})
    assert_holds_only_five_tokens_of_a(cache)


def test_running_out_of_memory_allocates_nothing(monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError

    cache = new_cache()
    cache.allocate({"a": 5})
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(torch, "tensor", fail)
        cache.allocate({"a": 9, "b": 2})
    assert_holds_only_five_tokens_of_a(cache)


def test_allocate_takes_a_mapping():
    with pytest.raises(TypeError, match="must map each sequence to a count"):
        new_cache().allocate([("a", 1)])


@pytest.mark.parametrize("integer", [np.int64, np.uint8, torch.tensor])
def test_integers_of_numpy_and_torch(integer):
    cache = new_cache(**{name: integer(size) for name, size in SIZES.items()} | {"pages": 100})
    slots = torch.cat([cache.allocate({"a": integer(200)}) for _ in range(2)])
    assert slots.tolist() == list(range(400))
    tables, lengths = cache.tables(["a"], integer(101))
    assert (tables.tolist(), lengths.tolist()) == ([[*range(100), -1]], [400])
    new = torch.ones(400, 2, 32, device=DEVICE)
    cache.append(integer(1), new, new, slots)
    assert (cache.k[1].float() == 2).all()


def test_tables_of_a_generator_with_a_repeated_sequence():
    cache = new_cache()
    cache.allocate({"a": 5, "b": 1})
    tables, lengths = cache.tables(name for name in "aba")
    assert (tables.tolist(), lengths.tolist()) == ([[0, 1], [2, -1], [0, 1]], [5, 1, 5])


def test_tables_are_never_wider_than_asked():
    cache = new_cache()
    cache.allocate({"a": 20})
    assert cache.tables(["a"], width=5)[0].shape == (1, 5)
    with pytest.raises(ValueError, match="width 2 is too small for a sequence of 5 pages"):
        cache.tables(["a"], width=2)


def attend(**options):
    return fa_fused.paged_attention(*arguments(), **options)


def append(layer):
    new = torch.ones(1, 2, 32, device=DEVICE)
    new_cache(layers=1).append(layer, new, new, torch.tensor([0], device=DEVICE))


def quantize(**options):
    return fa_fused.quantize_fp8(torch.ones(2, 16), **options)


def workspace(**changes):
    sizes = {"heads": 4, "kv_heads": 2, "head_dim": 64, "max_batch": 2, "max_length": 4096}
    return fa_fused.workspace_bytes(**sizes | changes)


def warm(**changes):
    limits = {"max_batch": 1, "max_length": 16}
    return fa_fused.warmup(lambda: pytest.fail("the step was run"), **limits | changes)


LIMITS = "max_batch", "max_length", "max_tokens"
INTEGERS = [
    (attend, "window"),
    (lambda width: new_cache().tables([], width), "width"),
    (lambda group_size: quantize(granularity="group", group_size=group_size), "group_size"),
    *((new_cache, name) for name in SIZES),
    *((warm, name) for name in LIMITS),
    *((workspace, name) for name in (*LIMITS, "heads", "kv_heads", "head_dim")),
    *((workspace, name) for name in ("page_size", "window")),
]
NUMBERS = [
    *((attend, name) for name in ("scale", "softcap", "q_scale", "k_scale", "v_scale")),
    *((new_cache, name) for name in ("k_scale", "v_scale")),
    *((quantize, name) for name in ("scale", "scale_ub")),
]


@pytest.mark.parametrize(
    ("function", "name", "values"),
    [(*row, NO_INTEGERS) for row in INTEGERS] + [(*row, NO_NUMBERS) for row in NUMBERS],
)
def test_an_error_names_the_bad_number(function, name, values):
    for value in values:
        with pytest.raises(ValueError, match=f"^{name} must be"):
            function(**{name: value})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: append(False), ValueError, "layer must be an integer"),
        (lambda: append(1), IndexError, "not among the cache's 1 layers"),
        (lambda: new_cache(dtype=torch.int8), ValueError, "invalid dtype"),
        (lambda: new_cache(k_scale=torch.ones(3)), ValueError, r"broadcast to \[2, 2\]"),
        (lambda: new_cache(v_scale=torch.tensor(True)), ValueError, "v_scale must be positive"),
        (lambda: workspace(cache_dtype="fp8"), ValueError, "invalid cache_dtype"),
        (lambda: workspace(quantized_output="no"), ValueError, "invalid quantized_output"),
        (lambda: fa_fused.warmup(None, max_batch=1, max_length=1), TypeError, "step must be"),
    ],
)
def test_other_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_expanded_cache_is_not_written_to():
    k_cache = torch.zeros(3, 2, 4, 32, device=DEVICE)
    v_cache = torch.zeros(1, 2, 4, 32, device=DEVICE).expand(3, -1, -1, -1)
    new, slots = torch.ones(1, 2, 32, device=DEVICE), torch.tensor([5], device=DEVICE)
    with pytest.raises(ValueError, match="v_cache is an expanded view"):
        fa_fused.append_kv(new, new, k_cache, v_cache, slots)
    assert not k_cache.any()


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ({"window": np.int32(3)}, {"window": 3}),
        ({"window": sys.maxsize}, {}),
        ({"window": 2**70}, {}),
        ({"scale": np.float32(0.5), "softcap": 3}, {"scale": 0.5, "softcap": 3.0}),
        ({"k_scale": np.float32(0.5)}, {"k_scale": 0.5}),
    ],
)
def test_other_spellings_of_good_numbers(given, plain):
    tensors = arguments()
    ours, expected = (fa_fused.paged_attention(*tensors, **options) for options in (given, plain))
    assert torch.equal(ours, expected)


@pytest.mark.parametrize("number", [2, 2.0])
def test_the_checks_break_no_dynamic_graph(number):
    def step(tensors, window, number):
        return fa_fused.paged_attention(*tensors, window=window, scale=number, v_scale=number)

    given = arguments(), 5, number
    compiled = torch.compile(step, backend="aot_eager", dynamic=True, fullgraph=True)
    assert torch.equal(compiled(*given), step(*given))


def serve(q, k_cache, v_cache, tables, lengths, **scales):
    slots = tables[:, 0] * 16
    fa_fused.append_kv(q[:, :2], q[:, 2:], k_cache, v_cache, slots, **scales)
    return fa_fused.paged_attention(q, k_cache, v_cache, tables, lengths, **scales)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    ("dtype", "scales", "warnings"),
    [
        (E4M3, {}, 1),
        (torch.float8_e5m2, {"k_scale": 1.0}, 1),
        (E4M3, {"k_scale": 1.0, "v_scale": 1.0}, 0),
        (torch.float16, {}, 0),
    ],
)
def test_an_fp8_cache_without_scales_warns_once(dtype, scales, warnings, is_compiled, caplog):
    tensors, step = arguments(dtype), serve
    expected = serve(*tensors, k_scale=1.0, v_scale=1.0)
    if is_compiled:
        step = torch.compile(serve, backend=fa_fused.backend(**PLAN), fullgraph=True)
    with without_codegen(), caplog.at_level(logging.WARNING, "fa_fused"):
        for _ in range(3):
            torch.testing.assert_close(step(*tensors, **scales), expected, atol=0.1, rtol=0)
    assert sum("without k_scale or v_scale" in line for line in caplog.messages) == warnings
