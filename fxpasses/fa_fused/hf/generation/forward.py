"""Picks what runs each forward pass: a CUDA graph, the compiled layers, or the model as it was."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from fa_fused.hf.generation.cuda_graphs import State, StepGraphs
from fa_fused.hf.generation.decode_steps import DecodeSteps, Tail
from fa_fused.hf.generation.decoder import STEP_LOCK, Decoder, sizes_of
from fa_fused.hf.generation.probe import UnsupportedError
from fa_fused.hf.generation.working_cache import WorkingCache
from fa_kernels.runtime.log import warn_once

_STEP_INPUTS = {"input_ids", "position_ids", "attention_mask", "use_cache", "return_dict"}


@dataclasses.dataclass
class Call:
    """One ``generate()`` on a borrowed cache."""

    why_no_graph: str | None
    has_begun: bool = False
    steps: DecodeSteps | None = None


class Forward:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._graphs = decoder, StepGraphs()
        self.calls: dict[int, Call] = {}  # by the id of their cache
        self.why_eager: str | None = None  # of the last pass

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        decoder = self._decoder
        inputs = dict(zip(decoder.parameters, args, strict=False))
        if len(inputs) < len(args) or inputs.keys() & kwargs.keys():
            return decoder.forward(*args, **kwargs)  # which says what is wrong with the call
        inputs = decoder.with_cache_renamed(inputs | kwargs)
        cache = inputs.get(decoder.cache_name)
        with STEP_LOCK:
            try:
                working, self.why_eager = self._borrow(inputs, cache), None
            except UnsupportedError as error:
                self.why_eager = str(error)
            else:
                if isinstance(cache, WorkingCache):
                    return self._step_of_call(inputs, cache)
                output = decoder.step(inputs | {decoder.cache_name: working})
                return output if working is None else with_origin(output, working)
        warn_once(f"{type(decoder.model).__name__} runs uncompiled, as {self.why_eager}")
        if isinstance(cache, WorkingCache):
            return decoder.forward(**inputs | {decoder.cache_name: cache.give_back()})
        return decoder.forward(*args, **kwargs)

    def _borrow(self, inputs: dict[str, Any], cache: Any) -> WorkingCache | None:
        decoder = self._decoder
        if not isinstance(cache, WorkingCache):
            if torch.is_grad_enabled():
                raise UnsupportedError("gradients are on; run inference under torch.no_grad()")
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                raise UnsupportedError("the caller is capturing a CUDA graph")
            decoder.check_model()
        decoder.check_inputs(inputs)
        batch, _ = sizes_of(inputs)
        wants_cache = inputs.get("use_cache")
        if wants_cache is None:
            wants_cache = getattr(decoder.config, "use_cache", False)
        if isinstance(cache, WorkingCache) or (cache is None and not wants_cache):
            return cache
        return decoder.borrow(cache, batch)

    def _step_of_call(self, inputs: dict[str, Any], cache: WorkingCache) -> Any:
        """Under transformers' loop, a graph holds the forward pass alone."""
        decoder, call = self._decoder, self.calls[id(cache)]
        is_decode = call.has_begun and sizes_of(inputs)[1] == 1
        if is_decode and not call.why_no_graph:
            call.why_no_graph = self.why_no_graph_for(inputs)
        if not is_decode or call.why_no_graph:
            call.steps, call.has_begun = None, True
            return decoder.step(inputs)
        tokens = inputs["input_ids"]
        state = {"tokens": tokens, "positions": inputs["position_ids"].expand_as(tokens)}
        steps = call.steps or self.new_steps(
            cache, inputs.get("attention_mask"), {name: x.clone() for name, x in state.items()}
        )
        steps.make_room()
        for name, x in state.items():
            steps.state[name].copy_(x)
        fields = {"logits": steps.run()[0].clone(), decoder.cache_name: cache}
        return decoder.structure.output_type(**fields)

    def why_no_graph_for(self, inputs: dict[str, Any]) -> str | None:
        positions, kept = inputs.get("position_ids"), inputs.get("logits_to_keep", 1)
        if positions is None or positions.dim() != 2:
            return "the model takes no position_ids of [batch, tokens]"
        known = {*_STEP_INPUTS, self._decoder.cache_name}
        known |= {"logits_to_keep"} if isinstance(kept, int) else set()
        others = [name for name, x in inputs.items() if name not in known and x is not None]
        return f"the steps take {others[0]}" if others else None

    def new_steps(
        self, cache: WorkingCache, mask: Any, state: State, tail: Tail | None = None
    ) -> DecodeSteps:
        steps = DecodeSteps(self._decoder, self._graphs, cache, mask, state, tail)
        self.calls[id(cache)].steps = steps
        return steps


def with_origin(output: Any, cache: WorkingCache) -> Any:
    """Gives the cache back, and puts it in the place of ours."""
    origin = cache.give_back()
    if isinstance(output, tuple):
        return tuple(origin if x is cache else x for x in output)
    if isinstance(output, dict):
        for name in [name for name, x in output.items() if x is cache]:
            output[name] = origin
    return output
