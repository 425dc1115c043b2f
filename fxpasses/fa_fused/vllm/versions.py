"""What only some versions of vLLM ask a backend. Each version ignores the others' methods."""

from __future__ import annotations

import importlib.metadata
from typing import Any

from torch.torch_version import TorchVersion

_OLDEST = "0.26"


def unusable_vllm() -> str | None:
    """Why the plug-in cannot serve here, without importing vLLM."""
    try:
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return "vLLM is not installed"
    return f"it needs vLLM {_OLDEST} or newer" if TorchVersion(version) < _OLDEST else None


class VersionedMethods:
    """In all of them, a layer's cache is ``[pages, kv_heads, page_size, 2 * head_size]``."""

    # vLLM 0.26 takes the shape and the memory order from the backend. Later ones choose both.

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, *_: Any, **__: Any
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        """The kernels take any, so it is the one that the user or a KV connector has set."""
        from vllm.v1.attention.backends.utils import get_kv_cache_layout

        page = (1, 2, 3) if get_kv_cache_layout() == "HND" else (2, 1, 3)
        if not include_num_layers_dimension:
            return 0, *page
        return (1, 2, 0, 3, 4) if page[0] == 1 else (1, 0, 3, 2, 4)

    # Later versions may shorten drafts on the GPU, and we split a batch by the host's lengths.

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False
