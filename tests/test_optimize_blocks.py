"""`optimize` on diffusers' models: which blocks it compiles, and how it calls them."""

import copy

import pytest
import torch
from torch import nn

import fa_fused
from fa_fused.optimizing.regions import blocks_or_whole
from support import numerics
from support.compiling import DEVICE, PLAN
from support.diffusion import diffusers, tiny_denoiser

pytestmark = pytest.mark.usefixtures("interpreted_on_cpu")
FP8_BLOCKS = 0.035  # with its embedders in FP8 too, each of these models is further off


def optimized(model, **settings):
    return fa_fused.optimize(model, strict=True, **PLAN | settings)


@pytest.mark.parametrize(
    ("name", "stack", "graphs", "prologue"),
    [
        ("SD3", "transformer_blocks", 2, "norm + concat"),  # its last block drops the text
        ("Lumina 2", "layers", 1, "norm + rope"),
        ("PixArt", "transformer_blocks", 1, None),  # though its first input is transposed
    ],
)
def test_blocks_that_the_model_does_not_declare(name, stack, graphs, prologue):
    model, step = tiny_denoiser(name)
    exact = step()
    optimized(model)
    assert 0 < numerics.relative_error(step(), exact) < FP8_BLOCKS
    report = fa_fused.report_of(model)
    assert len(report.graphs) == graphs and {site.prologue for site in report.sites} == {prologue}
    linears = {path for path, x in model.named_modules() if isinstance(x, nn.Linear)}
    assert report.left.keys() == {path for path in linears if not path.startswith(f"{stack}.")}


@pytest.mark.parametrize(
    ("kind", "sizes", "count"),
    [
        ("SD3Transformer2DModel", {"num_layers": 24, "dual_attention_layers": range(13)}, 24),
        ("AuraFlowTransformer2DModel", {}, 4 + 32),
        ("FluxControlNetModel", {}, 19 + 38),  # and not its lists of single linears
        ("UNetSpatioTemporalConditionModel", {}, 1),
        ("UNet2DModel", {"down_block_types": ["AttnDownBlock2D"] * 4}, 1),
    ],
)
def test_full_size_models(kind, sizes, count):
    with torch.device("meta"):
        model = getattr(diffusers, kind)(**sizes)
    assert len(blocks_or_whole(model)) == count


class Block(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.up, self.down = nn.Linear(width, 64), nn.Linear(64, width)

    def forward(self, hidden_states, in_place=False):
        update = self.down(self.up(nn.functional.layer_norm(hidden_states, [self.up.in_features])))
        return hidden_states.add_(update) if in_place else hidden_states + update


class Stack(nn.Module):
    _repeated_blocks = ("Block",)

    def __init__(self, *widths):
        super().__init__()
        self.blocks = nn.ModuleList(map(Block, widths)).to(DEVICE, torch.bfloat16)

    def forward(self, x):
        return self.blocks[1](hidden_states=self.blocks[0](x))


def random(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def test_transposed_hidden_states_reach_the_blocks_in_rows():
    plain, x = Stack(64, 64), random(2, 64, 40).mT
    model = optimized(copy.deepcopy(plain))
    assert numerics.relative_error(model(x), plain(x)) < FP8_BLOCKS
    assert model.blocks[1](hidden_states=x).is_contiguous()
    report = fa_fused.report_of(model)
    assert len(report.graphs) == 1
    assert [each.producer for each in report.quants if "up" in each.layer] == ["layer_norm"] * 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_block_still_writes_to_its_transposed_input(mode):
    model = optimized(Stack(64, 64))
    with mode():
        x = random(2, 64, 40).mT
        before, result = x.clone(), model.blocks[0](x, in_place=True)
    assert torch.equal(x, result) and not torch.equal(x, before)


def test_blocks_of_other_widths_keep_static_sizes_and_their_names():
    class Levels(Stack):
        def forward(self, *inputs):
            return [block(x) for block, x in zip(self.blocks, inputs, strict=True)]

    model = optimized(Levels(64, 128, 64), skip_layers="blocks.2.up")
    model(random(2, 40, 64), random(2, 10, 128), random(2, 40, 64))
    report = fa_fused.report_of(model)
    assert sorted(graph.splitlines()[0] for graph in report.graphs) == [
        "in0: bf16[2,10,128]",
        *["in0: bf16[2,40,64]"] * 2,
    ]
    assert [x.layer for x in report.linears if x.reason == "skip_layers names it"] == [
        "blocks.2.up"
    ]


def test_blocks_stay_compiled_past_dynamos_limit():
    model = optimized(Stack(64, 64))
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        model(random(2, 40, 64)), model(random(1, 40, 64))
        assert torch._dynamo.config.recompile_limit == 1
    assert len(fa_fused.report_of(model).graphs) == 2


def test_a_lora_that_is_loaded_later_counts():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=16, target_modules=["to_v", "to_out.0"], init_lora_weights=False)
    results = []
    for prepare in (optimized, lambda model: model):
        torch.manual_seed(0)
        model, step = tiny_denoiser("PixArt")
        prepare(model)
        before = step()
        torch.manual_seed(0)
        peft.inject_adapter_in_model(config, model)
        results.append(step().float() - before.float())
    assert numerics.relative_error(*results) < 0.3
