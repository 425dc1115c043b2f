"""Our pass inside vLLM's own compiler, on a layer that is made of vLLM's own parts."""

import re

import pytest
import torch
from expecttest import assert_expected_inline

from fa_fused.graph.render import render
from fa_fused.vllm import schemes
from fa_kernels.quant.scheme import QuantScheme
from support import linears, numerics
from support.compiling import DEVICE
from support.engines import Pages, engine_config, vllm

WIDTH = 256
STEPS = [{0: 70, 1: 7}, {0: 1, 1: 1, 2: 5}, {0: 1}]  # for vLLM's kernel, ours, and ours alone


class Linear(torch.nn.Module):
    """The calls of vLLM's CUTLASS linears."""

    def __init__(self, width, scheme, by_kernel=False, has_bias=False):
        from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
        from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

        super().__init__()
        group = {"token": GroupShape.PER_TOKEN, "group": GroupShape(1, 128)}
        self.quant = QuantFP8(scheme == "static", group.get(scheme, GroupShape.PER_TENSOR))
        self.scheme, self.by_kernel = scheme, by_kernel
        form = {"token": "row", "group": "block"}.get(scheme, "tensor")
        with torch.device("cpu"):
            codes, scale = linears.random_weight(width, WIDTH, form)
        self.weight, self.scale = codes.T, (scale.T if form == "block" else scale).float()
        self.input_scale = torch.tensor([0.03], dtype=torch.float32) if scheme == "static" else None
        self.bias = torch.randn(width) if has_bias else None

    def quantized(self, x):
        if not self.by_kernel:
            codes, scales = self.quant.forward_native(x, self.input_scale)
            return codes, scales.T.contiguous().T if self.scheme == "group" else scales
        if self.scheme == "token":
            return self.quant.forward_cuda(x)
        codes = torch.empty_like(x, dtype=self.weight.dtype)
        scales = x.new_empty(WIDTH // 128, x.shape[0], dtype=torch.float32).T
        options = 128, 1e-10, -448.0, 448.0, False, True, False
        torch.ops._C.per_token_group_fp8_quant(x, codes, scales, *options)
        return codes, scales

    def forward(self, x):
        codes, scales = self.quantized(x)
        ops = vllm._custom_ops
        return ops.cutlass_scaled_mm(codes, self.weight, scales, self.scale, x.dtype, self.bias)


def decoder_layer(config, scheme, by_kernel=False, norm="RMSNorm"):
    from vllm.compilation.decorators import support_torch_compile
    from vllm.model_executor.layers import activation, attention, layernorm

    @support_torch_compile(dynamic_arg_dims={"x": 0})
    class Layer(torch.nn.Module):
        def __init__(self, *, vllm_config, prefix=""):
            super().__init__()
            self.norms = torch.nn.ModuleList(getattr(layernorm, norm)(WIDTH) for _ in range(2))
            for each in self.norms:
                each.weight.uniform_(0.3, 1.3)
            self.qkv = Linear(2 * WIDTH, scheme, by_kernel, has_bias=scheme != "group")
            self.out, self.down = (Linear(WIDTH, scheme, by_kernel) for _ in range(2))
            self.gate_up = Linear(2 * WIDTH, scheme, by_kernel)
            cache = vllm_config.cache_config
            self.attention = attention.Attention(4, 64, 0.02, 2, cache_config=cache, prefix="layer")

        def forward(self, x: torch.Tensor):
            q, k, v = self.qkv(self.norms[0](x)).split([WIDTH, WIDTH // 2, WIDTH // 2], 1)
            normed, total = self.norms[1](self.out(self.attention(q, k, v)), x.clone())
            return self.down(activation.SiluAndMul.forward_native(self.gate_up(normed))), total

    return Layer(vllm_config=config)


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Checks the compiled layer against itself uncompiled. Returns the outcomes and the graphs."""
    from fa_fused.vllm.fusion_pass import VllmPass

    outcomes, graphs, rewrite = [], [], VllmPass._rewrite

    def noting(self, graph):
        found = rewrite(self, graph)
        outcomes.extend(found), graphs.append(render(graph))
        return found

    def run(scheme, has_attention=False, **options):
        compilation = {"mode": 3, "backend": "inductor", "cudagraph_mode": "NONE"}
        compilation |= {"custom_ops": ["none"], "use_inductor_graph_partition": has_attention}
        compilation |= {"compile_sizes": [], "pass_config": {"fuse_rope_kvcache_cat_mla": False}}
        compilation |= options.pop("compilation", {})
        arguments = {"kv_cache_dtype": "fp8", "compilation_config": compilation}
        with engine_config(tmp_path, **arguments) as config:
            layer = decoder_layer(config, scheme, **options)
            pages = Pages(config, layer.attention)
            for counts in STEPS:
                x = torch.randn(sum(counts.values()), WIDTH)
                with pages.step(counts):
                    errors = map(numerics.relative_error, layer(x), layer.forward(x))
                    assert max(errors) < 0.12
        return outcomes, graphs

    monkeypatch.setattr(VllmPass, "_rewrite", noting)
    if DEVICE == "cpu":  # that pass names kernels which are not here
        name = "vllm.compilation.passes.utility.fix_functionalization.FixFunctionalizationPass"
        monkeypatch.setattr(f"{name}.__call__", lambda *_: None)
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    with torch._inductor.config.patch(fx_graph_cache=False):  # a hit would skip the pass
        yield run


LINEARS = [
    "rms_norm + quant + linear",
    "quant + linear",
    "add + rms_norm + quant + linear",
    "silu + quant + linear",
]


@pytest.mark.parametrize(("scheme", "norm"), [("static", "GemmaRMSNorm"), ("tensor", "RMSNorm")])
def test_each_linear_takes_its_quant_and_its_norm(compiled, scheme, norm):
    outcomes, graphs = compiled(scheme, norm=norm)
    assert outcomes == LINEARS
    assert not any(name in "".join(graphs) for name in ("reciprocal", "add(", "cutlass"))


def test_attention_takes_a_quant_by_token(compiled):
    outcomes, (graph,) = compiled("token", has_attention=True)
    assert outcomes == ["attention + token quant", LINEARS[0], "linear", *LINEARS[2:]]
    graph = graph.replace(", emulate='sm90'", "").replace(", strict=True", "")
    assert_expected_inline(
        re.sub(r" scale_min=[\d.e-]+|^in.*\n", "", graph, flags=re.M),
        """\
t0: bf16[s0,512] = fa_fused.vllm_linear(in0, codes=view(in1), scale=in2, bias=in3, norm_weight=in4, weights_are_ready=True, scheme='token', producer='rms_norm', eps=1e-06)
t1: bf16[s0,256], bf16[s0,128], bf16[s0,128] = split_with_sizes(t0[0], [256, 128, 128], 1)
t2: e4m3[s0,4,64] = empty([s0, 4, 64])
t3: f32[s0,1] = empty([s0, 1])
t4: bf16[0] = vllm.unified_kv_cache_update(view(t1[1]), view(t1[2]), in5)
t5: e4m3[s0,4,64], f32[s0,1] = vllm.unified_attention_with_output(view(t1[0]), view(t1[1]), view(t1[2]), t2, in5, output_block_scale=t3, kv_cache_dummy_dep=t4)
t6: bf16[s0,256] = fa_fused.vllm_linear(view(t5[1]), t5[2], view(in6), in7, weights_are_ready=True)
t7: bf16[s0,512], bf16[s0,256] = fa_fused.vllm_linear(t6[0], codes=view(in8), scale=in9, other=in0, norm_weight=in10, weights_are_ready=True, scheme='token', producer='rms_norm', eps=1e-06)
t8: bf16[s0,256] = slice(t7[0], 1, 0, 256)
t9: bf16[s0,256] = slice(t7[0], 1, 256, 9223372036854775807)
t10: bf16[s0,256] = fa_fused.vllm_linear(t8, codes=view(in11), scale=in12, other=t9, weights_are_ready=True, scheme='token', producer='silu')
return t10[0], t7[1]""",
    )


@pytest.mark.parametrize(
    ("scheme", "by_kernel"), [("token", True), ("group", False), ("group", True)]
)
def test_attention_takes_vllms_other_dynamic_quants(compiled, scheme, by_kernel):
    outcomes, (graph,) = compiled(scheme, has_attention=True, by_kernel=by_kernel)
    assert outcomes[0] == f"attention + {scheme} quant"
    assert graph.count("_fp8_quant(" if by_kernel else "fa_fused.quantize(") == 3
    assert ("linear left to vLLM, as its scales are by block" in outcomes) == (scheme == "group")


@pytest.mark.gpu
def test_vllms_own_pass_gives_attention_a_static_quant(compiled):
    fusing = {"pass_config": {"fuse_attn_quant": True}}
    assert compiled("static", True, compilation=fusing)[0][0] == "attention + static quant"


def test_a_quant_by_tensor_stays_apart_and_the_users_own_pass_still_runs(compiled):
    from vllm.compilation.passes.inductor_pass import CallableInductorPass

    own = CallableInductorPass(lambda graph: seen.append(graph), uuid="own")
    seen, options = [], {"inductor_compile_config": {"post_grad_custom_post_pass": own}}
    outcomes, _ = compiled("tensor", has_attention=True, compilation=options)
    assert outcomes[0].startswith("attention without its quant, as its scheme is not")
    assert outcomes[1:] == LINEARS and len(seen) == 1


def test_a_fault_of_ours_leaves_the_graph_as_it_was(compiled, monkeypatch, caplog):
    monkeypatch.setenv("FA_FUSED_STRICT", "0")
    monkeypatch.setattr("fa_fused.vllm.fusion_pass.lower_linears", lambda *_: 1 / 0)
    assert compiled("token") == ([], []) and "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("scheme", "shape"),
    [
        (QuantScheme("token", scale_min=1 / 448 / 512), (1,)),
        (QuantScheme("group", group_size=64, scale_min=1 / 448 / 512), (4,)),
        (QuantScheme("group", group_size=128, scale_min=1e-10 / 448), (2, 1)),
        (QuantScheme("token"), None),
        (QuantScheme("token", scale_min=1 / 448 / 512, divisor=224.0), None),
        (QuantScheme("token", torch.float8_e5m2, scale_min=1 / 448 / 512), None),
    ],
)
def test_the_shape_of_the_scales_tells_the_scheme(scheme, shape):
    assert schemes.token_shape_of(scheme, 256) == shape
    if shape:
        told = QuantScheme.parse(schemes.scheme_of((9, *shape), 256))
        assert (told.group_size, told.scale_min) == pytest.approx(
            (scheme.group_size, scheme.scale_min), rel=1e-6, abs=0
        )
