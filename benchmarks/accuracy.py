"""What each 8-bit mode costs a real model, against 16-bit attention. Needs no GPU.

    python benchmarks/accuracy.py [--model NAME] [--text FILE] [--length 1024] [--sequences 8]

Attention runs through `reference`, with the rounding steps of the kernel that a mode names. The
rest of the model runs in fp32, so that attention's error is all that is measured. The default
text is Python's own reference manual, from the standard library.
"""

from __future__ import annotations

import argparse
import functools
import math
import pydoc_data.topics
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import harness
from fa_kernels.attention.op import ATTENTION
from fa_kernels.attention.spec import DenseInputs
from fa_kernels.kv_cache.fp8_cache import centre_of
from fa_kernels.kv_cache.reference.fp8_cache import pack, set_free_centre

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
PROMPT_TOKENS = 64  # which set the centres of an FP8Cache
# name: (backend, query dtype)
MODES = {
    "16-bit": ("triton", BF16),
    "FP8, CUDA": ("cuda", E4M3),
    "INT8, CUDA": ("cuda", torch.int8),
    "FP8, Triton": ("triton", E4M3),
    "INT8, Triton": ("triton", torch.int8),
    "FP8Cache": ("triton", E4M3),  # each token attends to it as in a decode step
}


def attend(mode: str, module: Any, *tensors: Any, scaling: float, **_: Any) -> tuple[Tensor, None]:
    backend, query_dtype = MODES[mode]
    route = {"backend": backend, "query_dtype": query_dtype, "emulate": "sm90"}
    q, k, v = (x.to(BF16) for x in tensors[:3])
    inputs = DenseInputs(q, k, v)
    if mode == "FP8Cache":
        centre = centre_of(k[:, :, :PROMPT_TOKENS])
        set_free_centre(centre, k[:, :, PROMPT_TOKENS, None].float())
        (k, k_scale), (v, v_scale) = pack(k, centre), pack(v, None)
        inputs = DenseInputs(q, k, v, k_scale, v_scale, k_centre=centre)
    out, _ = ATTENTION(*inputs[:13], scale=scaling, causal=True, **route)
    return out.transpose(1, 2).float(), None


def log_probabilities(model: Any, mode: str, tokens: Tensor) -> Tensor:
    AttentionInterface.register("measured", functools.partial(attend, mode))
    model.set_attn_implementation("measured")
    return model(tokens[None], use_cache=False).logits[0, :-1].log_softmax(-1)


def default_text() -> str:
    """The paragraphs of prose, each once."""
    paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    prose = (" ".join(text.split()) for text in paragraphs if re.match(r"[A-Z][^\n]{50}", text))
    return "\n\n".join(dict.fromkeys(prose))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--sequences", type=int, default=8)
    parser.add_argument("--modes", nargs="+", choices=list(MODES)[1:], default=list(MODES)[1:])
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    text = options.text.read_text() if options.text else default_text()
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    if len(tokens) < (wanted := options.length * options.sequences):
        parser.error(f"the text has {len(tokens)} tokens, and {wanted} are needed")

    measured: dict[str, list[Tensor]] = {mode: [] for mode in ("16-bit", *options.modes)}
    for sequence in tqdm(torch.tensor(tokens[:wanted], device=device).split(options.length)):
        expected = log_probabilities(model, "16-bit", sequence)
        for mode, found in measured.items():
            ours = expected if mode == "16-bit" else log_probabilities(model, mode, sequence)
            divergence = F.kl_div(ours, expected, reduction="batchmean", log_target=True)
            agreement = (ours.argmax(1) == expected.argmax(1)).float().mean()
            found.append(torch.stack([divergence, agreement, F.nll_loss(ours, sequence[1:])]))
    rows = []
    for mode, found in measured.items():
        divergence, agreement, loss = torch.stack(found).mean(0).tolist()
        rows.append([mode, f"{divergence:.4f}", f"{agreement:.1%}", f"{math.exp(loss):.3f}"])
    harness.print_table(["Attention", "KL", "Same top token", "Perplexity"], rows)


if __name__ == "__main__":
    main()
