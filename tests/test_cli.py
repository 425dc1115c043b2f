"""The `fa-fused` command."""

import importlib.metadata
import json

import pytest
import torch

from fa_fused.cli import main
from support.decoders import tiny_config


@pytest.fixture
def folder(tmp_path):
    """A config, and no weights."""
    tiny_config().save_pretrained(tmp_path)
    return str(tmp_path)


def test_doctor_gives_each_backend_a_verdict(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    verdicts = {
        line.split()[0] for line in printed.splitlines() if "  yes" in line or "  no: " in line
    }
    assert verdicts == {"cuda", "cudnn", "flash", "triton", "trtllm", "reference"}
    assert ("not on an NVIDIA GPU" in printed) != torch.cuda.is_available()


@pytest.mark.parametrize(
    ("version", "verdict"),
    [
        (None, "vLLM is not installed"),
        ("0.9.2", "it needs vLLM 0.26 or newer"),
        ("0.26.0", "pick it with --attention-backend CUSTOM"),
        ("0.100.1rc1+cu130", "pick it with --attention-backend CUSTOM"),
    ],
)
def test_doctor_says_whether_the_vllm_plug_in_can_serve(capsys, monkeypatch, version, verdict):
    def version_of(package):
        if package == "vllm" and version:
            return version
        raise importlib.metadata.PackageNotFoundError(package)

    monkeypatch.setattr(importlib.metadata, "version", version_of)
    main(["doctor"])
    assert capsys.readouterr().out.endswith(f"vLLM plug-in: {verdict}\n")


def test_explain_needs_no_weights(folder, capsys):
    assert (
        main(["explain", folder, "--tokens", "8192", "--target", "sm90", "--json", "--graph"]) == 0
    )
    found = json.loads(capsys.readouterr().out)
    routes = [(s["layer"], s["backend"], s["query_dtype"], s["reason"]) for s in found["sites"]]
    assert routes == [
        (f"layers.{i}.self_attn", "cuda", "torch.float8_e4m3fn", None) for i in (0, 1)
    ]
    assert "fa_fused.attention" in found["graphs"][0]
    assert len(found["quants"]) == 6


def test_explain_a_decode_step_for_another_gpu(folder, capsys):
    assert main(["explain", folder, "--decode", "--target", "sm80", "--layers", "1"]) == 0
    printed = capsys.readouterr().out
    assert "1 of 1 attention sites fused" in printed
    assert "sm80 has no FP8 instructions" in printed


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["explain", "/no/such/folder"], "Give a hub name or a folder"),
        (["bench", "FOLDER"], "--random" if torch.cuda.is_available() else "works without one"),
        (["bench", "FOLDER", "--plot", "FOLDER"], "--plot|name a new file"),
    ],
)
def test_an_error_is_one_line_with_its_remedy(arguments, remedy, folder, capsys):
    assert main([folder if word == "FOLDER" else word for word in arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert any(words in line for words in remedy.split("|"))


def test_a_wrong_setting(folder, capsys, monkeypatch):
    monkeypatch.setenv("FA_FUSED_STRICT", "maybe")
    assert main(["explain", folder]) == 1
    assert "FA_FUSED_STRICT; valid: true" in capsys.readouterr().err


@pytest.mark.gpu
def test_bench(folder, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "times.png"
    assert main(["bench", folder, "--random", "--layers", "1", "--plot", str(plot)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[0] for row in rows] == ["prefill", "prefill", "decode", "decode"]
    assert all(float(row[-1]) < 0.12 for row in rows)
    assert plot.read_bytes().startswith(b"\x89PNG")
