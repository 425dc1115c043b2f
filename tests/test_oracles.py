"""Against torch's, torchao's and FlashInfer's own implementations, called as libraries."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

import fa_fused
from support import numerics, paging, routes
from support.compiling import DEVICE, random_qkv
from support.programs import E4M3

HEADS = [(4, 4), (28, 4), (40, 8), (64, 1)] if DEVICE == "cuda" else [(2, 2), (7, 1)]
LENGTHS = [(1, 1000), (4, 77), (130, 130), (515, 515), (70, 400)]
LENGTHS = LENGTHS if DEVICE == "cuda" else LENGTHS[1:3]
TORCH_KERNELS = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
TORCH_KERNELS += [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION] * (DEVICE == "cuda")
ROUTES = pytest.mark.parametrize(
    ("backend", "query_dtype"),
    [
        pytest.param("reference", None, id="reference"),
        pytest.param("reference", E4M3, id="reference-fp8"),
        pytest.param("triton", None, id="triton", marks=pytest.mark.gpu),
        pytest.param("triton", E4M3, id="triton-fp8", marks=pytest.mark.gpu),
        pytest.param("cuda", E4M3, id="cuda-fp8", marks=pytest.mark.hopper),
    ],
)


def lengths_for(backend):
    return [pair for pair in LENGTHS if backend != "cuda" or pair[0] > 16]


def assert_close(ours, theirs, is_8_bit):
    limit = numerics.FP8_ATTENTION if is_8_bit else numerics.MODEL_DTYPE
    assert numerics.relative_error(ours, theirs) < limit


@ROUTES
@pytest.mark.parametrize(
    ("heads", "dim"), list(zip(HEADS, (64, 128, 80, 256), strict=False)), ids=str
)
def test_torchs_sdpa_kernels(backend, query_dtype, heads, dim):
    for (q_len, kv_len), is_masked in itertools.product(lengths_for(backend), (False, True)):
        q, k, v = random_qkv(2, *heads, q_len, kv_len, dim)
        mask = torch.rand(2, 1, 1, kv_len, device=DEVICE) < 0.7 if is_masked else None
        causal = q_len == kv_len and not is_masked
        ours = routes.run(backend, q, k, v, causal=causal, mask=mask, query_dtype=query_dtype).out
        k, v = (x.repeat_interleave(heads[0] // heads[1], 1) for x in (k, v))
        for kernel in TORCH_KERNELS:
            is_refused = kernel == SDPBackend.FLASH_ATTENTION and is_masked and DEVICE == "cuda"
            # cuDNN takes half a second to plan for each shape.
            if is_refused or (kernel == SDPBackend.CUDNN_ATTENTION and q_len != 515):
                continue
            with sdpa_kernel(kernel):
                theirs = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
            assert_close(ours, theirs, query_dtype)


@ROUTES
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_with_a_window_and_a_soft_cap(backend, query_dtype):
    q, k, v = random_qkv(2, 8, 2, 300, dim=64)
    ends = torch.arange(1, 301, device=DEVICE, dtype=torch.int32)
    bounds = torch.stack([ends - 50, ends], 1)[None]

    def windowed(score, batch, head, query, key):
        return torch.where((key <= query) & (key > query - 50), 2 * (score / 2).tanh(), -torch.inf)

    ours = routes.run(backend, q, k, v, bounds=bounds, softcap=2.0, query_dtype=query_dtype).out
    theirs = flex_attention(q.float(), k.float(), v.float(), windowed, enable_gqa=True)
    assert_close(ours, theirs, query_dtype)


@pytest.mark.parametrize("block", ["tensor", "token", "group"])
@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2])
def test_torchaos_quantization(block, dtype):
    primitives = pytest.importorskip("torchao.quantization.quant_primitives")
    x = torch.randn(37, 512, device=DEVICE) * torch.rand(37, 1, device=DEVICE)
    size = {"tensor": [37, 512], "token": [1, 512], "group": [1, 128]}[block]
    their_scales = primitives._choose_scale_float8(x, size, float8_dtype=dtype)
    their_codes = primitives._quantize_affine_float8(x, their_scales, dtype)
    codes, scales = fa_fused.quantize_fp8(x, granularity=block, dtype=dtype)
    # On a GPU, torch divides by a number through its reciprocal.
    torch.testing.assert_close(scales.flatten(), their_scales.flatten(), rtol=2**-22, atol=0)
    assert (codes.float() != their_codes.float()).float().mean() < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "dtype"), [("triton", torch.float16), ("triton", E4M3), ("cuda", E4M3)], ids=str
)
@pytest.mark.parametrize(
    ("heads", "page_size", "softcap"), [((32, 8), 16, None), ((28, 4), 64, 3.0), ((8, 1), 32, None)]
)
def test_flashinfers_paged_attention(backend, dtype, heads, page_size, softcap):
    flashinfer = pytest.importorskip("flashinfer")
    workspace = torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend="fa2")
    lengths = [1, 64, 333, 2050]
    sequences = [torch.randn(2, n, heads[1], 128).to(E4M3).float().unbind() for n in lengths]
    k, v, tables, seq_lens = paging.paged(sequences, page_size, dtype)
    pages = paging.running_count([-(-n // page_size) for n in lengths])
    layout = pages, tables[tables >= 0], (seq_lens - 1) % page_size + 1, *heads, 128, page_size
    their_caches = tuple(x.half().nan_to_num().contiguous() for x in (k, v))
    for counts, window in itertools.product(
        ([1] * 4, [1, 3, 2, 4], [1, 64, 200, 700]), (4096, 100)
    ):
        q = torch.randn(sum(counts), heads[0], 128, device="cuda").half()
        edges = paging.running_count(counts)
        wrapper.plan(edges, *layout, causal=True, window_left=window - 1, logits_soft_cap=softcap)
        options = {"window": window, "softcap": softcap}
        options["cu_seqlens_q"] = edges if max(counts) > 1 else None
        ours = paging.run(backend, q, k, v, tables, seq_lens, **options)
        assert_close(ours, wrapper.run(q, their_caches), dtype == E4M3)
