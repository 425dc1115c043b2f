"""Our loop for greedy search and sampling. The host only replays steps, and reads their tokens."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import MaxLengthCriteria, MaxTimeCriteria

from fa_fused.hf.generation.decode_steps import DecodeSteps
from fa_fused.hf.generation.decoder import STEP_LOCK
from fa_fused.hf.generation.sampling import (
    RING_STEPS,
    Sampler,
    chosen_tokens,
    end_tokens,
    min_length,
)
from fa_fused.hf.generation.working_cache import WorkingCache


class Request(NamedTuple):
    """As transformers has prepared it."""

    prompt: Tensor
    processors: Any
    criteria: Any
    config: Any
    streamer: Any

    @property
    def most_length(self) -> int:
        return int(min(x.max_length for x in self.criteria if type(x) is MaxLengthCriteria))

    @property
    def least_length(self) -> int:
        """No sequence ends before it."""
        ends = self.config._eos_token_tensor

        def is_about_ends(each: Any) -> bool:
            return ends is not None and getattr(each, "eos_token_id", None) is ends

        early = [x for x in self.criteria if type(x) is not MaxLengthCriteria]
        if not all(map(is_about_ends, early)):
            return 0
        least = max(map(min_length, filter(is_about_ends, self.processors)), default=0) + 1
        return min(least, self.most_length) if early else self.most_length

    def is_late(self) -> bool:
        limits = [x for x in self.criteria if type(x) is MaxTimeCriteria]
        return any(time.time() - x.initial_timestamp > x.max_time for x in limits)


class _Launched(NamedTuple):
    """A step whose token the host has not read."""

    done: torch.cuda.Event | None
    row: Tensor  # on the host: the tokens, and whether all sequences have ended
    rng_offset: int  # after it


class Loop:
    def __init__(self, request: Request, cache: WorkingCache) -> None:
        self._request, self._cache, self._is_on_gpu = request, cache, request.prompt.is_cuda
        config, device = request.config, request.prompt.device
        self._kept: dict[str, list[Tensor]] = {
            name: []
            for name in ("logits", "scores")
            if config.return_dict_in_generate and getattr(config, f"output_{name}")
        }
        is_random = config.do_sample and self._is_on_gpu
        self._rng = torch.cuda.default_generators[device.index] if is_random else None
        self._launched: collections.deque[_Launched] = collections.deque()
        self._rows: list[list[int]] = []
        self._has_ended = False

    def run(
        self, logits: Tensor, positions: Tensor, make_steps: Callable[..., DecodeSteps]
    ) -> dict[str, Any]:
        """``logits`` and ``positions`` are the prompt's. Returns the fields of the output."""
        request = self._request
        prompt = request.prompt
        with STEP_LOCK:
            logits = logits[:, -1].to(torch.float32, copy=True)
            scores = request.processors(prompt, logits)
            sequences = torch.cat([prompt, chosen_tokens(scores, request.config.do_sample)], 1)
        self._keep(logits, scores)
        if request.streamer is not None:
            request.streamer.put(sequences[:, -1].cpu())
        if sequences.shape[1] < request.most_length:
            sampler, ends = Sampler(request.processors, request.config.do_sample), request.criteria
            pad = request.config._pad_token_tensor
            state = sampler.state_after(sequences, logits.shape[1], end_tokens(ends), pad)
            state["positions"] = positions[:, -1:].expand(len(prompt), 1) + 1
            steps = make_steps(state, sampler)
            if self._cache.room:  # finds the graph while the GPU is still at the prompt
                steps.make_room()
            if sequences.shape[1] < request.least_length or not state["is_finished"].all():
                self._decode(steps, sequences.shape[1])
        if request.streamer is not None:
            request.streamer.end()
        rest = sequences.new_tensor(self._rows).view(-1, len(prompt)).T
        sequences = torch.cat([sequences, rest], 1)
        kept = {name: tuple(each[: 1 + len(self._rows)]) for name, each in self._kept.items()}
        return {"sequences": sequences, **kept}

    def _keep(self, logits: Tensor, scores: Tensor) -> None:
        for name, kept in self._kept.items():
            kept.append((logits if name == "logits" else scores).clone())

    def _decode(self, steps: DecodeSteps, length: int) -> None:
        request, most, least = self._request, self._request.most_length, self._request.least_length
        is_streamed = request.streamer is not None
        while length < most and not self._has_ended and not request.is_late():
            if not steps.room:  # a full cache is no error if the last step has ended all sequences
                self._read(0)
                if self._has_ended:
                    break
            self._launch(steps, length)
            length += 1
            if not self._is_on_gpu:
                self._read(0)
            elif length > least or is_streamed or len(self._launched) == RING_STEPS - 1:
                self._read(1)  # the GPU has the newest step to go on with
        self._read(0)
        self._cache.advance(-len(self._launched))  # a step past the end

    def _launch(self, steps: DecodeSteps, length: int) -> None:
        with STEP_LOCK:
            self._keep(*steps.run())
            done = torch.cuda.current_stream().record_event() if self._is_on_gpu else None
            row = steps.state["host ring"][length % RING_STEPS]
            offset = self._rng.get_offset() if self._rng else 0
            self._launched.append(_Launched(done, row, offset))

    def _read(self, leaving: int) -> None:
        """Reads the tokens of all launched steps but the last ``leaving``, up to the end."""
        count = 0 if self._has_ended else len(self._launched) - leaving
        if count > 0 and (done := self._launched[count - 1].done):
            done.synchronize()
        for _ in range(count):
            step = self._launched.popleft()
            *tokens, self._has_ended = step.row.tolist()
            self._rows.append(tokens)
            if self._request.streamer is not None:
                self._request.streamer.put(torch.tensor(tokens))
            if self._has_ended:
                return self._take_back_random_numbers(step)

    def _take_back_random_numbers(self, last: _Launched) -> None:
        """Those of a step past the end, unless another thread has drawn some since."""
        with STEP_LOCK:
            rng, extra = self._rng, self._launched
            if rng is not None and extra and rng.get_offset() == extra[-1].rng_offset:
                rng.set_offset(last.rng_offset)
