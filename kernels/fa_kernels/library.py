"""Registers our custom ops. Through `Library`, a call costs less than through `custom_op`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("fa_fused", "FRAGMENT")
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}  # by op


def define(
    schema: str, run: Callable[..., Any], shapes: Callable[..., Any], only_in_graphs: bool = False
) -> Any:
    """``only_in_graphs``: the passes put it only in inference graphs, so it skips autograd."""
    name = schema[: schema.index("(")]
    _library.define(schema, tags=(torch.Tag.needs_fixed_stride_order,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    if only_in_graphs:
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"fa_fused::{name}", shapes, lib=_library)
    op = getattr(torch.ops.fa_fused, name).default
    IMPLEMENTATIONS[op] = run
    return op
