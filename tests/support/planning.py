"""Plans and runs one planner by itself, past the ops and their cache of plans."""

import contextlib
from unittest import mock

import torch
from torch.utils import _pytree

from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.target import target_of


def plan_of(planner, *args, target=None):
    """``args`` may hold tensors inside named tuples. Also returns the arguments of a run."""
    leaves, tree = _pytree.tree_flatten(args)

    def flat(plan, *buffers):
        results = planner(plan, *_pytree.tree_unflatten(buffers, tree))
        if not isinstance(results, tuple):
            return results
        return tuple(x for x in results if x is not None)

    device = next(x.device for x in leaves if isinstance(x, torch.Tensor))
    return Plan(flat, leaves, {}, target or target_of(device), strict=True), leaves


def run(planner, *args):
    """On a CPU, Triton kernels run under the interpreter."""
    plan, leaves = plan_of(planner, *args)
    return plan.build(next(x.device for x in leaves if isinstance(x, torch.Tensor)))(leaves)


def on_tensors(planner):
    return lambda *args: run(planner, *args)


def kernel_names(plan):
    steps = [step for step, _ in plan.steps]
    return [
        step.source.split("/")[-1] if hasattr(step, "source") else step.kernel.__name__
        for step in steps
        if not hasattr(step, "function")
    ]


@contextlib.contextmanager
def built_plans():
    """Yields a list of the plans that are built inside the block."""
    plans, build = [], Plan.build
    with mock.patch.object(Plan, "build", lambda *a: plans.append(a[0]) or build(*a)):
        yield plans
