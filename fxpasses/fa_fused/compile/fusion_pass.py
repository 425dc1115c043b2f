"""The pipeline as an Inductor custom pass, with the cache key that keeps caches right."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path
from typing import Any

from torch import fx

import fa_kernels
from fa_fused.common import config, torch_private
from fa_fused.common.report import log_fallbacks
from fa_fused.compile import pipeline
from fa_fused.compile.aot_package import make_packageable


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for package in (Path(__file__).parents[1], Path(fa_kernels.__file__).parent):
        for path in sorted([*package.rglob("*.py"), *package.rglob("*.cu*")]):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def cache_key(*parts: object) -> str:
    return hashlib.sha256(repr((_source_digest(), parts)).encode()).hexdigest()


class FusionPass(torch_private.CustomGraphPass):
    """For Inductor's ``post_grad_custom_pre_pass`` or ``post_grad_custom_post_pass``."""

    def __init__(self, **settings: Any) -> None:
        self._settings = config.checked(settings)

    def __call__(self, graph: fx.Graph) -> None:
        log_fallbacks(pipeline.run(graph, config.resolve(self._settings)).outcomes)
        if torch_private.is_building_package():
            make_packageable(graph)

    def uuid(self) -> str:
        return cache_key(config.resolve(self._settings))
