"""Brings SmolLM2 to FP8 with one call, generates text, and prints what was fused."""

import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fa_fused

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
ON_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
DEVICE = "cuda" if ON_GPU else "cpu"
NEW_TOKENS = 64 if ON_GPU else 7


def main(name: str) -> None:
    if not ON_GPU:
        print("No GPU with FP8: this plans for an H100 and runs in plain PyTorch, which is slow.")
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE)
    fa_fused.optimize(model, target=None if ON_GPU else "sm90")

    chat = [{"role": "user", "content": QUESTION}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    def answer() -> tuple[str, float]:
        start = time.perf_counter()
        tokens = model.generate(**inputs.to(DEVICE), max_new_tokens=NEW_TOKENS)[0].tolist()
        text = tokenizer.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return text, time.perf_counter() - start

    text, seconds = answer()
    print(f"\n{fa_fused.report_of(model)}\n\n> {QUESTION}\n{text}\n")
    print(f"With its compile, that took {seconds:.0f} s.")
    if ON_GPU:
        print(f"Asked again, it takes {answer()[1]:.3f} s.")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else MODEL)
