"""`skip_layers` and `report_of` where several modules share a compiled graph."""

import gc
import re
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fa_fused
from fa_fused.common.config import Settings
from support import numerics
from support.compiling import PLAN, explain, random_qkv


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.cross = Attention(), Attention()

    def forward(self, x):
        return x + self.cross(x + self.attn(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Broken(Model):
    """After a break in a loop, Dynamo compiles each block's forward on its own."""

    def forward(self, x):
        for block in self.blocks:
            torch._dynamo.graph_break()
            x = block(x)
        return x


def in_place(backend):
    model = Model()
    for block in model.blocks:
        block.compile(backend=backend)
    return model


def wrapped(backend):
    model = Model()
    model.blocks = nn.ModuleList(torch.compile(block, backend=backend) for block in model.blocks)
    return model


def by_forward(backend):
    model = Model()
    for block in model.blocks:
        block.forward = torch.compile(block.forward, backend=backend)
    return model


WAYS = {
    "whole": lambda backend: torch.compile(Model(), backend=backend),
    "graph break": lambda backend: torch.compile(Broken(), backend=backend),
    "in place": in_place,
    "wrapped": wrapped,
    "by forward": by_forward,
}
NAMES = [f"blocks.{index}.{part}" for index in range(3) for part in ("attn", "cross")]


def skipping(patterns):
    return fa_fused.backend(skip_layers=patterns, fp8_attention="always", strict=True, **PLAN)


def skipped_in(model):
    return sorted(site.layer for site in fa_fused.report_of(model).sites if not site.fused)


@pytest.mark.usefixtures("interpreted_on_cpu")
@pytest.mark.parametrize("way", WAYS)
def test_names_start_at_the_model_however_it_is_compiled(way):
    model, x = WAYS[way](skipping("blocks.1.cross")), random_qkv()[0]
    out = model(x)
    assert sorted(site.layer for site in fa_fused.report_of(model).sites) == NAMES
    assert skipped_in(model) == ["blocks.1.cross"]
    assert len(fa_fused.report_of(model).graphs) == (1 if way == "whole" else 2)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(model(x), out)


def unused_patterns(caplog):
    return sorted(re.findall(r"skip_layers has '(.*?)', which matches no layer", caplog.text))


@pytest.mark.usefixtures("interpreted_on_cpu")
@pytest.mark.parametrize("way", WAYS)
def test_only_a_pattern_that_matches_nothing_is_a_warning(way, caplog):
    WAYS[way](skipping("blocks.2.cross blocks.3 cross *.atn"))(random_qkv()[0])
    # Only a block with a graph of its own lets a pattern start there.
    assert unused_patterns(caplog) == ["*.atn", "blocks.3", *["cross"] * (way == "whole")]
    assert ("did you mean 'blocks.0.cross'?" in caplog.text) == (way == "whole")


def test_patterns_of_a_function_may_match_in_any_of_its_graphs(caplog):
    def function(x):
        x = F.scaled_dot_product_attention(x, x, x)
        if breaks:
            torch._dynamo.graph_break()
        return block(x)

    block, x, breaks = Block(), random_qkv()[0], True
    explain(function, x, skip_layers="cross attention_0")
    assert unused_patterns(caplog) == []
    breaks = False
    explain(function, x, skip_layers="cross attention_0 attention_7")
    assert unused_patterns(caplog) == ["attention_7"]


def test_a_skipped_block_gives_eagers_result_through_all_of_inductor():
    model, x, seen = in_place(skipping("blocks.[02]")), random_qkv()[0], []
    for block in model.blocks:
        block.register_forward_hook(torch.compiler.disable(lambda *call: seen.append(call[1:])))
    model(x)
    errors = [numerics.relative_error(out, Block()(*args)) for args, out in seen]
    assert max(errors[0], errors[2]) < 0.005 < errors[1]
    assert skipped_in(model) == [*NAMES[:2], *NAMES[4:]]


@pytest.mark.usefixtures("interpreted_on_cpu")
def test_a_pattern_may_also_start_at_the_compiled_block():
    model = in_place(skipping("cross"))
    model(random_qkv()[0])
    assert skipped_in(model) == NAMES[1::2] and len(fa_fused.report_of(model).graphs) == 1


@pytest.mark.usefixtures("interpreted_on_cpu")
def test_a_name_follows_its_block_when_another_is_removed():
    model, x = in_place(skipping("blocks.1")), random_qkv()[0]
    model(x)
    del model.blocks[0]
    fresh = in_place(skipping("blocks.1"))
    del fresh.blocks[2]
    assert torch.equal(model(x), fresh(x)) and skipped_in(fresh) == NAMES[2:4]


def test_explain_skips_the_same_layers_after_a_graph_break():
    report = explain(Broken(), random_qkv()[0], skip_layers="blocks.1.cross")
    assert [site.fused for site in report.sites] == [True, True, True, False]


@pytest.mark.usefixtures("interpreted_on_cpu")
def test_a_report_holds_what_that_model_has_run():
    first, second = (in_place(skipping(())) for _ in range(2))
    x = random_qkv()[0]
    first(x)
    with pytest.raises(ValueError, match="call it first"):
        fa_fused.report_of(second)
    second.blocks[2](x)
    assert [site.layer for site in fa_fused.report_of(second).sites] == NAMES[4:]
    assert [site.layer for site in fa_fused.report_of(first.blocks[0]).sites] == ["attn", "cross"]
    torch.compiler.reset()
    with pytest.raises(ValueError, match="call it first"):
        fa_fused.report_of(first)


@pytest.mark.usefixtures("interpreted_on_cpu")
def test_no_model_is_kept_alive():
    x = random_qkv()[0]
    in_place(skipping("blocks.1"))(x)  # Dynamo may hold the modules that it traced
    model = in_place(skipping("blocks.1"))
    model(x)
    references = [weakref.ref(model), weakref.ref(model.blocks[1])]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.usefixtures("interpreted_on_cpu")
def test_the_caller_need_not_hold_the_model_as_a_submodule():
    class Pipeline(nn.Module):
        __hash__ = None

        def forward(self, x):
            return model(x)

    model = in_place(skipping("blocks.0.attn"))
    Pipeline()(random_qkv()[0])
    assert skipped_in(model) == ["blocks.0.attn"]


_PATHS = st.lists(st.sampled_from(["a", "b", "ab", "1"]), min_size=1, max_size=3).map(".".join)
_GLOBS = st.lists(st.sampled_from([*"ab1.*?", ".", "[ab]", "[!a]"]), max_size=7).map("".join)


@settings(max_examples=1000, deadline=None, derandomize=True, database=None)
@given(_GLOBS, _PATHS, _PATHS)
def test_patterns_within_a_module_skip_what_the_full_names_do(glob, module, layer):
    whole = Settings(skip_layers=(glob,))
    within = Settings(skip_layers=whole.skipped_within(module))
    assert within.skips(layer) == whole.skips(f"{module}.{layer}")
