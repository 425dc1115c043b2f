import pytest
import torch

import fa_fused
from fa_fused.common import config
from support.compiling import explain, random_qkv
from support.programs import attend


@pytest.mark.parametrize(
    "make", [fa_fused.backend, fa_fused.FusionPass, lambda **s: fa_fused.explain(abs, **s)]
)
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fp8": "always"}, "unknown fa_fused setting 'fp8'; valid: attention_backend, fp8_atte"),
        ({"fp8_attention": True}, "valid: auto, always, never"),
        ({"target": "sm75"}, "valid: sm80, sm89, sm90, sm100, sm120"),
        ({"strict": "maybe"}, "valid: true, false"),
        ({"skip_layers": [3]}, "valid: a list of glob patterns"),
    ],
)
def test_bad_settings_list_the_valid_ones(make, settings, message):
    with pytest.raises(ValueError, match=message):
        make(**settings)


@pytest.mark.parametrize(
    ("variable", "message"),
    [("FA_FUSED_STRIKT", "valid: .*FA_FUSED_STRICT"), ("FA_FUSED_QK_FORMAT", "valid: fp8, int8")],
)
def test_bad_environment(variable, message, monkeypatch):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(ValueError, match=message):
        config.resolve({})


def test_an_argument_beats_the_environment(monkeypatch):
    monkeypatch.setenv("FA_FUSED_FP8_ATTENTION", "never")
    monkeypatch.setenv("FA_FUSED_STRICT", "True")
    monkeypatch.setenv("FA_FUSED_SKIP_LAYERS", "a.*, b")
    assert config.resolve({"fp8_attention": "always"}) == config.Settings(
        fp8_attention="always", strict=True, skip_layers=("a.*", "b")
    )


@pytest.mark.parametrize(
    ("variable", "text", "expected"),
    [
        ("FP8_ATTENTION", "NEVER", {"fp8_attention": "never"}),
        ("TARGET", " Sm90\r\n", {"target": "sm90"}),
        ("STRICT", " 1", {"strict": True}),
        ("QK_FORMAT", "  ", {}),
        ("SKIP_LAYERS", "a.0 a.1", {"skip_layers": ("a.0", "a.1")}),
        ("SKIP_LAYERS", " SelfAttention ,\tb,", {"skip_layers": ("SelfAttention", "b")}),
    ],
)
def test_the_environment_ignores_case_and_spaces(variable, text, expected, monkeypatch):
    monkeypatch.setenv(f"FA_FUSED_{variable}", text)
    assert config.resolve({}) == config.Settings(**expected)


def test_the_environment_is_read_on_each_compile(monkeypatch):
    fusion_pass, dtypes, keys = fa_fused.FusionPass(), [], set()
    for value in ("always", "never"):
        monkeypatch.setenv("FA_FUSED_FP8_ATTENTION", value)
        dtypes.append(explain(attend, *random_qkv()).sites[0].query_dtype)
        keys.add(fusion_pass.uuid())
    assert dtypes == [torch.float8_e4m3fn, torch.bfloat16]
    assert len(keys) == 2


@pytest.mark.parametrize(
    ("pattern", "skipped"),
    [("layers.1", True), ("*.1.*", True), ("*attn", True), ("layers.11", False), ("layer", False)],
)
def test_skip_layers_patterns(pattern, skipped):
    assert config.resolve({"skip_layers": pattern}).skips("layers.1.attn") == skipped
