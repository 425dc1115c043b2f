"""The interface of an attention backend."""

from __future__ import annotations

import abc

from fa_kernels.call import AttentionCall, AttentionInputs, AttentionOutputs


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
