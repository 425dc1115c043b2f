"""What 8-bit attention costs real non-causal models, against attention in fp32. Needs no GPU.

    python benchmarks/non_causal_accuracy.py [--images FILE ...] [--speech FILE ...]

A small diffusion model always runs. DINOv2 runs on the images, and Whisper on the speech, which is
mono 16-bit WAV at 16 kHz. All but attention is in fp32, so that its error is all that is measured.
Attention is planned for sm90: on other devices it runs through `reference`.
"""

from __future__ import annotations

import argparse
import functools
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor
from tqdm import tqdm

import fa_fused
import harness

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODES = {
    "16-bit": {"fp8_attention": "never"},
    "FP8": {"fp8_attention": "always"},
    "INT8": {"fp8_attention": "always", "qk_format": "int8"},
}
SAMPLES, STEPS = 8, 25
Run = Callable[[], Any]
Figures = Callable[[Any, Any], dict[str, str]]  # of a result, against that with fp32 attention


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, scale=scale)


class OurAttention(torch.overrides.TorchFunctionMode):
    """Takes each self-attention over several tokens with no mask, so not Whisper's decoder."""

    def __init__(self, settings: dict[str, str]) -> None:
        backend = fa_fused.backend(target="sm90", strict=True, **settings)
        self.attend, self.calls = torch.compile(attend, backend=backend, dynamic=False), 0

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_masked = kwargs.get("attn_mask") is not None or kwargs.get("is_causal")
        is_sdpa = function is F.scaled_dot_product_attention
        if not is_sdpa or is_masked or not 1 < args[0].shape[2] == args[1].shape[2]:
            return function(*args, **kwargs)
        self.calls += 1
        return self.attend(*(x.bfloat16() for x in args), kwargs.get("scale")).float()


def relative_error(ours: Tensor, expected: Tensor) -> str:
    return f"{(ours - expected).norm() / expected.norm():.4f}"


def ddpm() -> tuple[Run, Figures]:
    pipe = diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32").to(DEVICE)
    pipe.set_progress_bar_config(disable=True)

    def run() -> Tensor:
        options = {"generator": torch.manual_seed(0), "output_type": "np"}
        return torch.from_numpy(pipe(SAMPLES, num_inference_steps=STEPS, **options).images)

    def figures(ours: Tensor, expected: Tensor) -> dict[str, str]:
        psnr = -10 * (ours - expected).square().mean((1, 2, 3)).log10()
        return {"mean PSNR, dB": f"{psnr.mean():.1f}", "worst PSNR, dB": f"{psnr.min():.1f}"}

    return run, figures


def dinov2(paths: list[Path]) -> tuple[Run, Figures]:
    name, size = "facebook/dinov2-small", 518  # the size that it was trained at
    model = transformers.AutoModel.from_pretrained(name).to(DEVICE)
    processor = transformers.BitImageProcessorPil.from_pretrained(
        name, size={"shortest_edge": size}, crop_size=size
    )
    pixels = processor([*map(Image.open, paths)], return_tensors="pt").pixel_values.to(DEVICE)

    def figures(ours: Tensor, expected: Tensor) -> dict[str, str]:
        cosine = F.cosine_similarity(ours[:, 0], expected[:, 0]).min()
        error = relative_error(ours, expected)
        return {"error of the features": error, "worst cosine of the class token": f"{cosine:.5f}"}

    return lambda: torch.cat([model(x).last_hidden_state for x in pixels.split(1)]), figures


def samples_of(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        if file.getparams()[:3] != (1, 2, 16000):
            raise SystemExit(f"{path} is not mono 16-bit WAV at 16 kHz")
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15


def whisper(paths: list[Path]) -> tuple[Run, Figures]:
    name, sounds = "openai/whisper-base", [*map(samples_of, paths)]
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name).to(DEVICE)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(sounds, sampling_rate=16000, return_tensors="pt").input_features.to(DEVICE)

    def run() -> tuple[Tensor, list[Tensor]]:
        states = [model.get_encoder()(x) for x in features.split(1)]
        texts = [model.generate(encoder_outputs=x, language="en") for x in states]
        return torch.cat([x.last_hidden_state for x in states]), texts

    def figures(ours: Any, expected: Any) -> dict[str, str]:
        same = sum(map(torch.equal, ours[1], expected[1]))
        error = relative_error(ours[0], expected[0])
        return {"error of the encoder": error, "same transcripts": f"{same} of {len(paths)}"}

    return run, figures


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", nargs="+", type=Path)
    parser.add_argument("--speech", nargs="+", type=Path)
    options = parser.parse_args()
    models = {"DDPM": ddpm}
    if options.images:
        models["DINOv2"] = functools.partial(dinov2, options.images)
    if options.speech:
        models["Whisper"] = functools.partial(whisper, options.speech)

    rows = []
    for name, (run, figures) in {name: load() for name, load in models.items()}.items():
        torch.compiler.reset()
        expected, columns = run(), []
        for settings in tqdm(MODES.values(), name):
            with OurAttention(settings) as attention:
                columns.append(figures(run(), expected))
            if not attention.calls:
                raise SystemExit(f"{name} made no call of SDPA that we could take")
        rows += [[name, figure, *(x[figure] for x in columns)] for figure in columns[0]]
    harness.print_table(["Model", "Figure", *MODES], rows)


if __name__ == "__main__":
    main()
