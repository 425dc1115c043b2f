"""Takes over the quantization of Q, K and V from compressed-tensors' hook and submodules."""

from __future__ import annotations

from typing import Any

from torch import nn

from fa_fused.common import module_private
from fa_fused.common.recipes import check_compressed_is_fp8
from fa_fused.hf.checkpoints.plain import NotConvertedError, compressed_group, is_from
from fa_fused.hf.kv_scales import cache_argument, round_keys_and_values, round_queries

_HOOKED_ATTENTION = "ct_hooked_attention"


def is_quantized_attention(module: nn.Module) -> bool:
    return hasattr(module, "quantization_scheme") and hasattr(module, "kv_cache")


def check_attention(module: Any) -> None:
    """Raises one of `LEFT_ERRORS` unless `convert_attention` keeps all that the module does."""
    inputs = module.quantization_scheme.input_activations
    check_compressed_is_fp8(compressed_group(module), "input_activations")
    if inputs.dynamic or inputs.strategy not in ("tensor", "attn_head"):
        raise NotConvertedError("its cache's scales are not static, by tensor or by head")
    if "forward" in vars(module) or cache_argument(type(module)) is None:
        raise NotConvertedError("it has a forward of its own, as under a device_map")
    # A hook that takes keywords sees the library's stand-in for the cache.
    hooks = module_private.keyword_pre_hooks(module).values()
    if [is_from(hook, "compressed_tensors.modeling") for hook in hooks] != [True]:
        raise NotConvertedError("it has a hook that takes keyword arguments")
    for part in filter(None, (module.kv_cache, getattr(module, "impl", None))):
        if module_private.hooks_of(part) or not is_from(
            part.forward, "compressed_tensors.modeling"
        ):
            raise NotConvertedError("its queries, keys or values have a hook or a transform")


def convert_attention(module: Any) -> None:
    module_private.remove_keyword_pre_hooks(module)
    del module.kv_cache, module.quantization_scheme, module.quantization_status
    round_keys_and_values(module)
    if hasattr(module, "impl"):
        if module.config._attn_implementation == _HOOKED_ATTENTION:
            module.config._attn_implementation = module.impl._original_impl
        del module.impl
        round_queries(module)
