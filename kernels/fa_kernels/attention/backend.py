"""The interface of an attention backend."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator

from fa_kernels.attention import schedule as plan
from fa_kernels.attention.spec import AttentionCall, AttentionInputs, AttentionOutputs, PagedInputs


def unsupported_query(call: AttentionCall) -> str | None:
    """A paged or FP8 cache is read as it is, so an 8-bit query has to be of the same kind."""
    is_read_directly = call.paging or call.has_fp8_cache
    if is_read_directly and call.quantizes_query and call.kv_dtype != call.query_dtype:
        return "an FP8 query needs an e4m3 cache"
    return None


@dataclasses.dataclass(frozen=True)
class WarmUp:
    """A run over empty sequences, with block tables of this shape."""

    batch: int
    width: int
    run: Callable[[AttentionCall, PagedInputs], AttentionOutputs]
    tokens: int = 0  # if the count of ragged queries matters


class AttentionBackend(abc.ABC):
    """Both checks return None for yes, and the reason for no. Neither reads a setting."""

    @abc.abstractmethod
    def unsupported(self, call: AttentionCall) -> str | None:
        """The support check: can this backend run the call, correctly, on its target?"""

    def unprofitable(self, call: AttentionCall) -> str | None:
        """Whether a supported call is measured to be worth running here."""
        return None

    @abc.abstractmethod
    def run(
        self, call: AttentionCall, inputs: AttentionInputs, heads_first: bool
    ) -> AttentionOutputs:
        """Returns tensors laid out as those of `empty_outputs`. No dimension is 0."""

    def run_paged(self, call: AttentionCall, inputs: PagedInputs) -> AttentionOutputs:
        """For a backend that supports paged calls; laid out as by `empty_paged_outputs`."""
        raise NotImplementedError

    def workspace_bytes(self, call: AttentionCall) -> int:
        """At least what `run_paged` allocates beyond its results."""
        raise NotImplementedError

    def warm_ups(self, largest: AttentionCall) -> Iterator[WarmUp]:
        """Runs that together build all that a paged call of at most these sizes can need."""
        raise NotImplementedError


class PlannedBackend(AttentionBackend):
    """Over a paged cache, its launch plan decides its workspace and its kernel variants."""

    def paged_plan(self, call: AttentionCall) -> plan.DecodePlan:
        """By default the Triton kernel's, which also finishes a library's result."""
        return plan.paged_plan(call)

    def paged_tilings(self, call: AttentionCall) -> list[plan.Tiling]:
        """All that `paged_plan` may pick when only the sizes change."""
        return plan.paged_tilings(call)

    @abc.abstractmethod
    def run_planned(
        self, call: AttentionCall, inputs: PagedInputs, launch_plan: plan.DecodePlan
    ) -> AttentionOutputs: ...

    def run_paged(self, call: AttentionCall, inputs: PagedInputs) -> AttentionOutputs:
        return self.run_planned(call, inputs, self.paged_plan(call))

    def most_splits(self, call: AttentionCall) -> int:
        """For this call, or the same with narrower block tables."""
        return self.paged_plan(call).splits

    def workspace_bytes(self, call: AttentionCall) -> int:
        return plan.workspace_bytes(call, self.most_splits(call))

    def warm_ups(self, largest: AttentionCall) -> Iterator[WarmUp]:
        # Splits do not always fall with the batch, and a larger tile reaches further back.
        batches = range(1, min(largest.batch or 1, 1024) + 1)
        calls = [largest.resized(batch, batch) for batch in batches]
        if largest.q_len is None:
            calls.append(largest.resized(1, plan.SHORT_QUERY_ROWS // largest.group + 1))
        most = max(map(self.most_splits, calls))
        for tiling in self.paged_tilings(largest):
            for splits in plan.split_counts(most):
                run = functools.partial(self._run_with, plan.DecodePlan(tiling, 1, splits))
                # A per-tensor scale over a single token is finished as a per-token one.
                yield from (WarmUp(batch, 1, run) for batch in (1, 2))

    def _run_with(
        self, launch_plan: plan.DecodePlan, call: AttentionCall, inputs: PagedInputs
    ) -> AttentionOutputs:
        return self.run_planned(call, inputs, launch_plan)
