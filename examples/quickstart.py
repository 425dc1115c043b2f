"""Quantizes SmolLM2 to FP8 with torchao, compiles it with fa_fused, and generates text."""

import contextlib
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator

import torch
from torchao import quantization as ao
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs
from transformers import AutoModelForCausalLM, AutoTokenizer

import fa_fused

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
ON_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
DEVICE = "cuda" if ON_GPU else "cpu"
# One input shape means one compile. Attention is causal, so the unfilled end does no harm.
WINDOW = 8192 if ON_GPU else 64
SETTINGS = {} if ON_GPU else {"attention_backend": "reference"}


@contextlib.contextmanager
def progress(label: str) -> Iterator[None]:
    start, done = time.perf_counter(), threading.Event()

    def tick() -> None:
        while not done.wait(5):
            print(".", end="", flush=True)

    print(label, end=" ", flush=True)
    threading.Thread(target=tick, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    print(f" {time.perf_counter() - start:.0f} s")


def quantize(layers: torch.nn.Module) -> None:
    if ON_GPU:
        # set_inductor_config would turn on a kind of tuning that makes compiles take minutes.
        recipe = ao.Float8DynamicActivationFloat8WeightConfig(
            granularity=ao.PerRow(), set_inductor_config=False
        )
        ao.quantize_(layers, recipe)
        return
    # quantize_ refuses that recipe on a CPU. These are the weights it makes for PerTensor.
    activations = QuantizeTensorToFloat8Kwargs(granularity=ao.PerTensor())
    for linear in layers.modules():
        if isinstance(linear, torch.nn.Linear):
            weight = ao.Float8Tensor.from_hp(
                linear.weight,
                granularity=ao.PerTensor(),
                mm_config=ao.Float8MMConfig(),
                act_quant_kwargs=activations,
            )
            linear.weight = torch.nn.Parameter(weight, requires_grad=False)


def milliseconds(step: Callable[[], object]) -> float:
    """Under a CUDA graph, so that a model this small is not timed by its launches."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    times = []
    for _ in range(11):
        start = time.perf_counter()
        graph.replay()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return sorted(times)[5] * 1e3


@torch.no_grad()
def main(name: str) -> None:
    if not ON_GPU:
        print("No GPU with FP8: the fused graph runs through `reference`, which is not fast.")
    with progress(f"Loading {name} and quantizing it to FP8"):
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE).eval()
        quantize(model.model.layers)

    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    tokens = torch.full((1, WINDOW), tokenizer.eos_token_id, device=DEVICE)
    tokens[0, : len(prompt)] = torch.tensor(prompt)

    with progress("Compiling"):
        report = fa_fused.explain(model.model, **SETTINGS)(tokens, use_cache=False)
    print(f"\n{report}\n\nThe first layer, from attention to the output projection:")
    lines = report.graphs[0].splitlines()
    first = next(index for index, line in enumerate(lines) if "fa_fused.attention" in line)
    last = next(i for i in range(first, len(lines)) if re.search(r"_scaled_mm|\.linear", lines[i]))
    print(*(f"  {line}" for line in lines[first : last + 1]), "", sep="\n")

    with progress("Loading it from the compile cache"):
        compiled = torch.compile(model.model, backend=fa_fused.backend(**SETTINGS), dynamic=False)
        compiled(tokens, use_cache=False)
    print(f"\n> {QUESTION}")
    for position in range(len(prompt), len(prompt) + 24):
        hidden = compiled(tokens, use_cache=False).last_hidden_state
        tokens[0, position] = model.lm_head(hidden[0, position - 1]).argmax()
        if tokens[0, position] == tokenizer.eos_token_id:
            break
        print(tokenizer.decode(tokens[0, position]), end="", flush=True)
    print("\n")

    if ON_GPU:
        with progress("Compiling with stock Inductor, to compare"):
            stock = torch.compile(model.model, dynamic=False)
            stock(tokens, use_cache=False)
        before = milliseconds(lambda: stock(tokens, use_cache=False))
        after = milliseconds(lambda: compiled(tokens, use_cache=False))
        print(
            f"{WINDOW} tokens on {torch.cuda.get_device_name()}: stock Inductor {before:.1f} ms,"
            f" fa_fused {after:.1f} ms, {before / after:.2f}x"
        )


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else MODEL)
