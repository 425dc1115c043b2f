"""Picks the loop for each ``generate()``. transformers prepares the call, whichever it is."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from fa_fused.common.report import Generation
from fa_fused.hf.cache import FP8Cache
from fa_fused.hf.generation.decoder import STEP_LOCK, Decoder, has_users_hooks
from fa_fused.hf.generation.forward import Call, Forward, with_origin
from fa_fused.hf.generation.loop import Loop, Request
from fa_fused.hf.generation.probe import UnsupportedError
from fa_fused.hf.generation.sampling import why_not_on_device
from fa_fused.hf.generation.working_cache import WorkingCache

_SIGNATURE = inspect.signature(GenerationMixin.generate)
_METHODS = {
    GenerationMode.GREEDY_SEARCH: "_sample",
    GenerationMode.SAMPLE: "_sample",
    GenerationMode.BEAM_SEARCH: "_beam_search",
    GenerationMode.BEAM_SAMPLE: "_beam_search",
}
_REPLACED = "_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"


class Generate:
    def __init__(self, decoder: Decoder, forward: Forward, original: Callable[..., Any]) -> None:
        self._model, self._decoder, self._forward = decoder.model, decoder, forward
        self._original = original
        self.last: Generation | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if not _is_stock(self._original, "generate"):
                raise UnsupportedError("the model has a generate() of its own")
            given = _SIGNATURE.bind(self._model, *args, **kwargs).arguments
            method = self._method_for(given)
        except UnsupportedError as error:
            reason = str(error)
        else:
            return self._through_custom_generate(method, given.get("streamer"), args, kwargs)
        return self._unaided(functools.partial(self._original, *args, **kwargs), reason)

    def _unaided(self, generate: Callable[[], Any], reason: str) -> Any:
        """Each forward pass decides for itself, and none is a CUDA graph."""
        self._forward.why_eager = "the call did not reach the model's forward"
        result, why_eager = generate(), self._forward.why_eager
        steps = "eager" if why_eager else "compiled"
        self.last = Generation("transformers", steps, why_eager or reason)
        return result

    def _method_for(self, given: dict[str, Any]) -> str:
        """Of transformers' loop, if that can work on a borrowed cache."""
        model, rest = self._model, given.get("kwargs", {})
        if given.get("custom_generate") is not None:
            raise UnsupportedError("custom_generate is set")
        config, _ = model._prepare_generation_config(given.get("generation_config"), **rest)
        mode = config.get_generation_mode(given.get("assistant_model"))
        if mode not in _METHODS or (config.num_beams > 1 and given.get("streamer") is not None):
            raise UnsupportedError(f"the mode is {mode.value}")
        if (
            given.get("synced_gpus")
            or is_deepspeed_zero3_enabled()
            or is_fsdp_managed_module(model)
        ):
            raise UnsupportedError("several processes have to keep in step")
        if not config.use_cache or config.cache_implementation == "paged":
            raise UnsupportedError("the call uses no cache of the usual kind")
        return _METHODS[mode]

    def _through_custom_generate(self, method: str, streamer: Any, args: Any, kwargs: Any) -> Any:
        def decode(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            tokenizer: Any = None,  # transformers keeps it for stop strings only if it is named
            **model_kwargs: Any,
        ) -> Any:
            parts = input_ids, logits_processor, stopping_criteria, generation_config, streamer
            return self._decode(method, Request(*parts), model_kwargs)

        kwargs = self._decoder.with_cache_renamed(kwargs | {"custom_generate": decode})
        device = self._model.device
        with torch.cuda.device(device if device.type == "cuda" else -1):
            return self._original(*args, **kwargs)

    def _decode(self, method: str, request: Request, model_kwargs: dict[str, Any]) -> Any:
        model, decoder, forward = self._model, self._decoder, self._forward

        def ordinary_loop() -> Any:
            streamer = {} if request.streamer is None else {"streamer": request.streamer}
            return getattr(type(model), method)(model, *request[:4], **streamer, **model_kwargs)

        try:
            cache = model_kwargs[decoder.cache_name] = self._borrow(request, model_kwargs)
        except UnsupportedError as error:
            return self._unaided(ordinary_loop, str(error))
        call = Call(self._why_no_graph())
        reason = call.why_no_graph or self._why_not_our_loop(method, request, model_kwargs)
        forward.calls[id(cache)] = call
        try:
            with decoder.warming_up(isinstance(cache.origin, FP8Cache)):
                result = ordinary_loop() if reason else self._our_loop(request, model_kwargs)
        finally:
            del forward.calls[id(cache)]
        problem = forward.why_eager or call.why_no_graph or (call.steps and call.steps.problem)
        steps = "eager" if forward.why_eager else "compiled" if problem else "cuda_graph"
        reasons = ", and ".join(dict.fromkeys(filter(None, (reason, problem))))
        self.last = Generation("transformers" if reason else "fa_fused", steps, reasons or None)
        return with_origin(result, cache)

    def _borrow(self, request: Request, model_kwargs: dict[str, Any]) -> WorkingCache:
        decoder, (batch, given) = self._decoder, request.prompt.shape
        with STEP_LOCK:
            decoder.check_model()
            decoder.check_inputs(model_kwargs)
        if model_kwargs.get(decoder.cache_name) is None:
            raise UnsupportedError("the call uses no cache of the usual kind")
        cache = decoder.borrow(model_kwargs[decoder.cache_name], batch)
        # The mask spans the cache and the prompt, whether or not the prompt repeats the cache's.
        mask = model_kwargs.get("attention_mask")
        length = getattr(request.config, "_mask_length", cache.length + given)
        length = length if mask is None else mask.shape[1]
        cache.expect(length + request.most_length - given - 1)
        cache.check_room(length + max(request.least_length - given - 1, 0))
        return cache

    def _why_no_graph(self) -> str | None:
        model = self._model
        hooked = (name for name, module in model.named_modules() if has_users_hooks(module))
        if (name := next(hooked, None)) is not None:
            return f"{name or 'the model'} has a hook"
        if getattr(model.forward, "run", None) is not self._forward:
            return "the model's forward is wrapped"
        if getattr(model, "_tp_size", None):
            return "the model is tensor-parallel"
        if getattr(self._decoder.config, "output_hidden_states", False):
            return "the steps take output_hidden_states"
        return None if self._decoder.structure.output_type else "a step gives more than logits"

    def _why_not_our_loop(
        self, method: str, request: Request, model_kwargs: dict[str, Any]
    ) -> str | None:
        if method != "_sample":
            return "the mode is beam search"
        for name in _REPLACED:
            if not _is_stock(getattr(self._model, name), name):
                return f"the model has a {name} of its own"
        later = {name: x for name, x in model_kwargs.items() if name != "inputs_embeds"}
        on_host = why_not_on_device(request.processors, request.criteria, request.prompt.shape[1])
        return on_host or self._forward.why_no_graph_for(later)

    def _our_loop(self, request: Request, model_kwargs: dict[str, Any]) -> Any:
        model, name = self._model, self._decoder.cache_name
        cache, mask = model_kwargs[name], model_kwargs.get("attention_mask")
        logits = model._prefill(request.prompt, request.config, model_kwargs).logits
        new_steps = functools.partial(self._forward.new_steps, cache, mask)
        loop = Loop(request, cache, model.device)
        fields = loop.run(logits, model_kwargs["position_ids"], new_steps)
        if not request.config.return_dict_in_generate:
            return fields["sequences"]
        return GenerateDecoderOnlyOutput(**fields, **{name: cache})


def _is_stock(method: Any, name: str) -> bool:
    return getattr(method, "__func__", None) is getattr(GenerationMixin, name)
