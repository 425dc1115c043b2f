"""`FusionPass` under AOTInductor, and Inductor's C++ wrapper. Both call our ops their own way."""

import re
import subprocess
import sys
import zipfile

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import fa_fused
from fa_kernels.kv_cache.op import UNPACK
from fa_kernels.kv_cache.reference.fp8_cache import pack
from support import linears, numerics, programs
from support.compiling import DEVICE, PLAN, random_qkv
from support.paging import paged

SLOT = "post_grad_custom_pre_pass"
LOAD = """
import sys, torch, fa_fused
inputs = torch.load(sys.argv[2])
torch.save(torch._inductor.aoti_load_package(sys.argv[1])(*inputs), sys.argv[2])
"""


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def packaged(function, inputs, folder, dynamic_shapes=None, **settings):
    """The path of the package, and the names of our ops in it."""
    exported = torch.export.export(Program(function), tuple(inputs), dynamic_shapes=dynamic_shapes)
    path = torch._inductor.aoti_compile_and_package(
        exported,
        package_path=str(folder / "model.pt2"),
        inductor_configs={SLOT: fa_fused.FusionPass(strict=True, **PLAN, **settings)},
    )
    with zipfile.ZipFile(path) as package:
        texts = [package.read(name) for name in package.namelist() if name.endswith(".json")]
    return path, set(re.findall(r"fa_fused::(\w+)", b"".join(texts).decode()))


def causal(q, k, v):
    return programs.attend(q, k, v, is_causal=True, enable_gqa=True)


def test_a_package_runs_at_other_lengths_in_a_fresh_process(tmp_path):
    length = {2: torch.export.Dim.DYNAMIC}
    path, ops = packaged(causal, random_qkv(kv_heads=2), tmp_path, ((length,) * 3,))
    assert ops == {"attention"}
    inputs, file = random_qkv(kv_heads=2, q_len=600), tmp_path / "tensors.pt"
    torch.save(inputs, file)
    subprocess.run([sys.executable, "-c", LOAD, path, file], check=True)
    assert numerics.relative_error(torch.load(file), causal(*inputs)) < numerics.MODEL_DTYPE


def rotated(x, cos, sin):
    return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin


def prefill(q, k, v, bias, cos, sin, hidden):
    out = programs.per_token(programs.attend(rotated(q, cos, sin), rotated(k, cos, sin), v, bias))
    normed = programs.per_token(F.rms_norm(hidden, (64,), eps=1e-6))
    return *out, *normed


def prefill_inputs():
    angles = torch.rand(40, 32).repeat(1, 2) * 6
    more = torch.randn(40, 40), angles.cos(), angles.sin(), torch.randn(9, 64)
    return *random_qkv(dim=64), *(x.to(DEVICE, torch.bfloat16) for x in more)


def decode(q, k, v, cos, sin, *layers):
    outputs = []
    for k_cache, v_cache, length in (layers[:3], layers[3:]):
        position = torch.arange(1, device=DEVICE) + length
        k_cache.index_copy_(2, position, rotated(k, cos, sin))
        v_cache.index_copy_(2, position, v)
        visible = torch.arange(40, device=DEVICE) <= position[:, None]
        q = F.scaled_dot_product_attention(rotated(q, cos, sin), k_cache, v_cache, visible)
        length.add_(1)
        outputs.append(q)
    return outputs


def decode_inputs():
    angles = (torch.rand(1, 32).repeat(1, 2) * 6).to(DEVICE, torch.bfloat16)
    layers = [(*random_qkv(dim=64)[1:], torch.tensor(n, device=DEVICE)) for n in (7, 20)]
    return *random_qkv(q_len=1, dim=64), angles.cos(), angles.sin(), *layers[0], *layers[1]


def serve(q, k_cache, v_cache, tables, lengths):
    scales = {"k_scale": 0.5, "v_scale": 2}
    fa_fused.append_kv(q[:, :2], q[:, 2:], k_cache, v_cache, tables[:, 0] * 16, **scales)
    options = {"window": 30, "scale": 1, "softcap": 2, **scales}
    return fa_fused.paged_attention(q, k_cache, v_cache, tables, lengths, **options)


def serve_inputs():
    k_cache, v_cache, *rest = paged([torch.randn(2, n, 2, 64).unbind() for n in (40, 2)])
    caches = (cache.contiguous() for cache in (k_cache, v_cache))
    return torch.randn(2, 4, 64).to(DEVICE, torch.float16), *caches, *rest


def unpack(codes, scales):
    return UNPACK(codes, scales, None, torch.bfloat16)


def project(x, *tensors):
    weights = tensors[:2], tensors[2:]
    normed = F.rms_norm(x, x.shape[1:], eps=1e-6)
    return [linears.linear(normed, weight, "static") for weight in weights]


def project_inputs():
    weights = [x for width in (32, 64) for x in linears.random_weight(width, 64, "static")]
    return torch.randn(1, 64).to(DEVICE, torch.bfloat16), *weights


def denoise(text, image, cos, sin, hidden, modulation):
    streams = [F.rms_norm(x, (64,), eps=1e-6) for x in (text, image)]
    q = rotated(torch.cat(streams, 2), cos, sin)
    out = F.scaled_dot_product_attention(q, q, q)
    gate, weight, shift = modulation.chunk(3, 1)
    total = hidden[0] + gate * hidden[1]
    return out, total, *programs.per_token(F.layer_norm(total, (64,)) * (1 + weight) + shift)


def denoise_inputs():
    streams = (random_qkv(q_len=tokens, dim=64)[0] for tokens in (8, 32))
    more = (torch.randn(shape).to(DEVICE, torch.bfloat16) for shape in ((2, 2, 9, 64), (2, 3, 64)))
    return *streams, *prefill_inputs()[4:6], *more


PROGRAMS = {
    "diffusion": (denoise, denoise_inputs, {"join_streams", "attention", "quantize"}),
    "linears": (project, project_inputs, {"linear"}),
    "prefill": (prefill, prefill_inputs, {"rope", "summarize_mask", "attention", "quantize"}),
    "decode": (decode, decode_inputs, {"rope_and_store", "attention", "advance_counters"}),
    "serving": (serve, serve_inputs, {"append_to_caches", "routed_paged_attention"}),
    "unpacking": (unpack, lambda: pack(random_qkv(dim=64)[0], None), {"unpack_cache"}),
}


def assert_runs_like(ours, function, inputs):
    """The results and the inputs, which may be written to."""
    copies = [x.clone() for x in inputs]
    results = tree_leaves((ours(*inputs), inputs)), tree_leaves((function(*copies), copies))
    for result, expected in zip(*results, strict=True):
        assert result.dtype == expected.dtype
        if not result.is_floating_point():
            assert torch.equal(result, expected)
        else:  # a paged cache holds NaN where no token is
            result, expected = (x.double().nan_to_num(0) for x in (result, expected))
            assert numerics.relative_error(result, expected) < numerics.FP8_BOTH


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_package_agrees_with_eager(name, tmp_path):
    function, make_inputs, expected_ops = PROGRAMS[name]
    path, ops = packaged(function, make_inputs(), tmp_path, fp8_attention="always")
    assert ops >= expected_ops
    assert_runs_like(torch._inductor.aoti_load_package(path), function, make_inputs())


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_cpp_wrapper_agrees_with_eager(name):
    function, make_inputs, _ = PROGRAMS[name]
    backend = fa_fused.backend(strict=True, fp8_attention="always", **PLAN)
    compiled = torch.compile(function, backend=backend, options={"cpp_wrapper": True})
    assert_runs_like(compiled, function, make_inputs())
