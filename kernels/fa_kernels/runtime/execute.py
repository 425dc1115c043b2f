"""Runs an op's call through its plan, which is made once for each layout of its tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from fa_kernels.runtime import builds
from fa_kernels.runtime.context import enter_context, this_thread
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.target import target_of


# Each new token count adds a plan, and pushes out the one that has gone unused the longest.
@functools.lru_cache(maxsize=4096)
def plan_cache(*key: Hashable) -> list[Any]:
    """The plan for ``key`` and the function that runs it, or an empty list to put them in."""
    return []


def execute(planner: Callable[..., Any], *args: Any, strict: bool = False, **options: Any) -> Any:
    """``planner`` is as for `Plan`. One of the first two arguments is a tensor."""
    first = args[0] if args[0] is not None else args[1]
    if first.is_cuda:
        device = first.get_device()
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):  # kernels are loaded and launched on the current one
                return execute(planner, *args, strict=strict, **options)
        if not this_thread.has_context:
            enter_context()
    else:
        device = first.device
    layouts = [
        x
        if x is None or not isinstance(x, Tensor)
        else (x.shape, x.stride(), x.dtype, x.data_ptr() % 16)
        for x in args
    ]
    entry = plan_cache(planner, device, strict, *layouts, *options.items())
    while True:
        plan, run = entry or (Plan(planner, args, options, target_of(first.device), strict), None)
        try:
            if run is None:
                run = plan.build(first.device)
                entry[:] = plan, run
            return run(args)
        except Exception as error:
            if strict or not builds.gives_up(plan.choice, error):
                raise
            entry[:] = Plan(planner, args, options, plan.target), None


def planned(planner: Callable[..., Any]) -> Callable[..., Any]:
    """The implementation of an op whose schema has the planner's arguments."""
    return functools.partial(execute, planner)
