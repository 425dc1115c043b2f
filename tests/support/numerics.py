"""The oracle, and how far from it each kind of route may be."""

import math

import torch

# Relative errors on normal data. One rounding to e4m3 costs about 0.027, and they add in squares.
MODEL_DTYPE = 0.008
FP8_OUTPUT = 0.04
FP8_ATTENTION = 0.065
FP8_BOTH = 0.08


def relative_error(result, expected):
    assert result.shape == expected.shape
    result, expected = result.double().cpu(), expected.double().cpu()
    return ((result - expected).norm() / expected.norm()).item()


def exact_logits(q, k, mask=None, causal=False, scale=None, softcap=None, sinks=None):
    """In float64, with a sink as one more key."""
    k = k.double().repeat_interleave(q.shape[1] // k.shape[1], 1)
    logits = q.double() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    if mask is not None:
        logits = logits.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask
    if causal:
        logits = logits.masked_fill(torch.ones_like(logits, dtype=torch.bool).triu(1), -math.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks.double()[:, None, None].expand_as(logits[..., :1])], -1)
    return logits


def exact_attention(q, k, v, *args, **options):
    """In float64, with zeros for a row that sees nothing. Shares no code with `reference`."""
    weights = exact_logits(q, k, *args, **options).softmax(-1).nan_to_num(0)[..., : k.shape[2]]
    return weights @ v.double().repeat_interleave(q.shape[1] // k.shape[1], 1)
