"""`fa_fused.compare`."""

import copy
import dataclasses
import logging
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fa_fused
from fa_fused.common import torch_private
from fa_fused.comparison.metrics import Baseline
from fa_fused.scaled_linear import ScaledLinear
from support import numerics
from support.compiling import DEVICE, PLAN, explain, random_qkv
from support.decoders import tiny_decoder, transformers

ALWAYS = {"fp8_attention": "always", **PLAN}


def written_out(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


class Attention(nn.Module):
    """``sharpness`` scales its queries, and so its error. ``gain`` scales its output."""

    def __init__(self, sharpness=1.0, gain=1.0, attend=F.scaled_dot_product_attention):
        super().__init__()
        self.qkv, self.out = nn.Linear(64, 192, bias=False), nn.Linear(64, 64, bias=False)
        self.qkv.weight.normal_(0, 1 / 8)[:64] *= sharpness
        self.out.weight.normal_(0, gain / 8)
        self.attend = attend

    def forward(self, x):
        q, k, v = self.qkv(F.rms_norm(x, (64,)))[:, None].chunk(3, -1)
        return self.out(self.attend(q, k, v)[:, 0])


class Block(nn.Module):
    def __init__(self, *args):
        super().__init__()
        self.attn = Attention(*args)

    def forward(self, x):
        return x + self.attn(x)


class Stack(nn.Module):
    def __init__(self, *blocks, breaks=False):
        super().__init__()
        self.blocks, self.breaks = nn.ModuleList(Block(*each) for each in blocks), breaks
        self.to(DEVICE, torch.bfloat16).eval()

    def forward(self, x):
        for block in self.blocks:
            if self.breaks:
                torch._dynamo.graph_break()
            x = block(x)
        return x


def states(tokens=48):
    return torch.randn(2, tokens, 64).to(DEVICE, torch.bfloat16)


def uneven(**options):
    return Stack((1, 0.3), (1, 0), (8, 0.5), (4, 0.3), **options)


def compare(model, *args, **settings):
    return fa_fused.compare(model, **ALWAYS | settings)(*args)


def test_the_error_and_the_budget_hold_in_a_real_compile():
    model, x = uneven(), states()
    result = compare(model, x)
    assert list(result.layers) == [f"blocks.{index}.attn" for index in (2, 3, 0, 1)]
    assert result.layers["blocks.1.attn"] == 0  # its output is multiplied by zero
    assert math.hypot(*result.layers.values()) == pytest.approx(result.error, rel=0.15)

    budget = 0.7 * result.error
    patterns = result.skip_layers(budget)
    assert patterns == ["blocks.2.attn"] and result.skip_layers(result.error) == []
    for skipped in ([], patterns):
        backend = fa_fused.backend(skip_layers=skipped, **ALWAYS)
        real = numerics.relative_error(torch.compile(model, backend=backend)(x), model(x))
        assert compare(model, x, skip_layers=skipped).error == pytest.approx(real, rel=0.1)
    assert real < budget


@pytest.mark.parametrize("breaks", [False, True])
def test_a_layers_figure_is_its_error_with_all_others_skipped(breaks):
    model, x = uneven(breaks=breaks), states()
    result = compare(model, x)
    alone = compare(model, x, skip_layers="blocks.[012]")
    assert alone.error == pytest.approx(result.layers["blocks.3.attn"], rel=0.2)
    assert alone.layers["blocks.3.attn"] == result.layers["blocks.3.attn"]
    assert alone.layers["blocks.2.attn"] == 0
    assert alone.skip_layers(0.9 * alone.error) == ["blocks.[012]", "blocks.3.attn"]


def test_the_rounding_of_fp8_linears_does_not_hide_a_layers_own_error():
    model, x = Stack((1, 0.05), (1, 1), (1, 1), (3, 0.3)), states()
    plain = compare(model, x).layers
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            model.set_submodule(name, ScaledLinear.quantizing(module, "token"))
    result = compare(model, x)
    assert len(result.report.linears) == 8
    assert result.layers == pytest.approx(plain, rel=0.25)


def test_it_traces_once(monkeypatch):
    traces, trace = [], torch_private.compile_up_to_our_pass
    monkeypatch.setattr(
        torch_private, "compile_up_to_our_pass", lambda *args: traces.append(1) or trace(*args)
    )
    result = compare(uneven(), states())
    assert len(result.skip_layers(0.3 * result.error)) == 2 and len(traces) == 1


def flex(q, k, v, mask):
    return flex_attention(q, k, v, block_mask=mask)


def branched(q, k, v):
    attend = lambda *qkv: F.scaled_dot_product_attention(*qkv).contiguous()  # noqa: E731
    return torch.cond(q.float().square().sum() > 0, attend, lambda q, k, v: v + 1, (q, k, v))


@pytest.mark.parametrize("function", [written_out, flex, branched])
def test_other_spellings_give_what_the_backend_does(function):
    args = random_qkv(1, 2, q_len=256, dim=64)
    if function is flex:
        args.append(create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 256, 256, device=DEVICE))
    result = compare(function, *args)
    real = explain(function, *args, fp8_attention="always").output
    assert result.error == pytest.approx(numerics.relative_error(real, function(*args)), rel=0.05)
    assert list(result.layers.values()) == pytest.approx([result.error], rel=0.05)
    assert result.error > 0.03 and len(result.skip_layers(0.02)) == 1


def test_a_module_that_is_called_twice_is_one_layer():
    model, x = Stack((4, 0.5)), states()

    def twice(x):
        return model(model(x))

    result = compare(twice, x)
    assert len(result.report.sites) == 2
    assert result.layers == {"blocks.0.attn": pytest.approx(result.error, rel=0.1)}
    patterns = result.skip_layers(result.error / 2)
    assert not any(site.fused for site in explain(twice, x, skip_layers=patterns).sites)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"fp8_attention": "auto"}, "neither the output nor the cache is FP8"),
        ({"fp8_attention": "never"}, "fp8_attention is 'never'"),
        ({"skip_layers": "*"}, "skip_layers names it"),
    ],
)
def test_it_says_when_no_layer_takes_8_bits(settings, reason, caplog):
    result = compare(Stack((), ()), states(), **settings)
    for text in (repr(result), caplog.text):
        assert "No attention layer takes 8 bits" in text and reason in text
    assert 0 < result.error < numerics.MODEL_DTYPE


def test_bad_input_and_a_budget_that_cannot_be_met(caplog):
    model, x = Stack((), ()), states()
    result = compare(model, x, skip_layers="block.0")
    assert "'block.0', which matches no layer of Stack" in caplog.text
    with pytest.raises(ValueError, match=r"with all attention skipped it is 0\.00"):
        result.skip_layers(1e-6)
    for budget in (-1, math.nan, "0.1", True, None):
        with pytest.raises(ValueError, match="max_error must be"):
            result.skip_layers(budget)
    model.blocks[0].attn.out.weight.mul_(2)
    with pytest.raises(RuntimeError, match="weights have changed"):
        result.skip_layers(0.1)
    with pytest.raises(ValueError, match="floating-point tensors"):
        compare(lambda x: x.argmax(), x)
    with pytest.raises(TypeError, match="a module or a function"):
        fa_fused.compare("a name")
    with pytest.raises(ValueError, match="unknown fa_fused setting"):
        fa_fused.compare(model, fp8=True)


class Stateful(Stack):
    def __init__(self):
        super().__init__((), ())
        self.register_buffer("total", states())
        self.history = []

    def forward(self, x):
        self.history.append(None)
        x.mul_(2)
        self.total.add_(super().forward(x + torch.randn_like(x)))
        return self.total


def test_the_model_its_inputs_and_the_random_state_stay_as_they_were():
    model = Stateful()
    with torch.enable_grad():
        x = states().requires_grad_() * 1  # which deepcopy refuses
    before = [x.clone(), model.total.clone(), torch.get_rng_state()]
    before += [torch.cuda.get_rng_state()] if DEVICE == "cuda" else []
    result = compare(model, x)
    result.skip_layers(0.9 * result.error)
    after = [x, model.total, torch.get_rng_state()]
    after += [torch.cuda.get_rng_state()] if DEVICE == "cuda" else []
    assert all(map(torch.equal, before, after)) and not model.history
    assert 0.002 < result.error < 0.05  # so each run drew the same numbers, from the same state
    assert numerics.relative_error(result.report.output, model(x)) == pytest.approx(result.error)


@pytest.mark.parametrize("way", ["in place", "wrapped", "by forward"])
def test_a_compiled_model_keeps_its_graphs_and_its_recompiles(way):
    model, graphs = Stack((), (4,), breaks=True), []
    inputs = [states(tokens) for tokens in (16, 24, 32, 40)]
    plain = compare(model, inputs[1])
    how = {"backend": lambda graph, _: graphs.append(graph) or graph, "dynamic": False}
    for index, block in enumerate(model.blocks):
        if way == "in place":
            block.compile(**how)
        elif way == "wrapped":
            model.blocks[index] = torch.compile(block, **how)
        else:
            block.forward = torch.compile(block.forward, **how)
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        model(inputs[0])
        assert compare(model, inputs[1]).layers == plain.layers
        compare(model, inputs[2])
        model(inputs[0])
        assert len(graphs) == 1
        model(inputs[3])
        assert len(graphs) == 2


def test_a_language_models_figures_leave_padding_out():
    model, tokens = tiny_decoder(), torch.randint(1, 64, (2, 24), device=DEVICE)
    is_real = torch.arange(24, device=DEVICE) >= torch.tensor([[0], [15]], device=DEVICE)
    result = compare(model, tokens, is_real.long())
    eager = model(tokens, is_real.long(), labels=tokens.where(is_real & is_real.roll(1, 1), -100))
    found, expected = result.report.output.logits[is_real], eager.logits[is_real]
    q, p = found.double().log_softmax(1), expected.double().log_softmax(1)
    assert result.error == pytest.approx(numerics.relative_error(found, expected))
    assert result.kl == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=0.01)
    assert result.top_token_agreement == pytest.approx(
        (p.argmax(1) == q.argmax(1)).float().mean().item()
    )
    assert result.eager_perplexity == pytest.approx(eager.loss.exp().item(), rel=1e-4)
    assert result.perplexity != result.eager_perplexity and "perplexity" in repr(result)


def test_an_optimized_model_and_its_cache():
    model, tokens = tiny_decoder(), torch.randint(1, 64, (1, 24), device=DEVICE)
    cache = transformers.StaticCache(model.config, max_cache_len=32)
    model(tokens[:, :8], past_key_values=cache)
    kept = copy.deepcopy(cache)
    forward = fa_fused.optimize(model, **PLAN).forward
    result = fa_fused.compare(model, **ALWAYS)(tokens[:, 8:], past_key_values=cache)
    assert set(result.layers) == {f"model.layers.{index}.self_attn" for index in (0, 1)}
    assert len(result.report.linears) == 14 and 0.01 < result.error < 0.2
    assert cache.get_seq_length() == 8 and torch.equal(cache.layers[0].keys, kept.layers[0].keys)
    assert model.forward is forward and not fa_fused.report_of(model).sites


def fused_layers(report):
    return {site.layer for site in report.sites if site.fused}


def test_it_takes_the_settings_that_optimize_was_given_unless_it_has_its_own():
    model, x = Stack((), ()), states()
    fa_fused.optimize(model, False, qk_format="int8", skip_layers="blocks.0", **ALWAYS)
    for each in (model, lambda x: model(x)):
        sites = fa_fused.compare(each)(x).report.sites
        assert [site.query_dtype for site in sites] == [torch.bfloat16, torch.int8]
    sites = fa_fused.compare(model, qk_format="fp8", skip_layers=[])(x).report.sites
    assert [site.query_dtype for site in sites] == [torch.float8_e4m3fn] * 2
    fa_fused.optimize(model, False, **PLAN)
    assert len(fused_layers(fa_fused.compare(model)(x).report)) == 2


@pytest.mark.parametrize("pattern", ["attn", "blocks.1.attn"])
def test_it_skips_the_layers_that_blocks_compiled_one_by_one_skip(pattern, caplog):
    model, x = Stack((), ()), states()
    model._repeated_blocks = ["Block"]
    fa_fused.optimize(model, False, skip_layers=pattern, **ALWAYS)(x)
    running = fused_layers(fa_fused.report_of(model))
    assert running == (set() if pattern == "attn" else {"blocks.0.attn"})
    assert fused_layers(fa_fused.compare(model)(x).report) == running
    assert not fused_layers(fa_fused.compare(model.blocks[1])(x).report)
    assert "matches no layer" not in caplog.text


def test_parts_that_were_optimized_apart():
    model, x = Stack((), ()), states()
    fa_fused.optimize(model.blocks[0], False, skip_layers="attn", **ALWAYS)
    fa_fused.optimize(model.blocks[1], False, qk_format="int8", **ALWAYS)
    with pytest.raises(ValueError, match="qk_format='fp8' and 'int8'; pass qk_format"):
        fa_fused.compare(model)(x)
    assert fused_layers(fa_fused.compare(model, qk_format="fp8")(x).report) == {"blocks.1.attn"}


def test_a_cache_that_a_function_refers_to_stays_as_it_was():
    model, tokens = tiny_decoder(num_hidden_layers=1), torch.randint(64, (1, 9), device=DEVICE)
    cache = model(tokens).past_key_values
    result = compare(lambda x: model(x, past_key_values=cache).logits, tokens)
    assert cache.get_seq_length() == 9 and 0.005 < result.error < 0.1


def test_a_diffusers_model():
    model, run = pytest.importorskip("support.diffusion").tiny_denoiser("Wan")
    config, expected = dict(model.config), run()
    result = compare(run)
    assert set(result.layers) == {"blocks.0.attn1", "blocks.0.attn2"} and result.kl is None
    assert result.error == pytest.approx(numerics.relative_error(result.report.output, expected))
    assert dict(model.config) == config


@dataclasses.dataclass
class Output:
    parts: object


@pytest.mark.parametrize(
    ("expected", "found", "error"),
    [
        ([[300.0, 400.0], [3.0, 4.0]], [[300.0, 400.0], [3.0, 5.0]], 0.2),  # the worst counts
        ([[3.0, 4.0, -math.inf, math.nan]], [[3.0, 5.0, -math.inf, math.nan]], 0.2),
        ([[3.0, 4.0], [1.0]], [[3.0, 4.0], [math.nan]], math.inf),
        ([[0.0], [1.0]], [[0.0], [1.0]], 0),
        ([[0.0]], [[1.0]], math.inf),
        ([[1e30, 0.0]], [[1e30, 1e29]], 0.1),
    ],
)
def test_the_error_of_any_output(expected, found, error):
    def nested(rows):
        return {"a": Output([*map(torch.tensor, rows), None, torch.tensor(3), "text"])}

    assert Baseline(nested(expected), {}).error(nested(found)) == pytest.approx(error)


def test_the_plot_has_a_bar_for_each_layer():
    pytest.importorskip("matplotlib")
    result = compare(Stack((), (4,)), states())
    (axes,) = result.plot().axes
    names = [label.get_text() for label in axes.get_yticklabels()]
    assert dict(zip(names, (bar.get_width() for bar in axes.patches), strict=True)) == result.layers


@pytest.mark.download
def test_smollm2_with_one_layers_queries_scaled_up():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    # Its first layers alone, to save time.
    model.model.layers = model.model.layers[:8]
    model.model.layers[5].self_attn.q_proj.weight.mul_(16)
    text = transformers.AutoTokenizer.from_pretrained(name)(logging.Logger.__doc__)
    tokens = torch.tensor([text.input_ids[:128]], device=DEVICE)
    result = fa_fused.compare(model.to(DEVICE), **ALWAYS)(tokens, use_cache=False)
    assert next(iter(result.layers)) == "model.layers.5.self_attn"
    patterns = result.skip_layers(0.9 * result.error)
    assert patterns[0] == "model.layers.5.self_attn" and len(patterns) < 3
