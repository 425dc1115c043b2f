"""The end of a decode step, on the device: logits processors, the token, and the stop test."""

from __future__ import annotations

import math
from typing import Any

import torch
import transformers
from torch import Tensor

from fa_fused.hf.generation.cuda_graphs import State

RING_STEPS = 32  # the host reads the tokens of a step before this many more have run

_Penalty = transformers.RepetitionPenaltyLogitsProcessor
# These never wait for the GPU and keep no state, so a CUDA graph can run them as they are.
_CAPTURED = (
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    _Penalty,
    transformers.LogitNormalization,
)
_MIN_LENGTHS = transformers.MinLengthLogitsProcessor, transformers.MinNewTokensLengthLogitsProcessor
_CRITERIA = (
    transformers.MaxLengthCriteria,
    transformers.MaxTimeCriteria,
    transformers.EosTokenCriteria,
)


def why_not_on_device(processors: list[Any], criteria: list[Any], prompt: int) -> str | None:
    for each in (*processors, *criteria):
        is_known = type(each) in (*_CAPTURED, *_MIN_LENGTHS, *_CRITERIA)
        if not is_known or _ignored(each).max() > prompt:
            return f"{type(each).__name__} runs on the host"
    return None


def _ignored(processor: Any) -> Tensor:
    """How many first tokens a repetition penalty passes over, for all sequences or for each."""
    count = getattr(processor, "prompt_ignore_length", None)
    return torch.as_tensor(0 if count is None else count).view(-1, 1)


def end_tokens(criteria: list[Any]) -> list[Tensor]:
    return [each.eos_token_id.flatten() for each in criteria if hasattr(each, "eos_token_id")]


def min_length(processor: Any) -> int:
    if type(processor) is transformers.MinNewTokensLengthLogitsProcessor:
        return int(processor.prompt_length_to_skip + processor.min_new_tokens)
    return int(processor.min_length) if type(processor) in _MIN_LENGTHS else 0


def chosen_tokens(scores: Tensor, samples: bool) -> Tensor:
    """``[batch, 1]``. A draw is by the same calls as in transformers, so a seed gives the same."""
    if samples:
        return torch.multinomial(scores.softmax(-1), 1)
    # argmax would leave a whole row to one block. Both stages take the first of equal scores.
    parts = scores.unflatten(1, (math.gcd(scores.shape[1], 128), -1))
    highest, places = parts.max(2)
    best = highest.argmax(1, True)
    return places.gather(1, best).add_(best, alpha=parts.shape[2])


class Sampler:
    """All that varies from call to call without a new graph is in the state."""

    def __init__(self, processors: list[Any], samples: bool) -> None:
        self._given, self._samples = processors, samples
        # The state has already left out the tokens that a penalty passes over.
        self._processors = [_Penalty(x.penalty) if type(x) is _Penalty else x for x in processors]
        settings = [
            (type(each), *(() if type(each) in _MIN_LENGTHS else vars(each).values()))
            for each in self._processors
        ]
        self.key = samples, *settings

    def state_after(
        self, sequences: Tensor, vocabulary: int, ends: list[Tensor], pad: Any
    ) -> State:
        """``sequences`` end with the first new token."""
        (batch, length), device, tokens = sequences.shape, sequences.device, sequences[:, -1:]
        ring = torch.zeros(RING_STEPS, batch + 1, dtype=torch.int64)
        state = {"tokens": tokens.clone(), "length": sequences.new_full((1,), length)}
        state |= {"ring": torch.zeros_like(ring, device=device), "host ring": ring}
        if ends:
            state |= {"ends": torch.cat([x.to(device) for x in ends]), "pad": pad.to(device)}
        state["is_finished"] = _is_end(tokens, state)
        for index, each in enumerate(self._given):
            if type(each) in _MIN_LENGTHS:
                ids = torch.arange(vocabulary, device=device)
                is_end = (ids[:, None] == each.eos_token_id.to(device).flatten()).any(1)
                state[f"least {index}"] = is_end * min_length(each)
            elif type(each) is _Penalty:
                # It only asks which tokens have come. Column n holds n if so, or else one that has.
                counts = torch.arange(length, device=device) >= _ignored(each).to(device)
                seen = sequences.where(counts & (sequences < vocabulary), tokens)
                state["seen"] = tokens.repeat(1, vocabulary).scatter_(1, seen, seen)
        return state

    def __call__(self, logits: Tensor, state: State) -> tuple[Tensor, Tensor]:
        """Returns the logits and the scores, as ``generate()`` gives them."""
        scores = logits = logits[:, -1].float()
        for index, each in enumerate(self._processors):
            if type(each) in _MIN_LENGTHS:
                scores = scores.masked_fill(state["length"] < state[f"least {index}"], -math.inf)
            else:
                scores = each(state.get("seen"), scores)
        tokens, is_finished = chosen_tokens(scores, self._samples), state["is_finished"]
        if "ends" in state:
            tokens = torch.where(is_finished, state["pad"], tokens)
            is_finished |= _is_end(tokens, state)
        if "seen" in state:
            state["seen"].scatter_(1, tokens, tokens)
        row = torch.cat([tokens, is_finished.all(0, True)])
        state["ring"].index_copy_(0, state["length"] % RING_STEPS, row.T)
        state["tokens"].copy_(tokens)
        state["positions"].add_(1)
        state["length"].add_(1)
        state["host ring"].copy_(state["ring"], non_blocking=True)  # last, as what follows waits
        return logits, scores


def _is_end(tokens: Tensor, state: State) -> Tensor:
    if "ends" not in state:
        return torch.zeros_like(tokens, dtype=torch.bool)
    return (tokens == state["ends"]).any(1, True)
