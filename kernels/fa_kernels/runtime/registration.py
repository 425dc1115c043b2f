"""Registers our custom ops. Through `Library`, a call costs less than through `custom_op`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fa_kernels.runtime import inductor_shim

_library = torch.library.Library("fa_fused", "FRAGMENT")
OPS: set[Any] = set()
# For each op that takes a dtype, the overload that takes its name.
DTYPES_BY_NAME: dict[Any, Any] = {}


def define(
    schema: str, run: Callable[..., Any], shapes: Callable[..., Any], only_in_graphs: bool = False
) -> Any:
    """``only_in_graphs``: the passes put it only in inference graphs, so it skips autograd."""
    name = schema[: schema.index("(")]

    def traced(*args: Any, **kwargs: Any) -> Any:
        # Inductor learns of the shortcut when the op is first compiled, and not on import.
        inductor_shim.generate_direct_calls(op)
        return shapes(*args, **kwargs)

    _library.define(schema, tags=(torch.Tag.needs_fixed_stride_order,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    if only_in_graphs:
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"fa_fused::{name}", traced, lib=_library)
    op = getattr(torch.ops.fa_fused, name).default
    op.direct = inductor_shim.direct_call(op, run)
    OPS.add(op)
    if "ScalarType" in schema:
        DTYPES_BY_NAME[op] = _define_with_names(name, schema, op)
    return op


def _define_with_names(name: str, schema: str, op: Any) -> Any:
    """An AOTInductor package of torch 2.11 hands an op another dtype than it was built with."""
    arguments = schema[len(name) :]

    def run(*args: Any, **kwargs: Any) -> Any:
        return op(*map(_as_dtype, args), **{key: _as_dtype(kwargs[key]) for key in kwargs})

    overload = f"{name}.dtypes_by_name"
    _library.define(overload + arguments.replace("ScalarType", "str"), tags=op.tags)
    _library.impl(overload, run, "CompositeExplicitAutograd")
    _library.impl(overload, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"fa_fused::{overload}", run, lib=_library)
    return getattr(torch.ops.fa_fused, name).dtypes_by_name


def _as_dtype(argument: Any) -> Any:
    is_name = isinstance(argument, str) and argument.startswith("torch.")
    return getattr(torch, argument.removeprefix("torch.")) if is_name else argument
