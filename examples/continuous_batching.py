"""Serves SmolLM2 from a paged FP8 cache, with chunked prefill and continuous batching.

Requests join and leave the batch between steps. Every step is padded to one of two shapes, so on
a GPU two CUDA graphs serve them all.
"""

import collections
import dataclasses
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import fa_fused

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Name three primary colours.",
    "Translate 'thank you' into Spanish.",
    "Who wrote Romeo and Juliet?",
    "Why is the sky blue? Answer in one sentence.",
    "What is the largest planet?",
]
MAX_BATCH, MAX_TOKENS, MAX_LENGTH, PAGE_SIZE = 4, 64, 256, 16


@dataclasses.dataclass(eq=False)
class Request:
    tokens: list[int]
    most_tokens: int
    cached: int = 0


def attend(module: Any, *tensors: Any, scaling: float, step: "Step", **_: Any) -> tuple[Any, None]:
    """Takes the place of transformers' attention. All sequences are packed into one row."""
    q, k, v = (x[0].transpose(0, 1) for x in tensors[:3])
    cache, layer = step.cache, module.layer_idx
    cache.append(layer, k, v, step.slots)
    out = fa_fused.paged_attention(
        q,
        cache.k[layer],
        cache.v[layer],
        step.tables,
        step.lengths,
        cu_seqlens_q=step.edges if len(q) > MAX_BATCH else None,
        scale=scaling,
        k_scale=cache.k_scale[layer],
        v_scale=cache.v_scale[layer],
    )
    return out[None], None


class Step:
    """A forward pass over a fixed number of tokens, whose inputs stay at fixed addresses."""

    def __init__(self, model: Any, cache: fa_fused.PagedKVCache, size: int) -> None:
        self.model, self.cache, self.graph = model, cache, None
        with model.device:
            self.tokens, self.positions = torch.zeros(2, 1, size, dtype=torch.int64)
            self.slots = torch.full((size,), -1)
            self.tables = torch.zeros(MAX_BATCH, MAX_LENGTH // PAGE_SIZE, dtype=torch.int32)
            self.lengths = torch.zeros(MAX_BATCH, dtype=torch.int32)
            self.edges = torch.zeros(MAX_BATCH + 1, dtype=torch.int32)

    def forward(self) -> torch.Tensor:
        """The next token of each sequence."""
        inputs = {"position_ids": self.positions, "use_cache": False, "step": self}
        hidden = self.model.model(self.tokens, **inputs).last_hidden_state[0]
        return self.model.lm_head(hidden[self.edges[1:] - 1]).argmax(-1)

    def capture(self) -> None:
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.result = self.forward()

    def run(self, counts: dict[Request, int]) -> list[int]:
        def fill(buffer: torch.Tensor, values: Any, padding: int) -> None:
            buffer.fill_(padding)[: len(values)] = torch.as_tensor(values)

        spans = {
            request: range(request.cached, request.cached + n) for request, n in counts.items()
        }
        fill(self.tokens[0], [request.tokens[i] for request in spans for i in spans[request]], 0)
        fill(self.positions[0], list(itertools.chain(*spans.values())), 0)
        fill(self.slots, self.cache.allocate(counts), -1)
        tables, lengths = self.cache.tables(list(counts), self.tables.shape[1])
        fill(self.tables, tables, -1)
        fill(self.lengths, lengths, 0)
        fill(self.edges, [0, *itertools.accumulate(counts.values())], sum(counts.values()))
        if self.graph is None:
            return self.forward().tolist()
        self.graph.replay()
        return self.result.tolist()


def calibrated_cache(model: Any, sample: list[int]) -> fa_fused.PagedKVCache:
    """With room for four times the largest K and V of a sample."""
    layers = model(torch.tensor([sample], device=model.device)).past_key_values.layers
    k, v = (torch.cat([getattr(each, name) for each in layers]) for name in ("keys", "values"))
    k_scale, v_scale = (x.abs().amax((2, 3)).float() * 4 / 448 for x in (k, v))
    pages = MAX_BATCH * MAX_LENGTH // PAGE_SIZE
    options = {"page_size": PAGE_SIZE, "device": k.device, "k_scale": k_scale, "v_scale": v_scale}
    return fa_fused.PagedKVCache(len(layers), pages, k.shape[1], k.shape[3], **options)


@torch.no_grad()
def serve(model: Any, requests: list[Request], end_token: int | None) -> Iterator[Request]:
    """Yields each request as it finishes."""
    cache = calibrated_cache(model, requests[0].tokens)
    AttentionInterface.register("fa_fused_paged", attend)
    model.set_attn_implementation("fa_fused_paged")
    decode, mixed = Step(model, cache, MAX_BATCH), Step(model, cache, MAX_TOKENS)
    limits = {"max_batch": MAX_BATCH, "max_tokens": MAX_TOKENS, "max_length": MAX_LENGTH}
    warm = fa_fused.warmup(lambda: (decode.forward(), mixed.forward()), **limits)
    if model.device.type == "cuda":
        decode.capture(), mixed.capture()

    waiting, running = collections.deque(requests), []
    while waiting or running:
        while waiting and len(running) < MAX_BATCH:
            running.append(waiting.popleft())
        # Decodes go first, and prompts share what is left of the step.
        counts: dict[Request, int] = {}
        for request in sorted(running, key=lambda request: len(request.tokens) - request.cached):
            if room := MAX_TOKENS - sum(counts.values()):
                counts[request] = min(len(request.tokens) - request.cached, room)
        step = decode if max(counts.values()) == 1 else mixed
        for request, token in zip(counts, step.run(counts), strict=False):
            request.cached += counts[request]
            if request.cached < len(request.tokens):
                continue
            request.tokens.append(token)
            if token == end_token or len(request.tokens) >= min(request.most_tokens, MAX_LENGTH):
                running.remove(request)
                cache.free(request)
                yield request
    print(f"Kernels compiled while serving: {warm.late_compiles}")


def main(name: str) -> None:
    on_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
    if not on_gpu:
        print("No GPU with FP8: attention runs through `reference`, without CUDA graphs.")
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16 if on_gpu else torch.float32
    )
    asked = {}
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        asked[Request(prompt, len(prompt) + 24)] = question, len(prompt)
    model = model.to("cuda" if on_gpu else "cpu").eval()
    for request in serve(model, list(asked), tokenizer.eos_token_id):
        question, start = asked[request]
        print(
            f"> {question}\n{tokenizer.decode(request.tokens[start:], skip_special_tokens=True)}\n"
        )


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else MODEL)
