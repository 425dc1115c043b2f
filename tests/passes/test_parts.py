"""Attention whose output is split into runs of tokens before it is quantized."""

import pytest
import torch
from expecttest import assert_expected_inline

import fa_fused
from fa_fused.passes.parts import IN_KERNEL
from fa_fused.scaled_linear import ScaledLinear
from fa_kernels.attention.cuda import decode, prefill
from fa_kernels.attention.epilogue import TRITON_GROUPS
from support import numerics, programs
from support.compiling import DEVICE, PLAN, explain, explain_on_cpu, random_qkv
from support.programs import attend, dequantized

QUANTS = {
    "static": lambda x, scale: programs.static(x, scale.view(1, 1)),
    "token": lambda x, _: programs.per_token(x),
    "group": lambda x, _: programs.per_group(x),
    "tensor": lambda x, _: programs.per_tensor(x),
}


@torch.library.custom_op("test_parts::gemm_input", mutates_args=())
def gemm_input(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Dequantizes, and asks of its operands what ``_scaled_mm`` does."""
    assert all(x.is_contiguous() and x.data_ptr() % 16 == 0 for x in (codes, scales))
    return dequantized(codes, scales)


gemm_input.register_fake(lambda codes, _: codes.new_empty(codes.shape, dtype=torch.float32))


def inputs(batch=1, heads=4, device=DEVICE):
    """Each token has a magnitude of its own, so that another token's scale shows."""
    q, _, v = random_qkv(batch, heads, device=device)
    v = v * (torch.rand(batch, 1, 40, 1, device=device) + 0.1).bfloat16()
    return q, q * 2, v, torch.tensor([0.02], device=device)


def program_of(cut, quant, reader=gemm_input):
    def program(q, k, v, scale):
        return [reader(*quant(part.contiguous(), scale)) for part in cut(attend(q, k, v))]

    return program


def check(program, *arguments, **settings):
    report = explain(program, *arguments, strict=True, **settings)
    for ours, eager in zip(report.output, program(*arguments), strict=True):
        assert numerics.relative_error(ours, eager) < numerics.FP8_OUTPUT
    (site,) = report.sites
    assert site.fused and bool(report.quants) == (site.output_quant is None)
    return report


def two_streams(x):
    return x.split([12, 28], 1)


CUTS = {
    "split": two_streams,
    "slices": lambda x: (x[:, 12:], x[:, :12]),
    "from the end": lambda x: (x[:, -12:], x[:, :-12]),
    "chunks": lambda x: x.chunk(2, 1),
    "three": lambda x: (x[:, :12], x[:, 12:28], x[:, 28:99]),
    "by head": lambda x: [
        part.transpose(1, 2).flatten(2)
        for part in x.unflatten(2, (4, 32)).transpose(1, 2).split([12, 28], 2)
    ],
    "as rows": lambda x: x.flatten(0, 1).split([12, 28]),
}


@pytest.mark.parametrize(
    ("cut", "scheme"),
    [("split", "static"), ("split", "group"), *((cut, "token") for cut in CUTS)],
)
def test_parts_are_views_of_one_quant(cut, scheme):
    report = check(program_of(CUTS[cut], QUANTS[scheme]), *inputs())
    assert report.sites[0].output_quant.granularity == scheme
    assert "copy" not in report.graphs[0]


ODD, LAST = (lambda x: x.split([13, 27], 1)), (lambda x: [x[:, 12:]])
# name: (cut, scheme, batch, the reason if it does not fuse)
COSTS = {
    "a batch": (two_streams, "static", 3, None),
    "halves of the batch": (lambda x: x.chunk(2), "token", 4, None),
    "aligned groups": (ODD, "group", 1, None),
    "a part that is dropped": (LAST, "group", 1, None),
    "a batch, by token": (two_streams, "token", 3, "would have to be copied"),
    "a batch, with its scales": (two_streams, "group", 3, "would have to be copied"),
    "scales that are not aligned": (ODD, "token", 1, "would have to be copied"),
    "a second pass over dropped tokens": (LAST, "token", 1, "only some of its tokens"),
    "few rows": (lambda x: x.split([4, 36], 1), "token", 1, "few rows"),
    # Near misses.
    "a scale for each part": (two_streams, "tensor", 1, "its own amax"),
    "channels": (lambda x: x.chunk(2, 2), "token", 1, "plain runs of tokens"),
    "every other token": (lambda x: (x[:, ::2], x[:, 1::2]), "group", 1, "plain runs of tokens"),
    "rows that are no tokens": (
        lambda x: x.view(1, 80, 64).split([24, 56], 1),
        "token",
        1,
        "plain runs of tokens",
    ),
    "one is scaled": (lambda x: (x[:, :12] * 2, x[:, 12:]), "token", 1, "runs apart"),
}


@pytest.mark.parametrize("name", COSTS)
def test_it_fuses_only_what_commutes_and_pays(name):
    cut, scheme, batch, reason = COSTS[name]
    (site,) = check(program_of(cut, QUANTS[scheme]), *inputs(batch)).sites
    assert (site.output_quant is None) == bool(reason)
    assert (reason or "") in site.reason


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        (lambda x, scale: programs.static(x, scale * 2), "different static scales"),
        (lambda x, scale: ((x / scale).clamp(-9, 9).to(programs.E4M3), scale), "different schemes"),
        (QUANTS["group"], "different schemes"),
    ],
)
def test_parts_that_are_quantized_differently(second, reason):
    def program(q, k, v, scale):
        text, image = two_streams(attend(q, k, v))
        return gemm_input(*programs.static(text, scale)), gemm_input(*second(image, scale))

    (site,) = check(program, *inputs()).sites
    assert site.output_quant is None and reason in site.reason


def test_scales_that_are_not_aligned_are_copied_where_a_pass_is_saved():
    report = check(program_of(ODD, lambda x, _: programs.per_group(x, 32)), *inputs(heads=3))
    assert report.sites[0].output_quant and report.graphs[0].count("fa_fused.copy") == 1


def test_a_vendors_second_pass_is_not_followed_by_copies():
    program = program_of(two_streams, QUANTS["static"])
    (site,) = check(program, *inputs(3), attention_backend="cudnn").sites
    assert site.output_quant is None and "would have to be copied" in site.reason


def test_the_groups_that_count_as_free_need_no_second_pass():
    assert set(IN_KERNEL) <= set(prefill.QUANT_GROUPS) & set(decode.QUANT_GROUPS) & {*TRITON_GROUPS}


def test_the_setting_keeps_the_quants_apart():
    program = program_of(two_streams, QUANTS["group"])
    (site,) = explain(program, *inputs(), fuse_output_quant=False).sites
    assert site.output_quant is None and "fuse_output_quant is off" in site.reason


def test_scales_of_a_batch_that_inductor_reads_itself():
    program = program_of(two_streams, QUANTS["group"], dequantized)
    assert check(program, *inputs(3)).sites[0].output_quant


@pytest.mark.usefixtures("interpreted_on_cpu")
@pytest.mark.parametrize("batch", [1, 2])
def test_one_graph_serves_every_split(batch):
    def program(q, k, v, scale, text):
        def cut(x):
            return x.split([text.shape[0], x.shape[1] - text.shape[0]], 1)

        return program_of(cut, QUANTS["static"])(q, k, v, scale)

    backend = fa_fused.backend(strict=True, **PLAN)
    compiled = torch.compile(program, backend=backend, dynamic=True)
    for count, stance in ((13, "default"), (22, "fail_on_recompile")):
        arguments = *inputs(batch), torch.empty(count)
        with torch.compiler.set_stance(stance):
            results = compiled(*arguments)
        for ours, eager in zip(results, program(*arguments), strict=True):
            assert numerics.relative_error(ours, eager) < numerics.FP8_OUTPUT
    assert explain(program, *arguments, dynamic=True).sites[0].output_quant


def test_a_size_that_only_a_part_has_does_not_keep_the_original_attention():
    def program(q, k, v, scale):
        return program_of(lambda x: [x[:, : x.shape[1] // 3]], QUANTS["static"])(q, k, v, scale)

    report = check(program, *inputs(), dynamic=True)
    assert "only known from that part" in report.sites[0].reason
    assert "scaled_dot_product" not in report.graphs[0]


def test_inductor_gives_returned_parts_memory_of_their_own():
    def program(q, k, v, scale):
        return [programs.static(x, scale)[0] for x in two_streams(attend(q, k, v))]

    arguments = inputs()
    report = fa_fused.explain(program, strict=True, **PLAN)(*arguments)
    assert report.sites[0].output_quant
    for ours, eager in zip(report.output, program(*arguments), strict=True):
        assert (ours.storage_offset(), ours.untyped_storage().nbytes()) == (0, eager.numel())
        assert numerics.relative_error(ours.float(), eager.float()) < numerics.FP8_OUTPUT


@pytest.mark.parametrize("name", ["Flux", "SD3", "Qwen-Image"])
def test_the_joint_attention_of_diffusers(name, monkeypatch):
    from support import diffusion

    def one_sample(*shape):
        return torch.randn(1 if shape[0] == 2 else shape[0], *shape[1:]).to(DEVICE, torch.bfloat16)

    monkeypatch.setattr(diffusion, "_random", one_sample)
    monkeypatch.setattr(diffusion, "_text_mask", lambda: torch.arange(24, device=DEVICE)[None] < 9)
    model, step = diffusion.tiny_denoiser(name)
    attention = model.transformer_blocks[0].attn
    for path in ("to_out.0", "to_add_out"):
        linear = ScaledLinear.quantizing(attention.get_submodule(path), "token")
        attention.set_submodule(path, linear)
    report = explain(step, strict=True)
    assert (report.sites[0].output_quant.granularity, report.quants) == ("token", [])
    assert numerics.relative_error(report.output, step()) < 3 * numerics.MODEL_DTYPE


@pytest.mark.gpu
@pytest.mark.parametrize("linear_backend", ["torch", "auto"])
@pytest.mark.parametrize(("form", "batch"), [("token", 1), ("static", 1), ("static", 2)])
def test_the_parts_feed_real_matmuls(form, batch, linear_backend):
    plain = torch.nn.Linear(512, 256).to(DEVICE, torch.bfloat16)
    linear = ScaledLinear.quantizing(plain, "token" if form == "token" else "tensor")
    linear.input_scale = torch.tensor(0.002, device=DEVICE) if form == "static" else None

    def program(q, k, v):
        return [linear(part) for part in attend(q, k, v).split([76, 436], 1)]

    qkv = random_qkv(batch, q_len=512, dim=128)
    report = explain(program, *qkv, fp8_attention="always", linear_backend=linear_backend)
    assert (report.sites[0].output_quant.granularity, report.quants) == (form, [])
    for ours, eager in zip(report.output, program(*qkv), strict=True):
        assert numerics.relative_error(ours, eager) < numerics.FP8_BOTH


def test_snapshot():
    program = program_of(two_streams, QUANTS["token"])
    (graph,) = explain_on_cpu(program, *inputs(device="cpu"), target="sm90").graphs
    assert_expected_inline(
        graph,
        """\
in0: bf16[1,4,40,32]
in1: bf16[1,4,40,32]
in2: bf16[1,4,40,32]
t0: e4m3[1,4,40,32], f32[1,40,1] = fa_fused.attention(in0, in1, in2, scale=0.176777, backend='triton', query_dtype=bf16, output_quant='token scale_min=2.232142857142857e-15', emulate='sm90')
t1: e4m3[1,12,128] = slice(view(t0[0]), 1, 0, 12)
t2: f32[1,12,1] = slice(t0[1], 1, 0, 12)
t3: f32[1,12,128] = test_parts.gemm_input(t1, t2)
t4: e4m3[1,28,128] = slice(view(t0[0]), 1, 12, 40)
t5: f32[1,28,1] = slice(t0[1], 1, 12, 40)
t6: f32[1,28,128] = test_parts.gemm_input(t4, t5)
return t3, t6""",
    )
