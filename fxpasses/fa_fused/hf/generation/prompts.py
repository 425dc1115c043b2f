"""Short prompts, whose kernels take less time than launching them does, as CUDA graphs.

A prompt is padded on the right to one of a few lengths. No real token sees the padding, and each
keeps its slot. The graph leaves K and V in buffers of its own, so it serves any cache.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fa_fused.hf.generation.buffers import rounded_up
from fa_fused.hf.generation.cuda_graphs import State, StepGraph, StepGraphs
from fa_fused.hf.generation.decode_steps import NO_GPU
from fa_fused.hf.generation.decoder import Decoder, sizes_of
from fa_fused.hf.generation.masks import Padding, padding_of
from fa_fused.hf.generation.probe import Structure
from fa_fused.hf.generation.working_cache import WorkingCache

# Tokens of a batch, with the padding, by device type. A model wider than _WIDTH gets fewer.
_MOST_TOKENS, _WIDTH = {"cuda": 2048}, 4096


class _Stage:
    """Memory for the K and V of ``tokens`` tokens, and the graphs that write to it."""

    def __init__(self, structure: Structure, tokens: int) -> None:
        self.structure, self.tokens, self.graphs = structure, tokens, StepGraphs()
        with torch.inference_mode(False):  # or only calls in that mode could write to it
            self._memory = [
                [x.new_empty(tokens, x.shape[1], x.shape[3]) for x in layout[:2]]
                for layout in structure.layouts
            ]

    def stores(self, batch: int, width: int) -> list[list[Tensor]]:
        return [
            [x[: batch * width].unflatten(0, (batch, width)).transpose(1, 2) for x in pair]
            for pair in self._memory
        ]


class ShortPrompts:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._stages: dict[Any, _Stage] = {}  # by stream

    def takes(self, inputs: dict[str, Any]) -> bool:
        """Of a step on an empty cache."""
        decoder, (batch, tokens) = self._decoder, sizes_of(inputs)
        width, config, device = rounded_up(tokens), decoder.config, decoder.model.device
        most = _MOST_TOKENS.get(device.type, 0) * _WIDTH
        kept = decoder.parameters.get("logits_to_keep")
        return (
            batch * width * max(getattr(config, "hidden_size", 0), _WIDTH) <= most
            and width <= (getattr(config, "max_position_embeddings", None) or width)
            and decoder.structure.is_causal
            and inputs.get("logits_to_keep") == 1
            and "Tensor" in str(kept and kept.annotation)
            and all(_is_on(inputs.get(name), device) for name in ("input_ids", "position_ids"))
        )

    def step(self, inputs: dict[str, Any], cache: WorkingCache, frozen: Hashable) -> Any:
        """``frozen`` is the model's fingerprint."""
        decoder, (batch, tokens) = self._decoder, sizes_of(inputs)
        width, device = rounded_up(tokens), decoder.model.device
        starts, _ = padding_of(inputs.get("attention_mask"), batch, tokens, device)
        if starts is None:
            return decoder.step(inputs)
        cache.check_room(tokens)
        # The padding repeats the last token, so its values are ordinary ones for any shared scale.
        picks = torch.arange(width, device=device).clamp_(max=tokens - 1)
        state = {
            "tokens": inputs["input_ids"][:, picks],
            "positions": inputs["position_ids"].expand(batch, -1)[:, picks],
            "starts": starts,
            "last": picks[-1:],
        }
        stage = self._stage(batch * width)
        if device.type == "cuda":
            layouts = [(x.shape, x.dtype) for x in state.values()]
            kind = frozen, torch.is_inference_mode_enabled(), *layouts
            graph = stage.graphs.find(kind, None, state)
        else:
            graph = StepGraph(state, problem=NO_GPU)
        logits, *new = graph.run(functools.partial(self._padded, stage, cache), stage.graphs.pool)
        for layer, k, v in zip(cache.layers, new[::2], new[1::2], strict=True):
            layer.store(k[:, :, :tokens], v[:, :, :tokens])
        return decoder.structure.output_type(logits=logits.clone(), **{decoder.cache_name: cache})

    def _stage(self, tokens: int) -> _Stage:
        """A larger one starts anew, so that later graphs fit in the memory that the first took."""
        structure = self._decoder.structure
        stream = torch.cuda.current_stream() if self._decoder.model.device.type == "cuda" else None
        stage = self._stages.get(stream)
        if stage is None or stage.structure is not structure or stage.tokens < tokens:
            stage = self._stages[stream] = _Stage(structure, tokens)
        return stage

    def _padded(self, stage: _Stage, cache: WorkingCache, state: State) -> tuple[Tensor, ...]:
        """Returns the last real token's logits, and then K and V of each layer."""
        tokens, starts = state["tokens"], state["starts"]
        mask = torch.arange(tokens.shape[1], device=tokens.device) >= starts[:, None]
        inputs = self._decoder.step_inputs(tokens, state["positions"], mask, cache)
        stores = stage.stores(*tokens.shape)
        output = self._decoder.step(
            inputs | {"logits_to_keep": state["last"]}, padding=Padding(starts, None), stores=stores
        )
        return output.logits, *(x for pair in stores for x in pair)


def _is_on(x: Any, device: torch.device) -> bool:
    return isinstance(x, Tensor) and x.dim() == 2 and x.device == device
