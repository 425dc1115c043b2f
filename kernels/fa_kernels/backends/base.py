"""The interface of an attention backend."""

from __future__ import annotations

import abc

from fa_kernels.call import AttentionCall, AttentionInputs, AttentionOutputs, PagedInputs


def unsupported_paged_query(call: AttentionCall) -> str | None:
    """A paged cache is read as it is, so an 8-bit query has to be of the cache's own kind."""
    if call.paging and call.quantizes_query and call.kv_dtype != call.query_dtype:
        return "an FP8 query needs an e4m3 cache"
    return None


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
