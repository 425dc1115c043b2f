"""Picks the loop for each ``generate()``. transformers prepares the call, whichever it is."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import (
    GenerationMixin,
    LogitsProcessorList,
    StoppingCriteriaList,
    StopStringCriteria,
)
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from fa_fused.common.report import Generation
from fa_fused.hf.generation.decode_steps import NO_GPU
from fa_fused.hf.generation.decoder import STEP_LOCK, Decoder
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
_NO_CACHE = "the call uses no cache of the usual kind"
_REPLACED = "_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"


class Generate:
    def __init__(self, decoder: Decoder, forward: Forward, original: Callable[..., Any]) -> None:
        self._model, self._decoder, self._forward = decoder.model, decoder, forward
        self._original = original
        self.last: Generation | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            arguments = self._with_custom_generate(args, kwargs)
        except UnsupportedError as error:
            reason = str(error)
        else:
            with self._decoder.on_its_device():
                return self._original(**arguments)
        return self._unaided(functools.partial(self._original, *args, **kwargs), reason)

    def _unaided(self, generate: Callable[[], Any], reason: str) -> Any:
        """Each forward pass decides for itself, and none is a CUDA graph."""
        self._forward.why_eager = "the call did not reach the model's forward"
        result, why_eager = generate(), self._forward.why_eager
        steps = "eager" if why_eager else "compiled"
        self.last = Generation("transformers", steps, why_eager or reason)
        return result

    def _with_custom_generate(self, args: Any, kwargs: Any) -> dict[str, Any]:
        """The call's arguments, such that transformers prepares it and then hands it to us."""
        if not _is_stock(self._original, "generate"):
            raise UnsupportedError("the model has a generate() of its own")
        named = dict(_SIGNATURE.bind(self._model, *args, **kwargs).arguments)
        rest, model = named.pop("kwargs", {}), named.pop("self")
        config, _ = model._prepare_generation_config(named.get("generation_config"), **rest)
        method = _method_for(model, config, named)
        caches = rest.get("past_key_values"), rest.get("cache"), config.cache_implementation
        is_default = all(each is None for each in caches)
        # transformers keeps the streamer and the tokenizer from a custom loop.
        if config.stop_strings is not None and rest.get("tokenizer") is not None:
            at_strings = StopStringCriteria(rest["tokenizer"], config.stop_strings)
            criteria = StoppingCriteriaList([*(named.get("stopping_criteria") or ()), at_strings])
            named |= {"stopping_criteria": criteria, "stop_strings": None}

        def decode(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **model_kwargs: Any,
        ) -> Any:
            parts = input_ids, logits_processor, stopping_criteria, generation_config
            request = Request(*parts, named.get("streamer"))
            return self._decode(method, request, model_kwargs, is_default)

        return self._decoder.with_cache_renamed(rest | named | {"custom_generate": decode})

    def _decode(
        self, method: str, request: Request, model_kwargs: dict[str, Any], is_default: bool
    ) -> Any:
        """``is_default``: the cache is transformers' own choice, and not the user's."""
        decoder, forward = self._decoder, self._forward
        ordinary_loop = functools.partial(
            _ordinary_loop, self._model, method, request, model_kwargs
        )
        try:
            cache, call = self._borrow(request, model_kwargs, is_default)
        except UnsupportedError as error:
            return self._unaided(ordinary_loop, str(error))
        reason = call.why_no_graph or self._why_not_our_loop(method, request, model_kwargs)
        model_kwargs[decoder.cache_name], forward.calls[id(cache)] = cache, call
        decoder.compiler.problem = None
        try:
            with decoder.warming_up(cache):
                result = ordinary_loop() if reason else self._our_loop(request, call, model_kwargs)
        finally:
            del forward.calls[id(cache)]
        no_graph = call.why_no_graph or (call.steps.problem if call.steps else None)
        no_graph = no_graph or (None if self._model.device.type == "cuda" else NO_GPU)
        eager = forward.why_eager or decoder.compiler.problem
        steps = "eager" if eager else "compiled" if no_graph else "cuda_graph"
        reasons = ", and ".join(dict.fromkeys(filter(None, (reason, eager, no_graph))))
        self.last = Generation("transformers" if reason else "fa_fused", steps, reasons or None)
        # Nobody sees a default cache unless it is returned, so it need not be unpacked.
        return result if is_default and isinstance(result, Tensor) else with_origin(result, cache)

    def _borrow(
        self, request: Request, model_kwargs: dict[str, Any], is_default: bool
    ) -> tuple[WorkingCache, Call]:
        decoder, (batch, given) = self._decoder, request.prompt.shape
        with STEP_LOCK:
            decoder.check_model()
            decoder.check_inputs(model_kwargs)
            why_no_graph = self._forward.why_no_graph()
        if model_kwargs.get(decoder.cache_name) is None:
            raise UnsupportedError(_NO_CACHE)
        cache = decoder.borrow(model_kwargs[decoder.cache_name], batch, is_default)
        # The mask spans the cache and the prompt, whether or not the prompt repeats the cache's.
        mask = model_kwargs.get("attention_mask")
        length = getattr(request.config, "_mask_length", cache.length + given)
        length = length if mask is None else mask.shape[1]
        cache.expect(length + request.most_length - given - 1)
        cache.check_room(length + max(request.least_length - given - 1, 0))
        return cache, Call(length, why_no_graph)

    def _why_not_our_loop(
        self, method: str, request: Request, model_kwargs: dict[str, Any]
    ) -> str | None:
        if method != "_sample":
            return "the mode is beam search"
        for name in _REPLACED:
            if not _is_stock(getattr(self._model, name), name):
                return f"the model has a {name} of its own"
        if getattr(self._model.forward, "run", None) is not self._forward:
            return "the model's forward is wrapped"
        if request.prompt.device != self._model.device:
            return "the prompt is not on the model's device"
        later = model_kwargs | {"inputs_embeds": None, "return_dict": True}
        on_host = why_not_on_device(request.processors, request.criteria, request.prompt.shape[1])
        return on_host or self._forward.why_no_graph_for(later)

    def _our_loop(self, request: Request, call: Call, model_kwargs: dict[str, Any]) -> Any:
        name = self._decoder.cache_name
        cache, mask = model_kwargs[name], model_kwargs.get("attention_mask")
        new_steps = self._forward.step_maker(call, cache, mask, len(request.prompt))
        logits = self._model._prefill(request.prompt, request.config, model_kwargs).logits
        fields = Loop(request, cache).run(logits, model_kwargs["position_ids"], new_steps)
        if not request.config.return_dict_in_generate:
            return fields["sequences"]
        return GenerateDecoderOnlyOutput(**fields, **{name: cache})


def _method_for(model: Any, config: Any, named: dict[str, Any]) -> str:
    """Of transformers' loop, if that can work on a borrowed cache."""
    mode = config.get_generation_mode(named.get("assistant_model"))
    if mode not in _METHODS or (config.num_beams > 1 and named.get("streamer") is not None):
        raise UnsupportedError(f"the mode is {mode.value}")
    if named.get("custom_generate") is not None or config.token_healing:
        raise UnsupportedError("custom_generate or token_healing is set")
    if named.get("synced_gpus") or is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model):
        raise UnsupportedError("several processes have to keep in step")
    if not config.use_cache or config.cache_implementation == "paged":
        raise UnsupportedError(_NO_CACHE)
    return _METHODS[mode]


def _ordinary_loop(model: Any, method: str, request: Request, model_kwargs: dict[str, Any]) -> Any:
    """It draws tokens under the lock: torch refuses to while another thread captures a graph."""
    prompt, processors, criteria, config, streamer = request
    with contextlib.ExitStack() as drawing:

        def lock(input_ids: Tensor, scores: Tensor) -> Tensor:
            drawing.enter_context(STEP_LOCK)
            return scores

        def unlock(*_: Any, **__: Any) -> bool:
            drawing.close()
            return False

        if config.do_sample:
            processors = LogitsProcessorList([*processors, lock])
            criteria = StoppingCriteriaList([unlock, *criteria])
        streaming = {} if streamer is None else {"streamer": streamer}
        loop = getattr(type(model), method)
        return loop(model, prompt, processors, criteria, config, **streaming, **model_kwargs)


def _is_stock(method: Any, name: str) -> bool:
    return getattr(method, "__func__", None) is getattr(GenerationMixin, name)
