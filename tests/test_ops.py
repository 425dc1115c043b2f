"""`torch.library.opcheck` on every custom op."""

import pytest
import torch

import fa_fused  # noqa: F401
from support.compiling import DEVICE, random_qkv
from support.paging import paged

BACKEND = "triton" if DEVICE == "cuda" else "reference"


def random(*shape, dtype=torch.bfloat16):
    return (torch.rand(shape, device=DEVICE) + 1).to(dtype)


def examples():
    """Arguments and keywords, by op. opcheck cannot compare FP8, so caches are not."""
    q, k, v = random_qkv(kv_heads=2, q_len=3, dim=64)
    rope = q, k, random(2, 1, 3, 64), random(2, 1, 3, 64), random(64), None
    rotation = {"pairs": 32, "eps": 1e-6}
    slots, start = torch.tensor([4, 0, 9], device=DEVICE), torch.tensor(2, device=DEVICE)
    tokens, caches = random(3, 2, 64), [random(2, 2, 16, 64) for _ in range(2)]
    codes = [cache.byte() for cache in caches]
    packed = *codes, random(2, 2, 16, 1), random(2, 2, 16, 1), random(2, 2, 3, 64).float()
    views = [[2, 2, 16, 64, 2048, 1024, 64, 1, offset] for offset in (0, 4096)]
    pages = paged([torch.randn(2, n, 2, 64).unbind() for n in (5, 40, 1)], dtype=q.dtype)
    pages = *(cache.nan_to_num() for cache in pages[:2]), *pages[2:], *[None] * 5
    route = {"backend": BACKEND, "query_dtype": q.dtype}
    eager = {"is_causal": True, "scale": None, "qk_format": "fp8"}
    norm = {"scheme": "token", "producer": "rms_norm", "eps": 1e-6}
    weight = random(32, 64), random(32, 1).float(), random(32)
    linear = {"dtype": q.dtype, "backend": "reference", **norm}
    return {
        "attention": ((q, k, v, *[None] * 10), {"scale": 0.1, "causal": True, **route}),
        "attention_with_lse": ((q, k, v, *[None] * 10), {"scale": 0.1, **route}),
        "sdpa": ((q, k, v, None), eager | {"returns_lse": True}),
        "summarize_mask": ((random(2, 1, 70, 200) < 1.5, 64, 64), {}),
        "group_keys": ((None, random(2, 1, 70, 200) < -1.5, 70, 200, True), {}),
        "paged_attention": ((tokens, *pages), {"window": 9}),
        "routed_paged_attention": ((tokens, *pages, None), route),
        "quantize": ((random(5, 64), None, random(5, 64), random(64)), norm),
        "linear": ((random(5, 64), None, *weight, *[None] * 7, random(5, 64), None, None), linear),
        "copy": ((q.mT,), {}),
        "barrier": ((q.mT,), {}),
        "marked_sdpa": ((q, q, k, v, None, 0.0, False, None, "", None, None, False), {}),
        "append_to_cache": ((tokens, caches[0], slots, None), {}),
        "append_to_caches": ((tokens, tokens, *caches, slots, None, None), {}),
        "append_to_buffer": ((tokens, tokens, random(8192), slots, None, None, *views), {}),
        "rope": (rope, rotation),
        "join_streams": ((q, *rope[4:], *rope[2:4], q, *[None] * 4), rotation),
        "rope_and_store": (
            (*rope, v, *caches, None, None, slots),
            rotation | {"place": "position"},
        ),
        "rope_and_pack": ((*rope, v, *packed, start), rotation | {"place": "run"}),
        "advance_counters": (([start, start + 1], 3), {}),
        "set_centres": ((k, packed[4], start), {}),
        "pack_into": ((k, v, *packed, start), {}),
        "unpack_cache": ((codes[0], packed[2], packed[4], q.dtype), {}),
    }


# Overloads are for AOTInductor, and `test_aot_inductor.py` runs them.
NAMES = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
OPS = [name for name in NAMES if name.startswith("fa_fused::")]


@pytest.mark.parametrize("name", sorted(name.removeprefix("fa_fused::") for name in OPS))
def test_opcheck(name):
    results = torch.library.opcheck(getattr(torch.ops.fa_fused, name).default, *examples()[name])
    assert set(results.values()) == {"SUCCESS"}
