"""``from_pretrained``, for the checkpoints that transformers cannot load as they are."""

from __future__ import annotations

import copy
import json
import os
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

from fa_fused.common.recipes import is_modelopt
from fa_fused.hf.checkpoints import exported, fine_grained
from fa_fused.hf.checkpoints.dropped_scales import check_scales_were_loaded
from fa_fused.hf.checkpoints.plain import NotConvertedError

_OF_THE_HUB = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder"),
    "token",
)


def from_pretrained(name_or_folder: str | os.PathLike[str], **transformers_options: Any) -> Any:
    """Loads a transformers model, of the class that its config names.

    ModelOpt, AutoFP8 and fine-grained FP8 checkpoints keep their FP8 weights and all their scales,
    on any machine, and come traceable. Any other checkpoint loads as it does in transformers.
    """
    options = dict(transformers_options)
    hub = {name: options[name] for name in _OF_THE_HUB if name in options}
    config, rest = options.pop("config", None), options
    if not isinstance(config, transformers.PreTrainedConfig):
        config, rest = _read_config(config or name_or_folder, options, hub)
    load = _class_of(config).from_pretrained
    described = quantization_of(name_or_folder, config, **hub)

    def load_as(quantization: dict[str, Any]) -> Any:
        ours = copy.deepcopy(config)
        ours.quantization_config = quantization
        return load(name_or_folder, config=ours, **rest)

    if is_modelopt(described):
        if rest.get("quantization_config") is not None:
            raise ValueError("a ModelOpt checkpoint is quantized, and takes no quantization_config")
        return load_as(exported.loading_config(described))
    if described.get("quant_method") == "fp8" and rest.get("quantization_config") is None:
        try:
            return load_as(described | {"quant_method": fine_grained.METHOD})
        except fine_grained.IsAutoFP8Error:
            return load_as(exported.loading_config(described))
        except NotConvertedError:
            pass  # transformers runs it with its own kernels, or says that it dequantizes it
    model = load(name_or_folder, **transformers_options)
    check_scales_were_loaded(model[0] if isinstance(model, tuple) else model)
    return model


def quantization_of(name_or_folder: Any, config: Any, **hub: Any) -> dict[str, Any]:
    """What a checkpoint says of its own quantization. It is empty if there is none."""
    parts = config, config.get_text_config()
    found: Any = next(filter(None, (getattr(x, "quantization_config", None) for x in parts)), None)
    if found is None:
        return _hf_quant_config(name_or_folder, hub)
    return dict(found if isinstance(found, dict) else found.to_dict())


def _read_config(source: Any, options: dict[str, Any], hub: dict[str, Any]) -> tuple[Any, Any]:
    """The config with the options that change it, and the options that are left for the model."""
    kept = "dtype", "torch_dtype", "quantization_config"
    for_model = {name: options[name] for name in (*kept, "trust_remote_code") if name in options}
    for_config = {name: x for name, x in options.items() if name not in kept}
    config, rest = transformers.AutoConfig.from_pretrained(
        source, return_unused_kwargs=True, **for_config
    )
    rest = {name: x for name, x in rest.items() if name in options}
    return config, rest | hub | for_model


def _class_of(config: Any) -> Any:
    remote = [name for name in getattr(config, "auto_map", None) or () if "AutoModel" in name]
    names = *(config.architectures or ()), *sorted(remote, reverse=True)
    found = (getattr(transformers, name, None) for name in names)
    return next(filter(None, found), transformers.AutoModelForCausalLM)


def _hf_quant_config(name_or_folder: Any, hub: dict[str, Any]) -> dict[str, Any]:
    """Older versions of ModelOpt describe a checkpoint only in this file."""
    path = cached_file(
        name_or_folder,
        "hf_quant_config.json",
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub,
    )
    if path is None:
        return {}
    try:
        return {"quant_method": "modelopt", **json.loads(Path(path).read_text("utf-8-sig"))}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} does not describe a checkpoint: {error}") from error
