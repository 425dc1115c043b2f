"""Runs in an environment that has fa-fused and no extras, away from the checkout."""

import importlib.metadata
import sys

import torch


def attend(q: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)


q = torch.randn(1, 2, 40, 64).half()
options = {"fa_fused.target": "sm90", "fa_fused.strict": True}
out = torch.compile(attend, backend="fa_fused", options=options)(q)  # through the entry point
torch.testing.assert_close(out, attend(q), atol=0.01, rtol=0)

fa_fused = sys.modules["fa_fused"]
model, x = torch.nn.Sequential(torch.nn.Linear(64, 64)).bfloat16(), torch.randn(8, 64).bfloat16()
exact = model(x)
fa_fused.optimize(model, target="sm90", strict=True)
assert 0 < (model(x) - exact).norm() / exact.norm() < 0.06
assert len(fa_fused.report_of(model).linears) == 1

assert fa_fused.__file__.startswith(sys.prefix)
shipped = {str(path) for path in importlib.metadata.files("fa-fused")}
assert {
    "fa_fused/py.typed",
    "fa_kernels/py.typed",
    "fa_kernels/attention/cuda/decode.cuh",
} <= shipped
assert {"fa_kernels/attention/cuda/prefill.cu", "fa_kernels/common/cuda/types.cuh"} <= shipped
assert any(path.endswith("/LICENSE") for path in shipped)
