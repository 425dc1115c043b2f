"""Every kernel compiles for real GPUs, and fits them, on a machine that has none."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import triton

import fa_kernels
from fa_kernels.runtime.target import NAMED_TARGETS

# A kernel that may start early has to wait before it touches memory.
STRICT_ORDER = "[^W]*|W.*"
# Two kernels follow one that finds K's statistics, which has waited for their other inputs. They
# load those inputs, wait, load the statistics or the centres, and only then store.
STATISTICS, OVERLAPPING_ORDER = {"statistics_kernel", "tiles.cu"}, "(L+WL+S+)*"


def build(target, *calls):
    """In a new process, because this one may have put Triton into interpreter mode."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, "-m", "support.build_kernels", target, json.dumps(calls)],
        cwd=Path(__file__).parents[1],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    built = json.loads(result.stdout.splitlines()[-1])
    for call in built:
        names = [kernel["name"] for kernel in call]
        for index, kernel in enumerate(call):
            assert kernel["shared"] <= NAMED_TARGETS[target].shared_memory, kernel
            order = STRICT_ORDER
            if names[index] in ("centres_kernel", "tiles.cu") and STATISTICS & {*names[:index]}:
                order = OVERLAPPING_ORDER
            assert re.fullmatch(order, kernel["accesses"]), kernel
    return [{kernel["name"]: kernel for kernel in call} for call in built]


def test_every_kernel_builds_for_sm90():
    calls = build(
        "sm90",
        {"q_len": 1024, "dim": 128, "fp8": True, "quant": "token"},
        {"q_len": 1024, "dim": 128, "mask": "keys", "quant": "static"},
        {"q_len": 1, "dim": 128, "mask": "keys", "quant": "group group_size=128"},
        {"q_len": 4, "dim": 64, "fp8": True, "cache": True, "quant": "tensor", "features": True}
        | {"fp8_cache": True},
        {"q_len": 1024, "dim": 256, "mask": "bias", "features": True},
        {"q_len": 1, "dim": 128, "fp8": True, "cache": True, "page": 64, "features": True},
        {"q_len": 40, "dim": 128, "fp8": True, "cache": True, "page": 16},
        {"q_len": 40, "dim": 128, "cache": True, "page": 16, "by": "trtllm"},
        {"op": "quant", "backend": "triton", "scheme": "tensor", "producer": "rms_norm"},
        {"op": "quant", "backend": "triton", "scheme": "group group_size=128", "producer": "gelu"},
        {"op": "heads", "place": "slot", "pairs": 64, "eps": 1e-6},
        {"op": "heads", "place": "position", "pairs": 16, "interleaved": True},
        {"op": "heads", "place": "run", "pairs": 64},
        {"q_len": 1024, "dim": 64, "fp8": "int8", "mask": "bias"},
        {"q_len": 4, "dim": 64, "fp8": True, "lse": True},
        {"op": "linear", "backend": "triton", "rows": 1, "form": "block"},
        {"op": "linear", "backend": "triton", "rows": 512},
        {"op": "quant", "backend": "triton", "scheme": "token", "producer": "layer_norm"},
        {"op": "heads", "place": "same", "pairs": 64, "eps": 1e-6, "spans_heads": True},
        {"op": "heads", "place": "same", "pairs": 0, "eps": 1e-6},
        {"op": "streams", "heads": 32, "dim": 128, "tables": 32, "spans_heads": True},
        {"op": "streams", "heads": 48, "dim": 64, "tables": 1, "layer_norm": True},
    )
    sources = Path(fa_kernels.__file__).parent.rglob("*.py")
    kernels = {
        name for path in sources for name in re.findall(r"def (\w+_kernel)\(", path.read_text())
    }
    assert {name for call in calls for name in call} - {"quant.cu"} == kernels
    fp8, model_dtype, decode = calls[0]["prefill_kernel"], calls[1]["prefill_kernel"], calls[2]
    assert fp8["mma"] == ["QGMMA"]
    # The register cap was tuned on Triton 3.6. Under it, 3.8 spills 20 registers.
    assert fp8["spills"] <= (0 if triton.__version__.startswith("3.6") else 96)
    assert (model_dtype["mma"], model_dtype["spills"]) == (["HGMMA"], 0)
    assert not any(call["heads_kernel"]["spills"] for call in calls if "heads_kernel" in call)
    assert (decode["decode_kernel"]["mma"], decode["decode_kernel"]["spills"]) == (["HMMA"], 0)


def test_every_cuda_kernel_builds_for_sm90():
    cuda = {"dim": 128, "fp8": True, "by": "cuda"}
    calls = build(
        "sm90",
        cuda | {"q_len": 1024},
        cuda | {"q_len": 4096, "kv_len": 4096, "sequences": 2, "cache": True, "page": 16},
        cuda | {"q_len": 1, "cache": True, "page": 64},
        {"op": "quant", "backend": "cuda", "scheme": "token"},
        {"op": "quant", "backend": "cuda", "scheme": "tensor", "producer": "rms_norm"},
        {"op": "quant", "backend": "cuda", "scheme": "group group_size=128", "producer": "gelu"},
        cuda | {"q_len": 1024, "dim": 256, "fp8": "int8", "mask": "bool", "quant": "static"},
        cuda | {"q_len": 1, "cache": True, "fp8_cache": True, "mask": "keys"},
        cuda | {"q_len": 40, "cache": True, "page": 16, "features": True},
        {"op": "quant", "backend": "cuda", "scheme": "token", "producer": "layer_norm"},
        {"op": "linear", "backend": "cuda", "rows": 1, "activation": "silu", "norm": True},
        {"op": "linear", "backend": "cuda", "rows": 32, "form": "block"},
        {"op": "linear", "backend": "cuda", "rows": 128, "activation": "gelu"},
        {"op": "linear", "backend": "cuda", "rows": 4096, "fast_accum": True},
        {"op": "quant", "backend": "cuda", "scheme": "token", "producer": "sigmoid"},
        cuda | {"q_len": 40, "dim": 64, "cache": True, "page": 16},
        cuda | {"q_len": 1024, "fp8": "int8"},
    )
    sources = {path.name for path in Path(fa_kernels.__file__).parent.rglob("*.cu")}
    assert {name for call in calls for name in call if name.endswith(".cu")} == sources
    # A step waits twice, and has two copies. More would mean that ptxas has serialized the MMAs.
    waits = [call[name]["waits"] for call in calls for name in call if name.endswith("prefill.cu")]
    assert waits == [4] * 6
    assert calls[0]["prefill.cu"]["spills"] == calls[0]["tiles.cu"]["spills"] == 0
    assert calls[16]["prefill.cu"]["spills"] == 0
    assert calls[2]["paged_decode.cu"]["spills"] == calls[7]["fp8_cache_decode.cu"]["spills"] == 0
    assert [kernel["spills"] for kernel in calls[1].values()] == [0, 0, 0]
    assert calls[3]["quant.cu"]["wide_loads"] >= 2
    assert [call["linear.cu"]["spills"] for call in calls[10:13]] == [0, 0, 0]
    assert calls[13]["gemm.cu"]["spills"] == 0
    assert calls[9]["quant.cu"]["spills"] == calls[14]["quant.cu"]["spills"] == 0
    assert calls[14]["quant.cu"]["wide_loads"] >= 4


def test_a_norm_of_short_rows_stores_only_its_scales_by_the_word():
    norm = {"op": "quant", "backend": "cuda", "producer": "rms_norm", "width": 1024}
    (call,) = build("sm90", norm | {"scheme": "group group_size=128"})
    assert call["quant.cu"]["word_stores"] == 2


@pytest.mark.parametrize("target", ["sm80", "sm89", "sm100", "sm120"])
def test_the_largest_tiles_fit_other_gpus(target):
    calls = [{"q_len": 1024, "dim": 256, "mask": "bias"}, {"q_len": 16, "dim": 256, "mask": "bias"}]
    calls.append({"q_len": 40, "dim": 256, "page": 16})
    if NAMED_TARGETS[target].has_fp8:
        calls.append({"q_len": 1024, "dim": 128, "fp8": True, "quant": "static"})
        calls.append({"q_len": 1, "dim": 256, "cache": True, "page": 16, "by": "cuda"})
        calls.append({"op": "quant", "backend": "cuda", "scheme": "token", "producer": "silu"})
        calls += [
            {"op": "linear", "backend": "triton", "rows": rows} for rows in (16, 32, 128, 512)
        ]
    assert all(build(target, *calls))
