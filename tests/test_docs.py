import re
import runpy
from pathlib import Path

import pytest
import torch

from support.compiling import DEVICE

ROOT = Path(__file__).parents[1]


def test_the_serving_sample():
    sample = re.search(r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.S)[1]
    names = {}
    exec(sample, names)
    # The one token of sequence "b" can only attend to itself.
    own_value = names["v"][100].repeat_interleave(4, 0)
    assert (names["out"][100] - own_value).abs().max() < own_value.abs().max() / 15
    assert names["cache"].free_pages == 63


def test_the_hand_written_example(capsys):
    runpy.run_path(str(ROOT / "examples/hand_written.py"))
    printed = capsys.readouterr().out
    assert "1 of 1 attention sites fused" in printed
    assert float(printed.split()[-1]) > 0.997


def test_the_batching_example_picks_what_the_model_would(capsys):
    transformers = pytest.importorskip("transformers")
    example = runpy.run_path(str(ROOT / "examples/continuous_batching.py"))
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
    config = transformers.LlamaConfig(
        num_attention_heads=2, num_key_value_heads=1, initializer_range=0.1, **sizes
    )
    model = transformers.LlamaForCausalLM(config).to(DEVICE, torch.bfloat16).eval()
    lengths = (30, 100, 1, 17, 70, 5)
    requests = [example["Request"](torch.randint(64, (n,)).tolist(), n + 6) for n in lengths]
    assert set(example["serve"](model, requests, None)) == set(requests)
    assert "compiled while serving: 0" in capsys.readouterr().out
    model.set_attn_implementation("sdpa")
    for request in requests:
        tokens = torch.tensor(request.tokens, device=DEVICE)
        logits = model(tokens[None]).logits[0, -7:-1].float()
        # FP8 may swap two close tokens. A token picked at random is 2.4 deviations behind.
        behind = logits.amax(1) - logits.gather(1, tokens[-6:, None])[:, 0]
        assert (behind < 0.5 * logits.std()).all()
