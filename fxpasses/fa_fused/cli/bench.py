"""``fa-fused bench``: a prompt, a decode step and a ``generate()``, against stock Inductor."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import torch

import fa_fused
from fa_fused.cli import inputs, models, timing
from fa_fused.cli.errors import UsageError, check_plot, failing_as
from fa_fused.cli.sources import source_of
from fa_fused.common import config
from fa_fused.common.tables import table
from fa_fused.comparison.calls import uncompiled
from fa_kernels.runtime.target import target_of

_STOCK, _OURS = "stock Inductor", "fa_fused"
Results = dict[tuple[str, str], timing.Result]  # by phase and side


@torch.no_grad()
def bench(options: argparse.Namespace) -> None:
    check_plot(options.plot)
    target = target_of(torch.device("cuda"))
    if target is None:
        raise UsageError("bench needs an NVIDIA GPU; `fa-fused explain` works without one")
    if options.fp8 != "none" and not target.has_fp8:
        raise UsageError(f"{target} has no FP8 instructions; pass --fp8 none")
    results = measure(options, "cuda", str(target))

    rows = [(torch.cuda.get_device_name(), "", "ms", "speed-up", "peak MiB", "error to eager")]
    for (phase, name), (time, peak, error) in results.items():
        gain = results[phase, _STOCK].milliseconds / time
        figures = f"{time:.3f}", f"{gain:.2f}x", f"{peak / 2**20:.0f}"
        rows.append((phase, name, *figures, "-" if error is None else f"{error:.3f}"))
    print(*table(rows), sep="\n")
    if options.plot:
        with failing_as(f"cannot write {options.plot}"):
            _plot(results).savefig(options.plot)


def measure(options: argparse.Namespace, device: str, target: str) -> Results:
    """Both sides have the same linears."""
    model, has_fp8_cache = _optimized(options, device, target)
    body, results = inputs.body_of(model), {}
    is_denoiser = not hasattr(model, "main_input_name")
    # These make tensors on the host, which a CUDA graph cannot capture.
    is_captured = device == "cuda" and not (is_denoiser or model.config.is_encoder_decoder)
    phases = ["prefill"]
    if inputs.is_decoder(model) and not model.config.is_encoder_decoder:
        phases.append("decode")

    def step(phase: str, name: str) -> timing.Result:
        with uncompiled(list(model.modules())):
            if phase == "decode":
                given = inputs.decode_inputs(body, options, has_fp8_cache)
            else:
                given = inputs.prefill_inputs(body, options)
            expected = timing.first_output(body, given)
            if name == _STOCK or not is_denoiser:
                ours = fa_fused.backend(**models.settings_for(body))
                backend: Any = "inductor" if name == _STOCK else ours
                compiled = torch.compile(body, backend=backend, dynamic=False)
                return timing.time_step(compiled, given, expected, is_captured)
        return timing.time_step(model, given, expected, is_captured)  # block by block

    for phase in phases + ["generate"] * inputs.generates(model):
        for name in (_STOCK, _OURS):
            print(f"Compiling and timing {phase} with {name} ...", file=sys.stderr)
            torch.manual_seed(0)
            with failing_as(f"{phase} failed with {name}"):
                if phase == "generate":
                    results[phase, name] = timing.time_generate(model, options, name == _STOCK)
                else:
                    results[phase, name] = step(phase, name)
    if inputs.generates(model) and (how := fa_fused.report_of(model).generation):
        print(how, file=sys.stderr)
    return results


def _optimized(options: argparse.Namespace, device: str, target: str) -> tuple[Any, bool]:
    """The model, and whether its config asks for an FP8 cache."""
    source = source_of(options)
    if source.quantization and options.fp8 and not options.random:
        raise UsageError("this checkpoint is quantized already; leave --fp8 out, or pass --random")
    recipe = models.recipe_of(source, options)
    try:
        with failing_as("cannot move it to the GPU"):
            model = source.build(device) if options.random else source.load().to(device)
    except UsageError as error:
        if isinstance(error.__cause__, OSError):  # its files are missing
            raise UsageError(f"{error} `bench --random` needs no weights.") from error
        raise
    follows_config = bool(source.quantization) and not options.fp8
    settings = models.settings_for(model)
    with failing_as("cannot optimize it"):
        if options.fp8 == "tensor" or (follows_config and options.random):
            # `optimize` would not know these linears for a checkpoint's, and quantize the rest.
            models.quantize(model, source, recipe, target)
            fa_fused.optimize(model, False, **settings)
            if inputs.generates(model):
                packs = config.resolve({}).fp8_attention != "never"
                fa_fused.hf.compile_generation(model, fp8_cache=packs, **settings)
        else:
            fa_fused.optimize(model, options.fp8 != "none", **settings)
    return model, recipe.has_fp8_cache


def _plot(results: Results) -> Any:
    from matplotlib.figure import Figure

    phases, sides = list(dict.fromkeys(phase for phase, _ in results)), [_STOCK, _OURS]
    figure = Figure(layout="tight")
    for phase, axes in zip(phases, figure.subplots(1, len(phases), squeeze=False)[0], strict=True):
        axes.bar(sides, [results[phase, name].milliseconds for name in sides])
        axes.set(title=phase, ylabel="ms")
    return figure
