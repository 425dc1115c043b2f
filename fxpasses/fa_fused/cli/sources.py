"""Reads a model's config, from transformers or diffusers, and builds or loads the model."""

from __future__ import annotations

import argparse
import contextlib
import copy
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import torch

import fa_fused
from fa_fused.cli.errors import UsageError, failing_as

_DEPTH = re.compile(r"num_(hidden_|single_|decoder_)?layers|n_layers?|(en|de)coder_layers|depth")
_WHERE = "Give a hub name or a folder with a config.json."
_HEADS = "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM"


class Source(Protocol):
    """``quantization`` is what the checkpoint says of its own, or empty."""

    quantization: dict[str, Any]

    def build(self, device: str) -> Any:
        """In bf16, with random weights and plain linears."""

    def load(self) -> Any:
        """In bf16, on the CPU, with the checkpoint's weights and scales."""


def source_of(options: argparse.Namespace) -> Source:
    name = options.model
    if Path(name).is_file():
        raise UsageError(f"{name} is a file. {_WHERE}")
    if not Path(name).is_dir() and name.startswith(("/", ".", "~")):
        raise UsageError(f"there is no folder {name}. {_WHERE}")
    for folder in ("", "transformer", "unet"):  # a pipeline keeps its denoiser in a folder
        if (config := _read_json(name, str(Path(folder, "config.json")))) is not None:
            break
    else:
        if not Path(name).is_dir():
            _download(name, "config.json", is_needed=True)  # which tells why, as no network
        raise UsageError(f"found no config.json in {name}. {_WHERE}")
    with failing_as(f"cannot read the config of {name}"):
        if "_class_name" in config and "model_type" not in config:
            return _Diffusers(options, config, folder)
        return _Transformers(options)


def _read_json(name: str, file: str) -> dict[str, Any] | None:
    path = Path(name, file) if Path(name).is_dir() else _download(name, file)
    with failing_as(f"cannot read {path}"):
        return dict(json.loads(path.read_bytes())) if path and path.is_file() else None


def _download(name: str, file: str, is_needed: bool = False) -> Path | None:
    with failing_as("a hub name needs huggingface_hub", "Install fa-fused with its hf extra."):
        from huggingface_hub import errors, hf_hub_download
    missing = () if is_needed else (errors.EntryNotFoundError,)
    with (
        failing_as(f"{name} is no folder, and the hub does not give it"),
        contextlib.suppress(*missing),
    ):
        return Path(hf_hub_download(name, file))
    return None


def _first_layers(fields: dict[str, Any], layers: int) -> dict[str, Any]:
    """The changes to a config that cut each of its stacks, with its lists of one entry a layer."""
    depths = {k: x for k, x in fields.items() if _DEPTH.fullmatch(k) and type(x) is int}
    changes: dict[str, Any] = {key: layers for key, depth in depths.items() if depth > layers}
    for key, x in fields.items():
        if changes and "layer" in key and isinstance(x, list) and len(x) in depths.values():
            changes[key] = x[:layers]
    return changes


def _parts_of(config: Any) -> list[Any]:
    """A transformers config, and those inside it, such as its ``text_config``."""
    inner = (x for x in vars(config).values() if hasattr(x, "get_text_config"))
    return [config, *(part for x in inner for part in _parts_of(x))]


class _Transformers:
    def __init__(self, options: argparse.Namespace) -> None:
        with failing_as("transformers is needed", "Install fa-fused with its hf extra."):
            import transformers

            from fa_fused.hf.checkpoints.loading import quantization_of
        self._name = options.model
        self._how = {"dtype": torch.bfloat16, "attn_implementation": options.attention}
        self._config = config = transformers.AutoConfig.from_pretrained(
            options.model, trust_remote_code=False
        )
        for part in _parts_of(config) if options.layers else ():
            for key, x in _first_layers(vars(part), options.layers).items():
                setattr(part, key, x)
        self.quantization = quantization_of(options.model, config)

    def build(self, device: str) -> Any:
        with failing_as(f"cannot build {self._name}"), torch.device(device):
            plain = copy.deepcopy(self._config)
            for part in _parts_of(plain):
                vars(part).pop("quantization_config", None)
            return self._class()._from_config(plain, **self._how).eval()

    def load(self) -> Any:
        with failing_as(f"cannot load the weights of {self._name}"):
            self._config.architectures = [self._class().__name__]
            return fa_fused.hf.from_pretrained(self._name, config=self._config, **self._how).eval()

    def _class(self) -> Any:
        """The one that the config names, or else the one with a head, if it can generate."""
        import transformers

        config = self._config
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        if kind := next(filter(None, named), None):
            return kind
        mappings = (getattr(transformers, f"MODEL_FOR_{head}_MAPPING") for head in _HEADS)
        with_head = next((x[type(config)] for x in mappings if type(config) in x), None)
        is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if with_head and (config.is_encoder_decoder or not is_encoder):
            return with_head
        return transformers.MODEL_MAPPING[type(config)]


class _Diffusers:
    def __init__(self, options: argparse.Namespace, config: dict[str, Any], folder: str) -> None:
        with failing_as("diffusers is needed", "Install fa-fused with its diffusers extra."):
            import diffusers
        self._name, self._folder, name = options.model, folder, config["_class_name"]
        if not hasattr(diffusers, name):
            raise UsageError(f"diffusers {diffusers.__version__} has no {name}; upgrade it")
        if options.attention:
            raise UsageError("--attention is for transformers models; leave it out")
        self._class, self._config = getattr(diffusers, name), config
        self._changes = _first_layers(config, options.layers) if options.layers else {}
        self.quantization = config.pop("quantization_config", None) or {}

    def build(self, device: str) -> Any:
        with failing_as(f"cannot build {self._name}"), torch.device(device), _in_bfloat16():
            return self._class.from_config(self._config | self._changes).eval()

    def load(self) -> Any:
        with failing_as(f"cannot load the weights of {self._name}"):
            how = {"subfolder": self._folder or None, "torch_dtype": torch.bfloat16}
            return self._class.from_pretrained(self._name, **how, **self._changes).eval()


@contextlib.contextmanager
def _in_bfloat16() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
