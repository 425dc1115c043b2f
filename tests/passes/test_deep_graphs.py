"""The passes' work grows with the number of layers, also where each layer builds on the last."""

import cProfile
import math
import pstats
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fa_fused.compile import pipeline
from support import numerics
from support.compiling import explain_on_cpu, random_qkv

sdpa = F.scaled_dot_product_attention


def halting(q, k, v, flags):
    done = flags[0]
    for halt in flags[1:]:
        done = done | (~done & halt)
        q = sdpa(q, k, v, ~done)
    return q


def summed_masks(q, k, v, flags):
    bias = torch.where(flags[0], -math.inf, 0.0).to(q.dtype)
    for _ in flags[1:]:
        bias = bias + bias
        q = ((q @ k.mT) / 5 + bias).softmax(-1) @ v
    return q


def moving_positions(q, k, v, flags):
    steps = torch.arange(q.shape[2])
    ends = steps[:, None]
    for step in flags[1:]:
        ends = ends + step.sum()
        q = sdpa(q, k, v, steps <= ends)
    return q


def doubled_queries(q, k, v, flags):
    for _ in flags[1:]:
        q = (q + q) - q
        v = sdpa(q, k, v)
    return v


def calls_in_the_passes(program, layers):
    """Counted, not timed, so that the result is the same on any machine."""
    profile, run = cProfile.Profile(), pipeline.run
    inputs = *random_qkv(q_len=24, device="cpu"), torch.rand(layers + 1, 1, 24) < 0.01
    with mock.patch.object(pipeline, "run", lambda *args: profile.runcall(run, *args)):
        report = explain_on_cpu(program, *inputs, target="sm90", strict=True)
    assert [site.fused for site in report.sites] == [True] * layers
    assert numerics.relative_error(report.output, program(*inputs)) < 2 * numerics.MODEL_DTYPE
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("program", [halting, summed_masks, moving_positions, doubled_queries])
def test_four_times_the_layers_take_about_four_times_the_work(program):
    calls_in_the_passes(program, 2)  # imports and caches
    assert calls_in_the_passes(program, 80) < 5 * calls_in_the_passes(program, 20)


def test_a_mask_with_a_history_longer_than_pythons_stack():
    def program(q, k, v, flags):
        for _ in range(400):
            flags = ~flags & ~flags
        return sdpa(q, k, v, flags)

    inputs = *random_qkv(q_len=24, device="cpu"), torch.rand(1, 24) < 0.7
    report = explain_on_cpu(program, *inputs, target="sm90", strict=True)
    assert numerics.relative_error(report.output, program(*inputs)) < numerics.MODEL_DTYPE
