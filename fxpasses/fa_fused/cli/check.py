"""``fa-fused check``: what 8 bits cost a model on the user's own text."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

import torch
from torch import Tensor

import fa_fused
from fa_fused.cli import inputs, models
from fa_fused.cli.errors import UsageError, check_plot, failing_as
from fa_fused.cli.sources import source_of
from fa_fused.common import config
from fa_fused.common.tables import table
from fa_fused.comparison.calls import Call
from fa_fused.comparison.metrics import Baseline
from fa_kernels.runtime.target import target_of

_TOKENS = 512


@torch.no_grad()
def check(options: argparse.Namespace) -> None:
    check_plot(options.plot)
    with failing_as(f"cannot read {options.text}", "Name a text file in UTF-8."):
        text = options.text.read_text("utf-8-sig")
    if not text.strip():
        raise UsageError(f"{options.text} has no text")
    if "\0" in text:  # which UTF-8 allows, so that UTF-16 may pass for it
        raise UsageError(f"{options.text} has NUL bytes. Name a text file in UTF-8.")
    source = source_of(options)
    skeleton = source.build("meta")
    if getattr(skeleton, "main_input_name", None) != "input_ids":
        kind = type(skeleton).__name__
        raise UsageError(f"a {kind} reads no text; call fa_fused.compare() with its inputs")
    device = "cuda" if target_of(torch.device("cuda")) else "cpu"
    tokens = _tokens(options, text, inputs.token_count(skeleton, options.tokens, _TOKENS))
    with failing_as("the check failed"):
        model = source.load().to(device)
        given = _arguments(model, tokens.to(device))
        settings = models.settings_for(model) | _settings(options, device)
        print(f"Checking {len(tokens)} x {tokens.shape[1]} tokens on {device} ...", file=sys.stderr)
        outputs = _Outputs(model, given)
        outputs.add("as loaded", Call(model, (), given).eager())
        fa_fused.optimize(model, options.fp8 != "none", **settings)
        is_quantized = options.fp8 != "none" and not source.quantization
        if is_quantized:
            outputs.add("FP8 linears", Call(model, (), given).eager())
        result = fa_fused.compare(model, **_for_long_prompts(options))(**given)
        outputs.add("compiled" + ", with them" * is_quantized, result.report.output)
        if cache := _fp8_cache(model, options, settings, tokens.shape[1]):
            outputs.add(
                "an FP8 cache" + ", with them" * is_quantized,
                Call(model, (), given | cache).eager(),
            )

    print(*table(outputs.rows), "", sep="\n")
    print(result.tables(), flush=True)
    if options.plot:
        with failing_as(f"cannot write {options.plot}"):
            result.plot().savefig(options.plot)
    if options.max_error is None:
        print("Pass --max-error for the skip_layers that keep within it.")
        return
    with failing_as("the budget is not met"):
        patterns = result.skip_layers(options.max_error)
    advice = f"set FA_FUSED_SKIP_LAYERS={','.join(patterns)}" if patterns else "skip no layer"
    print(f"For an error of at most {options.max_error:g}, {advice}")


class _Outputs:
    """A row of figures for each output, against the first."""

    def __init__(self, model: Any, given: dict[str, Any]) -> None:
        self._given, self._generates = given, inputs.generates(model)
        self._baseline: Baseline | None = None
        figures = ("KL", "same top token", "perplexity") if self._generates else ()
        self.rows = [("against the model as loaded", "error", *figures)]

    def add(self, name: str, output: Any) -> None:
        self._baseline = self._baseline or Baseline(output, self._given)
        row = [name, f"{self._baseline.error(output):.4f}"]
        if self._generates and (found := self._baseline.predictions(output)):
            row += f"{found.kl:.5f}", f"{found.top_token_agreement:.1%}", f"{found.perplexity:.3f}"
        self.rows.append(tuple(row))


def _tokens(options: argparse.Namespace, text: str, length: int) -> Tensor:
    """The start of the text, as up to ``--batch`` whole rows. A short text is one shorter row."""
    from transformers import AutoTokenizer

    with failing_as(f"cannot load the tokenizer of {options.model}"):
        tokenizer = AutoTokenizer.from_pretrained(options.model, trust_remote_code=False)
        encoded = tokenizer(text, return_special_tokens_mask=True, verbose=False)
    ids, is_added = encoded["input_ids"], encoded["special_tokens_mask"]
    if len(ids) < 4 or all(is_added):
        raise UsageError(f"the tokenizer makes only {len(ids)} tokens of {options.text}")
    # Each row gets the tokens that open and close a text. Not all tokenizers can cut rows.
    start, end = is_added.index(0), len(ids) - is_added[::-1].index(0)
    step = max(min(length - (len(ids) - (end - start)), end - start), 1)
    firsts = range(start, end - step + 1, step)[: options.batch]
    return torch.tensor([ids[:start] + ids[first : first + step] + ids[end:] for first in firsts])


def _arguments(model: Any, tokens: Tensor) -> dict[str, Any]:
    """An encoder-decoder model is asked to repeat the text."""
    given: dict[str, Any] = {"input_ids": tokens}
    if model.config.is_encoder_decoder:
        given["labels"] = tokens
    return given | ({"use_cache": False} if inputs.is_decoder(model) else {})


def _settings(options: argparse.Namespace, device: str) -> dict[str, Any]:
    target = options.target or config.resolve({}).target or ("sm90" if device == "cpu" else None)
    return {"target": target}


def _for_long_prompts(options: argparse.Namespace) -> dict[str, Any]:
    """`auto` would keep a short text in 16 bits, for speed, and so hide what a long one costs."""
    is_chosen = os.environ.get("FA_FUSED_FP8_ATTENTION", "").strip()
    return {} if is_chosen or options.fp8 == "none" else {"fp8_attention": "always"}


def _fp8_cache(
    model: Any, options: argparse.Namespace, settings: dict[str, Any], length: int
) -> dict[str, Any]:
    """The arguments that let each token attend as in a decode step, if `optimize` packs a cache."""
    from fa_fused.hf.generation.entry import compiled_layers
    from fa_fused.hf.kv_scales import ScaledAttention

    is_wanted = options.fp8 != "none" and config.resolve(settings).fp8_attention != "never"
    if not (is_wanted and inputs.generates(model) and compiled_layers(model)):
        return {}
    if any(isinstance(module, ScaledAttention) for module in model.modules()):
        return {}  # the checkpoint's own scales round its keys in every row
    cache = fa_fused.hf.FP8Cache(model.config, length)
    return {inputs.cache_name(model): cache, "use_cache": True}
