"""`append_kv`, `PagedKVCache`, and the errors for bad arguments."""

import pytest
import torch

import fa_fused
from fa_kernels.kv_cache.reference import write as reference
from fa_kernels.kv_cache.spec import Write
from fa_kernels.kv_cache.triton import write as heads
from support import numerics, paging, planning
from support.compiling import DEVICE
from support.paging import E4M3


@pytest.mark.parametrize(
    "write_heads",
    [planning.on_tensors(heads.write_heads), reference.write_heads],
    ids=["triton", "reference"],
)
@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("dtype", [E4M3, torch.bfloat16])
def test_only_slots_inside_the_cache_change(write_heads, together, dtype):
    buffer = torch.ones(2, 4, 16, 9, 24, device=DEVICE).to(dtype)
    k_cache, v_cache = buffer[:, 1:3].transpose(2, 3)
    k, v = (torch.randn(2, 5, 24, 9, device=DEVICE) * 200).bfloat16().mT
    k_scale, v_scale = torch.rand(9, device=DEVICE) + 0.1, torch.tensor(0.3, device=DEVICE)
    slots = torch.tensor([3, -1, 32, 21, -7], device=DEVICE)
    writes = [
        Write(x[None].transpose(1, 2), cache, "slot", scale)
        for x, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale))
    ]
    for pair in [writes] if together else [(write, None) for write in writes]:
        write_heads(None, *pair, slots, None)
    expected = torch.ones_like(buffer, dtype=torch.float32)
    values = torch.stack([k.float() / k_scale[:, None], v.float() / v_scale])
    values = values.clamp(-448, 448) if dtype == E4M3 else values
    expected[:, 1, 3], expected[:, 2, 5] = values[:, 0], values[:, 3]
    assert torch.equal(buffer.float(), expected.to(dtype).float())


def new_cache(pages):
    return fa_fused.PagedKVCache(
        2, pages, 2, 32, page_size=16, device=DEVICE, k_scale=0.5, v_scale=2
    )


def test_sequences_come_and_go():
    cache, history = new_cache(6), {}
    for step in ({"a": 20, "b": 30}, {"a": 1, "b": 3}, "a", {"c": 33, "b": 1}):
        if isinstance(step, str):
            cache.free(step)
            continue
        counts = list(step.values())
        q = torch.randn(sum(counts), 4, 32, device=DEVICE).bfloat16()
        new = torch.randn(2, sum(counts), 2, 32)
        cache.append(1, *new.to(DEVICE), cache.allocate(step))
        for name, part in zip(step, new.split(counts, 1), strict=True):
            history[name] = torch.cat([history.get(name, part[:, :0]), part], 1)
        out = fa_fused.paged_attention(
            q, cache.k[1], cache.v[1], *cache.tables(list(step)), k_scale=cache.k_scale[1],
            v_scale=cache.v_scale[1], cu_seqlens_q=paging.running_count(counts),
        )  # fmt: skip
        expected = paging.exact(q, [history[name] for name in step], counts)
        assert numerics.relative_error(out, expected) < numerics.FP8_ATTENTION
    assert cache.free_pages == 0


def test_a_full_cache_allocates_nothing():
    cache = new_cache(3)
    cache.allocate({"a": 16})
    with pytest.raises(fa_fused.CacheFullError, match="3 pages needed, 2 free"):
        cache.allocate({"a": 1, "b": 17})
    assert (cache.free_pages, cache.tables(["a"])[1].tolist()) == (2, [16])
    with pytest.raises(KeyError, match="no sequence 'b'"):
        cache.free("b")


def test_an_fp8_cache_assumes_no_scale():
    with pytest.raises(ValueError, match="needs k_scale and v_scale"):
        fa_fused.PagedKVCache(1, 1, 1, 32)


def good_arguments():
    cache = torch.zeros(3, 2, 16, 32).to(E4M3)
    tables = torch.zeros(2, 1, dtype=torch.int32)
    q = torch.zeros(2, 4, 32).half()
    return {
        "q": q,
        "k_cache": cache,
        "v_cache": cache,
        "block_tables": tables,
        "seq_lens": tables[:, 0],
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(2, 7, 32)}, "7 query heads do not divide among 2"),
        ({"q": torch.zeros(3, 4, 32)}, r"q must have shape \[2, \*, 32\], not \[3, 4, 32\]"),
        ({"q": torch.zeros(2, 4, 32).to(E4M3)}, "q must be torch.bfloat16 or"),
        ({"q": torch.zeros(2, 4, 32, device="meta")}, "q is on device meta"),
        ({"v_cache": torch.zeros(3, 2, 16, 32)}, "v_cache must be torch.float8_e4m3fn"),
        ({"k_cache": torch.zeros(3, 2, 32, 16).to(E4M3).mT}, "stride 1"),
        ({"seq_lens": torch.zeros(2)}, "seq_lens must be torch.int32 or"),
        ({"cu_seqlens_q": torch.tensor([0, 2])}, r"cu_seqlens_q must have shape \[3\]"),
        ({"k_scale": torch.ones(4)}, r"k_scale must have shape \[2\]"),
        ({"v_scale": 0.0}, "v_scale must be positive"),
        ({"sinks": torch.ones(2)}, r"sinks must have shape \[4\]"),
        ({"window": 0}, "window must be a positive integer"),
        ({"softcap": -1.0}, "softcap must be a positive"),
        ({"backend": "fast"}, "valid: auto, triton"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        fa_fused.paged_attention(**good_arguments() | change)


def test_no_queries():
    arguments = {name: tensor.to(DEVICE) for name, tensor in good_arguments().items()}
    arguments |= {name: arguments[name][:0] for name in ("q", "block_tables", "seq_lens")}
    assert fa_fused.paged_attention(**arguments).shape == (0, 4, 32)
