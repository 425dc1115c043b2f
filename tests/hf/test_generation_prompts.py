"""Short prompts are padded, so that a few CUDA graphs serve them all."""

import pytest
import torch

from fa_fused.hf.generation import prompts
from support.compiling import DEVICE
from support.decoders import transformers
from support.generating import assert_same_tokens, cache_of, compiled_copy, plain_model, prompt

LOGGED = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 2}


@pytest.fixture(autouse=True)
def padded(monkeypatch):
    """The sizes of the padded prompts that the host has run. A CPU pads them too."""
    sizes, run = [], prompts.ShortPrompts._padded

    def noting(self, stage, cache, state):
        sizes.append(tuple(state["tokens"].shape))
        return run(self, stage, cache, state)

    monkeypatch.setitem(prompts._MOST_TOKENS, "cpu", prompts._MOST_TOKENS["cuda"])
    monkeypatch.setattr(prompts.ShortPrompts, "_padded", noting)
    return sizes


@pytest.mark.parametrize("family", ["Llama", "Gemma3Text", "GPT2"])
def test_padding_changes_neither_the_logits_nor_the_cache(family, backend, padded):
    plain = plain_model(family)
    model = compiled_copy(plain, backend)
    # Not 129: with one KV head and a mask, torch's fp32 kernel gets that last token wrong.
    sizes = (2, 9), (2, 128), (2, 1), (1, 130), (2, 50), (3, 200), (2, 77), (2, 5), (2, 99)
    for index, (batch, length) in enumerate(sizes):
        inputs = prompt(batch, length)
        ours, expected = (
            each.generate(
                **inputs,
                past_key_values=transformers.StaticCache(plain.config, length + 1)
                if index % 2
                else None,
                disable_compile=True,
                **LOGGED,
            )
            for each in (model, plain)
        )
        torch.testing.assert_close(ours.logits, expected.logits, atol=2e-3, rtol=1e-3)
        last = [cache_of(output).layers[-1] for output in (ours, expected)]
        assert last[0].get_seq_length() == last[1].get_seq_length() == length + 1
        torch.testing.assert_close(*(x.keys[0] for x in last), atol=2e-3, rtol=1e-3)
    assert set(padded) == {(2, 128), (1, 256), (3, 256)}
    # A size runs once as a trial and once for its capture. The largest so far starts anew.
    assert padded.count((2, 128)) == (4 if DEVICE == "cuda" else 7)


def test_logits_outlast_the_next_prompt(pair):
    outputs = []
    forward = pair[0].forward

    def keeping(*args, **kwargs):
        outputs.append(forward(*args, **kwargs))
        return outputs[-1]

    pair[0].forward = keeping
    keeping.__wrapped__ = forward
    tokens = [pair[0].generate(**prompt(), max_new_tokens=1)[:, -1] for _ in range(4)]
    assert torch.equal(
        torch.stack([x.logits[:, -1].argmax(1) for x in outputs]), torch.stack(tokens)
    )


@pytest.mark.parametrize(
    ("family", "changes", "sizes"),
    [
        ("Llama", {}, (17, 3)),
        ("GPT2", {"n_positions": 40}, (1, 20)),
        ("Gemma3Text", {"use_bidirectional_attention": True}, (1, 9)),
    ],
    ids=["too many", "past the last position", "not causal"],
)
def test_prompts_that_are_not_padded(family, changes, sizes, backend, padded):
    plain = plain_model(family, **changes)
    assert_same_tokens(compiled_copy(plain, backend), plain, prompt(*sizes), max_new_tokens=1)
    assert not padded


def test_a_prompt_with_a_hole_is_not_padded(pair, padded):
    inputs = prompt()
    inputs["attention_mask"][0, 4] = 0
    assert_same_tokens(*pair, inputs)
    assert not padded
