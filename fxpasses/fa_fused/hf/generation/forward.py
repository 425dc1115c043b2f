"""Picks what runs each forward pass: a CUDA graph, the compiled layers, or the model as it was."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import torch

from fa_fused.hf.generation.cuda_graphs import State, StepGraphs
from fa_fused.hf.generation.decode_steps import DecodeSteps, Tail
from fa_fused.hf.generation.decoder import STEP_LOCK, Decoder, has_users_hooks, sizes_of
from fa_fused.hf.generation.fingerprint import fingerprint
from fa_fused.hf.generation.masks import padding_of
from fa_fused.hf.generation.probe import UnsupportedError
from fa_fused.hf.generation.prompts import ShortPrompts
from fa_fused.hf.generation.working_cache import WorkingCache
from fa_kernels.runtime.log import warn_once

_STEP_INPUTS = {"input_ids", "position_ids", "attention_mask", "use_cache", "return_dict"}


@dataclasses.dataclass
class Call:
    """One ``generate()`` on a borrowed cache."""

    prompt_length: int  # with what the cache held
    why_no_graph: str | None
    steps: DecodeSteps | None = None
    frozen: Hashable = None  # the model's fingerprint, once a graph has needed it


class Forward:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._graphs = decoder, StepGraphs()
        self._prompts = ShortPrompts(decoder)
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
                if working is None:
                    return decoder.step(inputs)
                if isinstance(cache, WorkingCache):
                    return self._step_of_call(inputs, cache)
                with decoder.on_its_device():
                    output = self._lone_step(inputs | {decoder.cache_name: working}, working)
                return with_origin(output, working)
        warn_once(f"{type(decoder.model).__name__} runs uncompiled, as {self.why_eager}")
        if isinstance(cache, WorkingCache):
            return decoder.forward(**inputs | {decoder.cache_name: cache.give_back()})
        return decoder.forward(*args, **kwargs)

    def _borrow(self, inputs: dict[str, Any], cache: Any) -> WorkingCache | None:
        decoder = self._decoder
        if not isinstance(cache, WorkingCache):
            if torch.is_grad_enabled():
                raise UnsupportedError("gradients are on; run inference under torch.no_grad()")
            kinds = {type(x) for x in inputs.values() if isinstance(x, torch.Tensor)}
            if kinds - {torch.Tensor} or torch.jit.is_tracing():
                raise UnsupportedError("the call is being traced, or has a tensor subclass")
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

    def _lone_step(self, inputs: dict[str, Any], cache: WorkingCache) -> Any:
        """Of the user's own loop. Only a static cache is still in its place at the next step."""
        is_decode = cache.is_in_place and cache.length and sizes_of(inputs)[1] == 1
        mask = inputs.get("attention_mask")
        is_decode = is_decode and (mask is None or mask.shape[1] == cache.length + 1)
        if not is_decode or self.why_no_graph_for(inputs) or self.why_no_graph():
            return self._decoder.step(inputs)
        return self._replayed(inputs, cache, Call(0, None))

    def _step_of_call(self, inputs: dict[str, Any], cache: WorkingCache) -> Any:
        call = self.calls[id(cache)]
        is_decode = cache.length >= call.prompt_length and sizes_of(inputs)[1] == 1
        if is_decode and not call.why_no_graph:
            call.why_no_graph = self.why_no_graph_for(inputs)
        if is_decode and not call.why_no_graph:
            return self._replayed(inputs, cache, call)
        call.steps = None
        is_short = not (cache.length or call.why_no_graph) and self._prompts.takes(inputs)
        if is_short and not self.why_no_graph_for(inputs):
            return self._prompts.step(inputs, cache, self._frozen(call))
        return self._decoder.step(inputs)

    def _replayed(self, inputs: dict[str, Any], cache: WorkingCache, call: Call) -> Any:
        """Outside our loop, a graph holds the forward pass alone."""
        state = {"tokens": inputs["input_ids"]}
        if (positions := inputs.get("position_ids")) is not None:
            state["positions"] = positions.expand_as(state["tokens"])
        own = {} if call.steps else {name: x.clone() for name, x in state.items()}
        mask, batch = inputs.get("attention_mask"), len(state["tokens"])
        steps = call.steps or self.step_maker(call, cache, mask, batch)(own)
        steps.make_room()
        for name, x in state.items():
            steps.state[name].copy_(x)
        fields = {"logits": steps.run()[0].clone(), self._decoder.cache_name: cache}
        return self._decoder.structure.output_type(**fields)

    def why_no_graph(self) -> str | None:
        """A replay runs no Python."""
        model, config = self._decoder.model, self._decoder.config
        hooked = (name for name, module in model.named_modules() if has_users_hooks(module))
        if (name := next(hooked, None)) is not None:
            return f"{name or 'the model'} has a hook"
        if getattr(model, "_tp_size", None):
            return "the model is tensor-parallel"
        if getattr(config, "output_hidden_states", False):
            return "the steps take output_hidden_states"
        return None if self._decoder.structure.output_type else "a step gives more than logits"

    def why_no_graph_for(self, inputs: dict[str, Any]) -> str | None:
        positions = inputs.get("position_ids")
        # A model may find its positions from the mask, and a graph's mask has another width.
        if inputs.get("attention_mask") is not None if positions is None else positions.dim() != 2:
            return "the steps have no position_ids of [batch, tokens]"
        if not inputs.get("return_dict", self._decoder.model.config.return_dict):
            return "the steps return tuples"
        known = {*_STEP_INPUTS, self._decoder.cache_name}
        known |= {"logits_to_keep"} if isinstance(inputs.get("logits_to_keep"), int) else set()
        others = [
            x for x in inputs.keys() - known if inputs[x] is not None and inputs[x] is not False
        ]
        return f"the steps take {min(others)}" if others else None

    def step_maker(
        self, call: Call, cache: WorkingCache, mask: Any, batch: int
    ) -> Callable[..., DecodeSteps]:
        """Reading the mask waits for the GPU, so our loop does this ahead of the prompt."""
        length = 0 if mask is None else mask.shape[1]
        padding = padding_of(mask, batch, length, self._decoder.model.device)

        def make(state: State, tail: Tail | None = None) -> DecodeSteps:
            shared = self._decoder, self._graphs, self._frozen(call)
            call.steps = DecodeSteps(*shared, cache, padding, mask is not None, state, tail)
            return call.steps

        return make

    def _frozen(self, call: Call) -> Hashable:
        if call.frozen is None and self._decoder.model.device.type == "cuda":
            call.frozen = fingerprint(self._decoder.model)
        return call.frozen


def with_origin(output: Any, cache: WorkingCache) -> Any:
    """Gives the cache back, and puts it in the place of ours."""
    origin = cache.give_back()
    if isinstance(output, tuple):
        return tuple(origin if x is cache else x for x in output)
    if isinstance(output, dict):
        for name in [name for name, x in output.items() if x is cache]:
            output[name] = origin
    return output
