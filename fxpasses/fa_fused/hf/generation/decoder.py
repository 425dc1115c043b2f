"""One forward pass: the model's own code, with its layers compiled and its cache borrowed."""

from __future__ import annotations

import contextlib
import copy
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import DynamicCache, PreTrainedModel

from fa_fused.common import module_private, torch_private
from fa_fused.hf.cache import FP8Cache
from fa_fused.hf.generation.buffers import KVLayout
from fa_fused.hf.generation.fingerprint import autocast_dtype
from fa_fused.hf.generation.layers import Arguments, LayerCompiler, run_layer
from fa_fused.hf.generation.masks import (
    ATTENTION_IMPLEMENTATIONS,
    Padding,
    deferring_masks,
    padding_of,
)
from fa_fused.hf.generation.probe import (
    Structure,
    UnsupportedError,
    decoder_layers,
    intercepting,
    probe,
)
from fa_fused.hf.generation.views import EmptyView
from fa_fused.hf.generation.working_cache import Clock, WorkingCache, length_of, why_not_borrowed
from fa_fused.scaled_linear import has_fp8

# Held for a step: it swaps things that threads share, and a capture takes over the GPU's RNG.
STEP_LOCK = threading.RLock()
_RECOMPILE_LIMIT = 64  # for one kind of step of one model, whose layers may be of several kinds
_SHAPE_OF_CACHE = "num_hidden_layers", "layer_types", "sliding_window"
# Dynamo gives a size of 1 a graph of its own. The others are hints for Inductor's tiles.
_WARM_UP_SIZES = ((1, 384), (1, 1), (6, 384), (6, 1))


class Decoder:
    def __init__(
        self, model: Any, forward: Callable[..., Any], backend: Any, fp8_cache: bool
    ) -> None:
        self.model, self.forward, self.compiler = model, forward, LayerCompiler(backend)
        self._fp8_cache = fp8_cache
        self.parameters = inspect.signature(forward).parameters
        self.cache_name = "cache" if "cache" in self.parameters else "past_key_values"
        self._probed_for: Any = None
        self._problem: str | None = None
        self.structure = Structure([], 0, None)
        self._progress: Any = None
        self._layers: list[tuple[str, nn.Module]] = []
        self._warmed: set[Hashable] = set()

    @property
    def config(self) -> Any:
        return self.model.config.get_text_config(decoder=True)

    def on_its_device(self) -> Any:
        """Streams and CUDA graphs belong to the current GPU."""
        device = self.model.device
        return torch.cuda.device(device if device.type == "cuda" else -1)

    def check_model(self) -> None:
        """Raises `UnsupportedError` unless the layers, as the model now is, can be compiled."""
        model = self.model
        if not isinstance(model, PreTrainedModel):
            raise UnsupportedError("it is not a transformers model")
        if model.config.is_encoder_decoder:
            raise UnsupportedError("it is an encoder-decoder model")
        if (attention := self.config._attn_implementation) not in ATTENTION_IMPLEMENTATIONS:
            raise UnsupportedError(f"its attn_implementation is {attention!r}, and not 'sdpa'")
        if "position_ids" not in self.parameters:  # its positions would follow the mask's width
            raise UnsupportedError("it takes no position_ids")
        if model.training and model.is_gradient_checkpointing:  # which turns its cache off
            raise UnsupportedError("it is set up for training; call model.eval()")
        layers = decoder_layers(model)
        if any("forward" in vars(layer) for layer in layers.values()):
            raise UnsupportedError("its layers are wrapped, as they are under a device_map")
        if any(map(module_private.has_keyword_hooks, model.modules())):
            raise UnsupportedError("it has a hook that takes keyword arguments, such as the cache")
        shape = [copy.copy(getattr(self.config, name, None)) for name in _SHAPE_OF_CACHE]
        state = *layers.values(), *shape, attention, model.device, model.dtype, model.training
        state = *state, autocast_dtype(model)
        if state != self._probed_for:
            self._layers, self._probed_for, self._problem = list(layers.items()), None, None
            try:
                self.structure = probe(model, self.forward, list(layers.values()), self.cache_name)
            except UnsupportedError as error:
                self._problem = str(error)
            self._probed_for = state
            self._warmed.clear()
        if self._problem:
            raise UnsupportedError(self._problem)

    def check_inputs(self, inputs: dict[str, Any]) -> None:
        """Raises `UnsupportedError` for the arguments of a step that has to run as it did."""
        mask = inputs.get("attention_mask")
        if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
            raise UnsupportedError("the attention mask is not 2-D")
        if self.cache_name != "cache" and inputs.get("cache") is not None:
            raise UnsupportedError(f"the cache is a {type(inputs['cache']).__name__}")
        for name, is_asked in (vars(self.config) | inputs).items():
            name = name.lstrip("_")
            if name.startswith("output_") and is_asked is True and name != "output_hidden_states":
                raise UnsupportedError(f"{name} is set")

    def with_cache_renamed(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Newer versions of transformers have a shorter name, and still take the old one."""
        if "past_key_values" in inputs and inputs.get(self.cache_name) is None:
            inputs[self.cache_name] = inputs.pop("past_key_values")
        return inputs

    def borrow(self, cache: Any, batch: int, is_default: bool = False) -> WorkingCache:
        """Without a ``cache``, it is the one that the model would make.

        ``is_default``: the user has named no cache, so its format is ours to pick.
        """
        cache = DynamicCache(config=self.config) if cache is None else cache
        layouts = self.structure.layouts
        if reason := why_not_borrowed(cache, layouts):
            raise UnsupportedError(reason)
        if (length := length_of(cache)) is None:
            raise UnsupportedError("the cache's layers differ in length")
        may_pack = is_default and not length and type(cache) is DynamicCache
        packs = [
            may_pack and self._takes_fp8(layout) and not self.compiler.skips_any(*layer)
            for layer, layout in zip(self._layers, layouts, strict=True)
        ]
        return WorkingCache(cache, layouts, batch, length, packs)

    def _takes_fp8(self, layout: KVLayout) -> bool:
        """A checkpoint with scales for its cache rounds K and V anyway, so codes lose nothing."""
        return self._fp8_cache if layout.scaled is None else has_fp8(layout.k.device)

    def step(
        self,
        inputs: dict[str, Any],
        clock: Clock | None = None,
        padding: Padding | None = None,
        is_dry: bool = False,
        stores: Sequence[Sequence[Tensor]] = (),
    ) -> Any:
        """``inputs`` hold a `WorkingCache`, or none. A ``clock`` comes with its ``padding``.

        ``stores`` take each layer's K and V of a first prompt, in place of the cache.
        """
        cache = inputs.get(self.cache_name)
        batch, tokens = sizes_of(inputs)
        arguments, length = Arguments(batch, tokens), tokens + (cache.length if cache else 0)
        positions = inputs.get("position_ids")
        if positions is not None and positions.dim() == 2:  # it may be one row for all, or not
            inputs = inputs | {"position_ids": positions.expand(batch, -1)}

        def find_padding(mask: Tensor | None) -> Padding:
            if padding is not None and _is_same(mask, inputs["attention_mask"]):
                return padding
            return padding_of(mask, batch, length, self.model.device)

        def call(index: int, args: Any, kwargs: Any) -> Any:
            name, layer = self._layers[index]
            view = cache.view(index) if cache else EmptyView()
            real = arguments.of_layer(args, kwargs, cache or view, view)
            hooked = [x for x in layer.modules() if x is not layer and module_private.hooks_of(x)]
            if any(map(has_users_hooks, hooked)):
                result = None if is_dry else run_layer(layer, *real, view)
            else:
                with module_private.without_hooks(hooked):
                    result = self.compiler.call(name, layer, *real, view, is_dry)
            if is_dry:
                return self._unchanged(args[0])
            if stores and isinstance(view, EmptyView):
                for store, x in zip(stores[index], view.new, strict=True):
                    store.copy_(x)
            elif cache:
                cache.commit(index, view)
            return result

        with self._stepping(None if stores else cache, (batch, tokens), clock, call, find_padding):
            return self.forward(**inputs)

    @contextlib.contextmanager
    def _stepping(
        self, cache: Any, sizes: tuple[int, int], clock: Clock | None, call: Any, find_padding: Any
    ) -> Iterator[None]:
        with (
            STEP_LOCK,
            torch_private.compiling_up_to(_RECOMPILE_LIMIT),
            intercepting([layer for _, layer in self._layers], call),
            deferring_masks(self.config, sizes, find_padding),
            contextlib.ExitStack() as stack,
        ):
            if cache:
                stack.callback(cache.end_step)
                cache.begin_step(sizes[1], clock)
            yield
            self._show_progress()

    def _unchanged(self, hidden: Tensor) -> Any:
        count = self.structure.tuple_length
        return (hidden, *[None] * (count - 1)) if count else hidden

    @contextlib.contextmanager
    def warming_up(self, like: WorkingCache) -> Iterator[None]:
        """Around a ``generate()``. The first with a kind of cache compiles for all sizes."""
        kind = like.is_fp8, like.holds_codes, torch.is_inference_mode_enabled()
        if kind in self._warmed:
            yield
            return
        # After the dry runs, the prompt and the first decode step build their kernels.
        with tqdm(desc="fa_fused compiles", total=len(_WARM_UP_SIZES) + 2) as self._progress:
            for batch, tokens in _WARM_UP_SIZES:
                is_packed = like.is_fp8 and not like.holds_codes and tokens == 1
                origin = FP8Cache(self.config, 256) if is_packed else None
                cache = self.borrow(origin, batch, is_default=like.holds_codes)
                ids = torch.ones(batch, tokens, dtype=torch.int64, device=self.model.device)
                inputs = self.step_inputs(ids, ids, None, cache)
                with STEP_LOCK, module_private.without_hooks(self.model.modules()):
                    self.step(inputs, is_dry=True)
            self._warmed.add(kind)
            yield

    def _show_progress(self) -> None:
        if bar := self._progress:
            bar.update()
            if bar.n == bar.total:
                bar.close()

    def step_inputs(
        self, tokens: Tensor, positions: Tensor | None, mask: Tensor | None, cache: WorkingCache
    ) -> dict[str, Any]:
        """As transformers' loop passes them."""
        inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": mask}
        kept = {"logits_to_keep": 1} if "logits_to_keep" in self.parameters else {}
        return {**inputs, **kept, self.cache_name: cache, "use_cache": True, "return_dict": True}


def sizes_of(inputs: dict[str, Any]) -> tuple[int, int]:
    tokens = inputs.get("inputs_embeds")
    tokens = inputs.get("input_ids") if tokens is None else tokens
    if not isinstance(tokens, Tensor) or tokens.dim() < 2 or 0 in tokens.shape:
        raise UnsupportedError("the call has no batch of tokens")
    return tokens.shape[0], tokens.shape[1]


def _is_same(a: Tensor | None, b: Tensor | None) -> bool:
    """GPT-2 passes on a view of its mask."""
    return a is b or (a is not None and b is not None and a.is_set_to(b))


def has_users_hooks(module: nn.Module) -> bool:
    """transformers leaves hooks of its own behind, which are idle unless outputs are asked for."""
    hooks = module_private.hooks_of(module)
    return bool(hooks) and any(getattr(x, "__name__", "") != "output_capturing_hook" for x in hooks)
