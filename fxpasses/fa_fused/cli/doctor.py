"""``fa-fused doctor``."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.metadata

import torch

from fa_fused.common.tables import table
from fa_fused.vllm.versions import unusable_vllm
from fa_kernels.attention.selection import BACKENDS, backend_for
from fa_kernels.attention.spec import KV, AttentionSpec, Queries
from fa_kernels.quant.dispatch import unsupported_quant
from fa_kernels.runtime.target import Target, target_of

_PACKAGES = (
    *("fa-fused", "torch", "triton", "cuda-bindings", "transformers", "torchao"),
    *("flashinfer-python", "nvidia-cudnn-frontend", "vllm"),
)


def version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _typical_calls(target: Target | None) -> dict[str, AttentionSpec]:
    bf16, e4m3, sizes = torch.bfloat16, torch.float8_e4m3fn, (1, 32, 8, 128, 128)
    layouts = Queries("dense", 4096), KV("dense", bf16, 4096)
    prefill = AttentionSpec(target, bf16, bf16, *sizes, 0.1, *layouts)
    decode = prefill.resized(1, 1, 4096)
    return {
        "prefill": prefill,
        "FP8 prefill": dataclasses.replace(prefill, query_dtype=e4m3),
        "decode": decode,
        "paged": dataclasses.replace(decode, kv=KV("paged", bf16, 4096, 64)),
        "paged FP8": dataclasses.replace(decode, kv=KV("paged", e4m3, 4096, 64)),
    }


def doctor(_: argparse.Namespace) -> None:
    target = target_of(torch.device("cuda"))
    gpu = f"{torch.cuda.get_device_name()} ({target})" if target else "no NVIDIA GPU"
    facts = [("device", gpu), ("CUDA", torch.version.cuda or "not in this torch")]
    print(*table([*facts, *((name, version_of(name)) for name in _PACKAGES)]), "", sep="\n")

    rows = [("backend", "calls", "usable")]
    for name in BACKENDS:
        reasons = {
            kind: backend_for(name, spec).unsupported(spec)
            for kind, spec in _typical_calls(target).items()
        }
        if name in ("cuda", "triton"):
            reasons["quant"] = unsupported_quant(name, target)
        for reason in dict.fromkeys(reasons.values()):
            kinds = [kind for kind in reasons if reasons[kind] == reason]
            calls = "all" if len(kinds) == len(reasons) else ", ".join(kinds)
            rows.append((name, calls, f"no: {reason}" if reason else "yes"))
    print(*table(rows), "", sep="\n")
    print("vLLM plug-in:", unusable_vllm() or "pick it with --attention-backend CUSTOM")
