"""`optimize` on each kind of model: what takes FP8, what is compiled, and what still works."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fa_fused
from support import numerics
from support.compiling import DEVICE, PLAN
from support.decoders import tiny_decoder, transformers
from support.generating import GRAPH, how, prompt

pytestmark = pytest.mark.usefixtures("interpreted_on_cpu")
FP8_MODEL = 0.1  # a few FP8 matmuls in a row, each of which costs about 0.04


def optimized(model, **options):
    return fa_fused.optimize(copy.deepcopy(model), strict=True, **PLAN | options)


def in_fp8(model):
    names = [name for name, x in model.named_parameters() if type(x).__name__ == "Float8Tensor"]
    return {name.removesuffix(".weight") for name in names}


def assert_rounded(result, exact):
    assert 0 < numerics.relative_error(result, exact) < FP8_MODEL


def mlp(dtype=torch.bfloat16):
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)).to(DEVICE, dtype)


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def generated(model, inputs, **options):
    options |= {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(**inputs, **options)


def assert_follows(output, plain, mask):
    """Each step's logits are those of the plain model on the same tokens."""
    mask = F.pad(mask, (0, 3), value=1)
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    exact = plain(output.sequences[:, :-1], attention_mask=mask, position_ids=positions).logits
    assert_rounded(torch.stack(output.logits, 1), exact[:, -4:])


def test_a_language_model_gets_fp8_linears_an_fp8_cache_and_our_loop():
    plain, inputs = tiny_decoder(), prompt()
    model = optimized(plain)
    assert_follows(generated(model, inputs), plain, inputs["attention_mask"])
    report = fa_fused.report_of(model)
    assert how(model) == ("fa_fused", GRAPH)
    assert len(in_fp8(model)) == 14 and {x.layer for x in report.linears} == in_fp8(model)
    assert report.left == {"lm_head": "it is part of the output head"} and "lm_head" in str(report)
    assert all(site.fused and site.output_quant for site in report.sites)
    assert any("k_centre=" in graph for graph in report.graphs)
    assert len(in_fp8(model.cpu())) == 14


def test_conv1d():
    plain, inputs = tiny_decoder("GPT2"), prompt()
    model = optimized(plain)
    assert_follows(generated(model, inputs), plain, inputs["attention_mask"])
    assert len(in_fp8(model)) == 8
    assert {x.layer for x in fa_fused.report_of(model).linears} == in_fp8(model)


def test_without_fp8_the_precision_stays(caplog):
    plain, inputs = tiny_decoder(), prompt()
    model = optimized(plain, fp8=False)
    ours, exact = (generated(each, inputs).logits[0] for each in (model, plain))
    assert numerics.relative_error(ours, exact) < 2 * numerics.MODEL_DTYPE
    sites = fa_fused.report_of(model).sites
    assert sites and all(site.fused and site.query_dtype == torch.bfloat16 for site in sites)
    assert not in_fp8(model) and model.lm_head.weight.requires_grad and not caplog.records


@pytest.mark.parametrize(
    ("model", "settings", "reason"),
    [
        (mlp, {"target": "sm80"}, "sm80 has no FP8"),
        (lambda: mlp().cpu(), {}, "move it to an NVIDIA GPU"),
        (lambda: mlp(torch.float32), PLAN, "cast it to bfloat16"),
        (lambda: nn.Linear(64, 7).to(DEVICE).bfloat16(), PLAN, "not multiples of 16"),
    ],
)
def test_where_fp8_cannot_be_had_it_says_so_and_compiles(model, settings, reason, caplog):
    plain = model()
    model, x = fa_fused.optimize(copy.deepcopy(plain), **settings), random(3, 64)
    x = x.to(next(plain.parameters()))
    assert numerics.relative_error(model(x), plain(x)) < numerics.MODEL_DTYPE
    assert reason in caplog.text and reason in str(fa_fused.report_of(model))
    assert not in_fp8(model) and model._compiled_call_impl


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_any_module_even_with_rows_of_zeros_and_gradients_on(dtype):
    plain, x = mlp(dtype), random(2, 20, 64, dtype=dtype)
    plain[0].weight[5] = x[1, 7] = 0
    model = optimized(plain)
    with torch.enable_grad():
        assert_rounded(model(x), plain(x))
    assert_rounded(model.forward(x), plain(x))  # which is not compiled
    assert [x.layer for x in fa_fused.report_of(model).linears] == ["0", "2"]


def mixed_mlp():
    conv1d = transformers.pytorch_utils.Conv1D(64, 128).to(DEVICE, torch.bfloat16)
    return nn.Sequential(*mlp()[:2], conv1d)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("asking", ["the input", "a bias"])
def test_gradients_pass_through_the_rounded_weights(asking, is_compiled):
    plain, x, gradients = mixed_mlp(), random(20, 64), []
    model = optimized(plain)
    for each in (model, plain):
        given = x.clone()
        leaf = (given if asking == "the input" else each[0].bias).requires_grad_()
        with torch.enable_grad():
            loss = (each if is_compiled else each.forward)(given).float().square().sum()
            gradients += torch.autograd.grad(loss, leaf)
    assert_rounded(*gradients)
    assert in_fp8(model) == {"0", "2"}


def test_a_lazy_linear_is_left():
    model = optimized(mlp().append(nn.LazyLinear(16, device=DEVICE, dtype=torch.bfloat16)))
    assert model(random(4, 64)).shape == (4, 16) and in_fp8(model) == {"0", "2"}


def test_an_empty_batch():
    model, x = optimized(mixed_mlp()), random(0, 20, 64)
    assert model(x).shape == model.forward(x).shape == (0, 20, 64)


def test_a_graph_break_in_a_loop_leaves_no_fp8_linear_uncompiled():
    class Breaking(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = layer(x)
                print(end="")
            return x

    plain, x = Breaking(*mlp()), random(20, 64)
    model = optimized(plain)
    assert_rounded(model(x), plain(x))
    assert [each.layer[0] for each in fa_fused.report_of(model).linears] == ["0", "2"]


@pytest.mark.gpu
def test_autocast():
    plain, x = nn.Sequential(nn.LayerNorm(64), *mlp()).to(DEVICE).bfloat16(), random(20, 64)
    model = optimized(plain)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_rounded(model(x), plain(x))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.hooked, self.read, self.tied, self.wide, self.own = (
            nn.Linear(64, 64) for _ in "abcde"
        )
        self.subclass, self.embedding = Doubled(64, 64), nn.Embedding(64, 64)
        self.embedding.weight = self.tied.weight
        self.hooked.register_forward_hook(lambda _, __, out: -out)
        self.own.forward = F.relu
        self.to(DEVICE, torch.bfloat16).wide.float()

    def gain(self):
        return self.read.weight.sum(0)

    def forward(self, x):
        x = self.subclass(self.hooked(x.to(self.hooked.weight.dtype))) * self.gain()
        return self.wide(self.own(self.tied(x)).float())


def test_modules_that_we_do_not_know_exactly_keep_their_behaviour_and_are_named():
    plain, x = Odd(), random(20, 64)
    model = optimized(plain)
    assert_rounded(model(x), plain(x))
    assert in_fp8(model) == {"hooked"}
    left = fa_fused.report_of(model).left
    words = {"read": "reads its weight", "tied": "tied", "wide": "float32", "own": "wrapped"}
    words["subclass"] = "Doubled"
    assert left.keys() == words.keys() and all(words[name] in left[name] for name in left)


class Lists(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(64, 64), mlp()]).to(DEVICE, torch.bfloat16)
        self.inner = Odd()


class ByVariable(Lists):
    def forward(self, x):
        first = self.blocks[0]
        return x @ first.weight.T


class ByIndex(Lists):
    def forward(self, x):
        return x * self.blocks[0].weight.norm()


class ByPath(Lists):
    def forward(self, x):
        return x * self.inner.hooked.weight.mean(0)


@pytest.mark.parametrize(
    ("kind", "read"), [(ByVariable, "blocks.0"), (ByIndex, "blocks.0"), (ByPath, "inner.hooked")]
)
def test_a_weight_that_is_read_from_further_away_stays(kind, read):
    plain, x = kind(), random(4, 64)
    model = optimized(plain)
    assert torch.equal(model.forward(x), plain(x))
    assert in_fp8(model) == {"blocks.0", "blocks.1.0", "blocks.1.2", "inner.hooked"} - {read}


@pytest.mark.parametrize("is_made_there", [False, True])
def test_its_state_dict_in_inference_mode(is_made_there):
    plain = mlp()
    with torch.inference_mode(is_made_there):
        model = optimized(plain)
    with torch.inference_mode():
        assert_rounded(model.state_dict()["0.weight"], plain[0].weight)


def test_the_parts_of_a_container_are_compiled_and_none_uses_up_anothers_graphs():
    model = optimized(nn.ModuleDict({"a": mlp(), "b": mlp()[:1]}))
    with torch._dynamo.config.patch(recompile_limit=1):
        model.a(model.a(random(4, 64))), model.b(random(4, 64))
    assert {x.layer for x in fa_fused.report_of(model).linears} == {"a.0", "a.2", "b.0"}


def test_it_can_be_moved_after_it_has_run():
    model, x = optimized(mlp()), random(20, 64)
    expected = model(x)
    fa_fused.compare(model)(x)
    assert torch.equal(model.cpu().to(DEVICE)(x), expected)


def test_an_encoder_keeps_its_head():
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.BertConfig(num_hidden_layers=1, vocab_size=64, **sizes)
    plain = transformers.BertForMaskedLM(config).to(DEVICE, torch.bfloat16).eval()
    model, inputs = optimized(plain), prompt(length=40)
    assert_rounded(model(**inputs).logits, plain(**inputs).logits)
    report = fa_fused.report_of(model)
    assert len(report.linears) == 6 and all(name.startswith("cls.") for name in report.left)
    assert [bool(site.output_quant) for site in report.sites] == [True]


def test_torchs_own_encoder():
    layer = nn.TransformerEncoderLayer(128, 2, 128, batch_first=True)
    plain, x = nn.TransformerEncoder(layer, 1).to(DEVICE, torch.bfloat16).eval(), random(2, 40, 128)
    model = optimized(plain)
    assert_rounded(model(x), plain(x))
    assert in_fp8(model) == {"layers.0.linear1", "layers.0.linear2"}


def test_an_encoder_decoder_model_has_fp8_where_it_is_compiled():
    sizes = {"d_model": 128, "d_ff": 128, "d_kv": 64, "num_heads": 2, "vocab_size": 64}
    config = transformers.T5Config(num_layers=1, decoder_start_token_id=0, **sizes)
    config.feed_forward_proj, config.is_gated_act = "gated-gelu", True
    plain = transformers.T5ForConditionalGeneration(config).to(DEVICE, torch.bfloat16).eval()
    model, inputs = fa_fused.optimize(copy.deepcopy(plain), **PLAN), prompt()
    assert_rounded(*(generated(each, inputs).logits[0] for each in (model, plain)))
    report = fa_fused.report_of(model)
    assert {x.layer for x in report.linears} == in_fp8(model) and len(in_fp8(model)) == 8
    assert "fp32" in report.left["encoder.block.0.layer.1.DenseReluDense.wo"]
    assert "not compiled" in report.left["decoder.block.0.layer.0.SelfAttention.q"]


def test_a_peft_model_keeps_its_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=16, target_modules=["v_proj"], init_lora_weights=False)
    plain = peft.get_peft_model(tiny_decoder(), config, autocast_adapter_dtype=False).eval()
    model, inputs = optimized(plain), prompt()
    assert_follows(generated(model, inputs), plain, inputs["attention_mask"])
    assert len(in_fp8(model)) == 14 and not any("lora" in name for name in in_fp8(model))
    model.save_pretrained(tmp_path)
    saved, exact = peft.load_peft_weights(tmp_path), peft.get_peft_model_state_dict(plain)
    assert saved.keys() == exact.keys() and all(torch.equal(saved[x], exact[x]) for x in exact)


def test_skip_layers_may_start_at_a_wrapper_and_a_slip_is_a_warning(caplog):
    peft = pytest.importorskip("peft")
    plain = peft.get_peft_model(tiny_decoder(), peft.LoraConfig(target_modules=["v_proj"])).eval()
    patterns = ["base_model.model.model.layers.1.self_attn", "layers.0"]
    model = optimized(plain, fp8=False, skip_layers=patterns)
    model(**prompt(), use_cache=False)
    assert [site.fused for site in fa_fused.report_of(model).sites] == [True, False]
    (warning,) = (x.message for x in caplog.records if x.name == "fa_fused")
    assert "'layers.0', which matches no layer" in warning


def test_a_pipelines_denoiser_is_compiled_block_by_block(tmp_path):
    from support.diffusion import diffusers, tiny_denoiser

    transformer, step = tiny_denoiser("Flux")
    exact, scheduler = step(), diffusers.FlowMatchEulerDiscreteScheduler()
    unused = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    pipe = diffusers.FluxPipeline(scheduler, transformer=transformer, **unused)
    assert fa_fused.optimize(pipe, strict=True, **PLAN) is pipe
    assert_rounded(step(), exact)
    report = fa_fused.report_of(transformer)
    assert [graph.count("fa_fused.attention(") for graph in report.graphs] == [1, 1, 1]
    assert "proj_out" in report.left and all("blocks." in name for name in in_fp8(transformer))
    transformer.save_pretrained(tmp_path)
    loaded = type(transformer).from_pretrained(tmp_path, torch_dtype=torch.bfloat16).state_dict()
    assert all(torch.equal(x.cpu(), loaded[name]) for name, x in transformer.state_dict().items())


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_it_saves_as_an_ordinary_checkpoint_and_loads_one(family, tmp_path):
    plain, other, tokens = tiny_decoder(family), tiny_decoder(family), prompt()["input_ids"]
    model = optimized(plain)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert {type(x) for x in loaded.parameters()} == {nn.Parameter}
    assert_rounded(loaded(tokens).logits, plain(tokens).logits)

    model.load_state_dict(other.state_dict())
    assert_rounded(type(model).forward(model, tokens).logits, other(tokens).logits)
    assert in_fp8(model) == in_fp8(optimized(plain))


def test_a_second_call_a_copy_and_a_pickle_give_the_same():
    model, x, file = optimized(mlp()), random(20, 64), io.BytesIO()
    expected = model.forward(x)
    torch.save(model, file), file.seek(0)
    twins = copy.deepcopy(model), torch.load(file, weights_only=False)
    for each in (*twins, fa_fused.optimize(model, **PLAN)):
        assert torch.equal(each.forward(x), expected)


def test_a_part_that_was_optimized_first_does_not_keep_the_rest_from_fp8(caplog):
    model = nn.Sequential(optimized(mlp()), mlp())
    assert in_fp8(fa_fused.optimize(model, **PLAN)) == {"0.0", "0.2", "1.0", "1.2"}
    assert not fa_fused.report_of(model).left and not caplog.records
    fa_fused.optimize(model, fp8=False, **PLAN)
    assert "keeps the FP8 linears that an earlier optimize gave it" in caplog.text


def test_the_users_own_choice_of_torchao_weights_stays():
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    model = mlp()
    quantize_(model[0], Float8WeightOnlyConfig(set_inductor_config=False))
    assert in_fp8(fa_fused.optimize(model, **PLAN)) == {"0"}


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (lambda: ["gpt2"], {}, TypeError, "takes a torch.nn.Module"),
        (lambda: [torch.compile(mlp())], {}, TypeError, "without torch.compile"),
        (lambda: [torch.jit.script(mlp())], {}, TypeError, "cannot compile TorchScript"),
        (lambda: [mlp(), "no"], {}, TypeError, "True or False"),
        (lambda: [mlp()], {"fp8_atention": "never"}, ValueError, "unknown fa_fused setting"),
    ],
)
def test_bad_input(arguments, options, error, message):
    with pytest.raises(error, match=message):
        fa_fused.optimize(*arguments(), **options)
