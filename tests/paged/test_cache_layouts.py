"""A backend either reads a cache's layout correctly, or says that it cannot."""

import dataclasses

import pytest
import torch

import fa_fused
from fa_kernels.attention.backend import with_tokens
from fa_kernels.attention.paged_op import describe_paged
from fa_kernels.attention.selection import backend_for
from fa_kernels.attention.spec import PagedInputs, Queries
from fa_kernels.runtime.target import NAMED_TARGETS
from support import numerics, paging
from support.paging import E4M3, running_count

PAGES, HEADS, PAGE_SIZE, DIM = 24, 2, 16, 128
PAGE = HEADS * PAGE_SIZE * DIM
DENSE = PAGE, PAGE_SIZE * DIM, DIM
# The strides of pages, heads and tokens, and the offset of the first element.
LAYOUTS = {
    "dense": (DENSE, 0),
    "token-major": ((PAGE, DIM, HEADS * DIM), 0),
    "head-major": ((PAGE_SIZE * DIM, PAGES * PAGE_SIZE * DIM, DIM), 0),
    "half of each row": (tuple(2 * stride for stride in DENSE), DIM),
    "padded rows": ((HEADS * PAGE_SIZE * 144, PAGE_SIZE * 144, 144), 0),
    "padded heads": ((PAGE + 64, PAGE_SIZE * DIM + 32, DIM), 0),
    "padded pages": ((PAGE + 16, *DENSE[1:]), 0),
    "shifted": (DENSE, 16),
    "misaligned rows": ((HEADS * PAGE_SIZE * 132, PAGE_SIZE * 132, 132), 0),
    "misaligned start": (DENSE, 4),
    "misaligned storage": (DENSE, 4),
}


def empty_cache(layout, dtype, device):
    strides, offset = LAYOUTS[layout]
    buffer = torch.zeros(3 * PAGES * PAGE, device=device).to(dtype)
    if layout == "misaligned storage":
        as_bytes = torch.from_dlpack(buffer[offset:].view(torch.uint8))
        buffer, offset = as_bytes.view(dtype), 0
    return buffer.as_strided((PAGES, HEADS, PAGE_SIZE, DIM), (*strides, 1), offset)


def decode_call(layout, dtype, target):
    tables = torch.zeros(1, 1, dtype=torch.int32)
    cache = empty_cache(layout, dtype, "cpu")
    inputs = PagedInputs(torch.zeros(1, 8, DIM).half(), cache, cache, tables, tables[0])
    return describe_paged(inputs, NAMED_TARGETS[target])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("target", "dtype", "takes_any_strides"),
    [
        ("sm90", torch.float16, False),
        ("sm90", E4M3, True),
        ("sm120", E4M3, False),
        ("sm100", torch.float16, True),
    ],
)
def test_the_layouts_that_trtllm_declines(target, dtype, takes_any_strides, layout):
    call = decode_call(layout, dtype, target)
    reason = backend_for("trtllm", call).unsupported(call) or ""
    assert ("aligned to 16 bytes" in reason) == layout.startswith("misaligned")
    is_padded = layout.startswith("padded")
    assert ("multiples of the head size" in reason) == (is_padded and not takes_any_strides)


@pytest.mark.parametrize(("layout", "most"), [("dense", 32768), ("ragged", 16384)])
def test_cudnn_declines_a_batch_that_rounds_up_past_a_grid(layout, most):
    call = decode_call("dense", torch.float16, "sm90")
    call = dataclasses.replace(call, kv_heads=1, queries=Queries(layout, 1))
    largest, beyond = (
        with_tokens(call, batch, batch, call.kv.length) for batch in (most, most + 1)
    )
    cudnn = backend_for("cudnn", call)
    assert cudnn.padded_sizes(largest)[0] <= 65535 < cudnn.padded_sizes(beyond)[0]
    assert "sequences" not in (cudnn.unsupported(largest) or "")
    assert f"at most {most} sequences" in cudnn.unsupported(beyond)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "dtype", "counts"),
    [
        ("trtllm", torch.float16, [1, 1]),
        ("trtllm", E4M3, [1, 1]),
        ("cudnn", torch.float16, [1, 1]),
        ("cudnn", torch.float16, [70, 3]),
        ("cuda", E4M3, [1, 1]),
        ("cuda", E4M3, [70, 3]),
    ],
)
def test_every_layout_gives_the_right_result(backend, dtype, counts):
    if backend != "cuda":
        pytest.importorskip({"trtllm": "flashinfer", "cudnn": "cudnn"}[backend])
    lengths, tables = [180, 77], torch.randperm(PAGES, device="cuda").view(2, -1)
    sequences = [torch.randn(2, n, HEADS, DIM).to(E4M3).float() for n in lengths]
    q = torch.randn(sum(counts), 8, DIM, device="cuda").half()
    exact = paging.exact(q, sequences, counts)
    options = {"backend": backend, "k_scale": 1.0, "v_scale": 1.0}
    options["cu_seqlens_q"] = running_count(counts) if max(counts) > 1 else None
    errors = {}
    for layouts in [*zip(LAYOUTS, LAYOUTS, strict=True), ("dense", "token-major")]:
        caches = [empty_cache(layout, dtype, "cuda") for layout in layouts]
        for pages, sequence in zip(tables, sequences, strict=True):
            keys = torch.arange(sequence.shape[1], device="cuda")
            slots = pages[keys // PAGE_SIZE] * PAGE_SIZE + keys % PAGE_SIZE
            fa_fused.append_kv(*sequence.cuda(), *caches, slots, k_scale=1.0, v_scale=1.0)
        out = fa_fused.paged_attention(q, *caches, tables, tables.new_tensor(lengths), **options)
        errors[layouts] = numerics.relative_error(out, exact)
    limit = numerics.FP8_ATTENTION if dtype == E4M3 else numerics.MODEL_DTYPE
    assert not {layouts: error for layouts, error in errors.items() if not error < limit}
