"""``fa-fused doctor``."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.metadata

import torch

from fa_fused.common.report import table
from fa_kernels.attention.backends import BACKENDS, backend_for
from fa_kernels.attention.spec import AttentionCall, Paging
from fa_kernels.quant.dispatch import unsupported_quant
from fa_kernels.runtime.target import Target, target_of

_PACKAGES = (
    *("fa-fused", "torch", "triton", "cuda-bindings", "transformers", "torchao"),
    *("flashinfer-python", "nvidia-cudnn-frontend"),
)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _typical_calls(target: Target | None) -> dict[str, AttentionCall]:
    bf16, e4m3 = torch.bfloat16, torch.float8_e4m3fn
    prefill = AttentionCall(target, bf16, 1, 32, 8, 4096, 4096, 128, 128, 0.1, bf16, bf16, True)
    decode = dataclasses.replace(prefill, q_len=1, causal=False)
    paged = dataclasses.replace(decode, paging=Paging(64, 1))
    return {
        "prefill": prefill,
        "FP8 prefill": dataclasses.replace(prefill, query_dtype=e4m3),
        "decode": decode,
        "paged": paged,
        "paged FP8": dataclasses.replace(paged, kv_dtype=e4m3),
    }


def doctor(_: argparse.Namespace) -> None:
    target = target_of(torch.device("cuda"))
    gpu = f"{torch.cuda.get_device_name()} ({target})" if target else "no NVIDIA GPU"
    facts = [("device", gpu), ("CUDA", torch.version.cuda or "not in this torch")]
    print(*table([*facts, *((name, _version(name)) for name in _PACKAGES)]), "", sep="\n")

    rows = [("backend", "calls", "usable")]
    for name in BACKENDS:
        reasons = {
            kind: backend_for(name, call).unsupported(call)
            for kind, call in _typical_calls(target).items()
        }
        if name in ("cuda", "triton"):
            reasons["quant"] = unsupported_quant(name, target)
        for reason in dict.fromkeys(reasons.values()):
            kinds = [kind for kind in reasons if reasons[kind] == reason]
            calls = "all" if len(kinds) == len(reasons) else ", ".join(kinds)
            rows.append((name, calls, f"no: {reason}" if reason else "yes"))
    print(*table(rows), sep="\n")
