"""`supports` and `use`: which route a call gets, and the reason when it gets less."""

import pytest
import torch

from fa_kernels.attention.selection import Policy, select
from fa_kernels.attention.spec import KV, AttentionSpec, Epilogue, Mask, Queries
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.target import NAMED_TARGETS, Target
from support.routes import changed

BF16, E4M3, INT8 = torch.bfloat16, torch.float8_e4m3fn, torch.int8
LONG_PREFILL = AttentionSpec(
    target=NAMED_TARGETS["sm90"],
    dtype=BF16,
    query_dtype=BF16,
    batch=1,
    heads=32,
    kv_heads=8,
    head_dim=128,
    value_dim=128,
    scale=0.1,
    queries=Queries("dense", 8192),
    kv=KV("dense", BF16, 8192),
    mask=Mask(causal=True),
    epilogue=Epilogue(QuantScheme("token")),
)
SHORT, DECODE = {"q_len": 128, "kv_len": 128}, {"q_len": 1, "causal": False}
MEDIUM, WIDE = {"q_len": 2048, "kv_len": 2048}, {"head_dim": 256, "value_dim": 256}
CHUNK = {"q_len": 512, "causal": False}
PROMPTS = {"batch": 4, "q_len": 1024, "kv_len": 1024}
TO_TEXT = {"kv_heads": 32, "kv_len": 512, "causal": False}
ALWAYS = {"fp8_attention": "always"}
SM80 = {"target": NAMED_TARGETS["sm80"]}

# changes to the call, settings, whether it is FP8 already: backend, query dtype, choice, fallback
ROUTES = [
    ({}, {}, True, "cuda", E4M3, None, None),
    ({"q_len": None, "kv_len": None}, {}, True, "cuda", E4M3, None, None),
    ({}, {}, False, "cudnn", BF16, "neither the output nor the cache", None),
    ({}, ALWAYS, False, "cuda", E4M3, None, None),
    ({}, {"fp8_attention": "never"}, True, "cudnn", BF16, "'never'", None),
    ({}, {"qk_format": "int8"}, True, "cuda", INT8, None, None),
    (SHORT, {}, True, "triton", BF16, "too short", None),
    (MEDIUM, {}, True, "cuda", E4M3, None, None),
    (MEDIUM | {"kv_heads": 32}, {}, True, "cuda", E4M3, None, None),
    (MEDIUM, {"qk_format": "int8"}, True, "cuda", INT8, None, None),
    (MEDIUM | {"softcap": 30.0}, {}, True, "triton", BF16, "too short", None),
    (PROMPTS, {}, True, "cuda", E4M3, None, None),
    (PROMPTS | {"kv_heads": 32}, {}, True, "cudnn", BF16, "too short", None),
    (TO_TEXT, {"qk_format": "int8"}, True, "cuda", INT8, None, None),
    (MEDIUM | {"heads": 4, "kv_heads": 1}, {}, True, "triton", BF16, "too short", None),
    (MEDIUM | {"heads": 4, "kv_heads": 1, "batch": 8}, {}, True, "cuda", E4M3, None, None),
    (MEDIUM | {"heads": 4, "kv_heads": 1, "batch": None}, {}, True, "cuda", E4M3, None, None),
    (MEDIUM | {"kind": "bias"}, {}, True, "triton", BF16, "too short", None),
    (CHUNK, {}, True, "cuda", E4M3, None, None),
    (CHUNK | {"has_ranges": True}, {}, True, "triton", BF16, "too short", None),
    (SHORT | {"batch": 32}, {}, True, "cudnn", BF16, "too short", None),
    (SHORT | {"batch": 65536}, {}, True, "triton", BF16, "too short", None),
    (SHORT | {"batch": 4, "causal": False}, {}, True, "cudnn", BF16, "too short", None),
    (SHORT, ALWAYS, True, "cuda", E4M3, None, None),
    (SHORT | {"kind": "bool"}, ALWAYS, True, "triton", E4M3, None, None),
    (SHORT, {"attention_backend": "reference"}, True, "reference", E4M3, None, None),
    (SHORT | {"kind": "keys"}, {}, True, "triton", BF16, "too short", None),
    (WIDE, {}, True, "cuda", E4M3, None, None),
    (WIDE | MEDIUM, {}, True, "cudnn", BF16, "too short", None),
    (WIDE | {"kind": "bias"}, {}, True, "triton", BF16, "head size", None),
    (DECODE, {}, True, "triton", BF16, "bound by reading", None),
    (DECODE, ALWAYS | {"qk_format": "int8"}, True, "triton", E4M3, None, None),
    (DECODE | {"kv_dtype": E4M3}, {}, True, "triton", E4M3, None, None),
    (DECODE | {"kv_dtype": torch.float8_e5m2}, {}, True, "triton", BF16, None, "an e4m3 cache"),
    ({}, {"attention_backend": "cudnn"}, True, "cudnn", BF16, None, "no 8-bit operands"),
    ({}, {"attention_backend": "trtllm"}, True, "cuda", E4M3, None, "trtllm backend cannot"),
    ({"kind": "bias"}, {}, True, "triton", E4M3, None, None),
    ({"kind": "bool"}, {}, True, "triton", E4M3, None, None),
    ({"kind": "keys"}, {}, True, "cuda", E4M3, None, None),
    ({"target": NAMED_TARGETS["sm100"]}, {}, True, "triton", E4M3, None, None),
    (SHORT, {"attention_backend": "cuda"}, True, "cuda", E4M3, None, None),
    ({}, {"attention_backend": "cuda"}, False, "cudnn", BF16, "neither", "needs an 8-bit query"),
    (SM80, ALWAYS, True, "flash", BF16, None, "sm80 has no FP8"),
    ({"target": Target(75, 40, 65536)}, {}, True, None, BF16, None, "older than sm80"),
    ({"target": None}, ALWAYS, True, None, BF16, None, "not on an NVIDIA GPU"),
    ({"head_dim": 512}, {}, True, None, BF16, None, "head size 512"),
]


@pytest.mark.parametrize("row", ROUTES, ids=lambda row: f"{row[0]} {row[1]} {row[2]}")
def test_route(row):
    changes, settings, is_fp8, backend, query_dtype, choice, fallback = row
    route = select(changed(LONG_PREFILL, **changes), Policy(**settings), is_fp8)
    assert (route.backend, route.spec.query_dtype) == (backend, query_dtype)
    for wanted, reasons in ((choice, route.choices), (fallback, route.fallbacks)):
        assert wanted in "; ".join(reasons) if wanted else not reasons


def test_without_fp8_instructions_the_quant_and_the_cache_stay_in_the_graph():
    call = changed(LONG_PREFILL, **SM80, **DECODE, kv_dtype=E4M3)
    route = select(call, Policy(), is_fp8_already=True)
    assert (route.backend, route.spec.kv.dtype, route.spec.epilogue.quant) == ("triton", BF16, None)
