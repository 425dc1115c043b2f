"""Routes an attention call for its real sizes, and has the backend add its launches to a plan."""

from __future__ import annotations

import torch

from fa_kernels.attention.reference.backend import ReferenceBackend
from fa_kernels.attention.schedule import Schedule
from fa_kernels.attention.selection import BACKENDS, Policy, Route, backend_for, select
from fa_kernels.attention.spec import AttentionSpec, DenseInputs, Outputs, PagedInputs
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.plan import Plan


def route_of_node(
    spec: AttentionSpec, backend: str, query_dtype: torch.dtype, by_size: bool
) -> Route:
    """A graph node's route holds for the sizes that were known, and its tensors may have others.

    ``by_size``: `auto` took symbolic sizes for large ones, and now picks again. Any other route
    stays if it can serve these sizes.
    """
    fp8_attention = "never" if query_dtype == spec.dtype else "auto" if by_size else "always"
    qk_format = "int8" if query_dtype == torch.int8 else "fp8"
    policy = Policy("auto" if by_size else backend, fp8_attention, qk_format)
    return select(spec, policy, is_fp8_already=True, can_rewrite=False)


def plan_attention(
    plan: Plan,
    route: Route,
    inputs: DenseInputs | PagedInputs,
    emulate: str | None = None,
    schedule: Schedule | None = None,
) -> Outputs:
    """``emulate`` names a GPU that is not here. `reference` then rounds as the backend would."""
    spec, wanted = route.spec, route.backend or "reference"
    if emulate or wanted == "reference" or spec.is_empty:
        return ReferenceBackend(imitates=wanted).plan(plan, spec, inputs, None)
    spares = [] if wanted == "triton" or BACKENDS["triton"].unsupported(spec) else ["triton"]
    kind = spec.is_decode, spec.resized(None, None, None)
    name = plan.choose("attention", kind, [wanted, *spares, "reference"])
    return backend_for(name, spec).plan(plan, spec, inputs, schedule if name == wanted else None)


def plan_scheduled(
    plan: Plan, *buffers: Buffer | None, route: Route, schedule: Schedule | None
) -> tuple[Buffer, ...]:
    """The planner of a paged call whose route and schedule warm-up or workspace sizing dictates."""
    return plan_attention(plan, route, PagedInputs(*buffers), schedule=schedule)[:2]
