"""Paged caches for tests: shuffled pages, and NaN wherever no live token is."""

import itertools
import math

import pytest
import torch

from fa_kernels.attention.paged_op import ROUTED_PAGED_ATTENTION, describe_paged, eager_route
from fa_kernels.attention.selection import backend_for
from fa_kernels.attention.spec import PagedInputs
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.runtime.target import NAMED_TARGETS, target_of
from support import planning
from support.compiling import DEVICE
from support.programs import E4M3


def paged(sequences, page_size=16, dtype=E4M3, width=None):
    """``sequences`` holds a (k, v) of ``[length, kv_heads, dim]`` each. Returns four arguments."""
    counts = [-(-len(k) // page_size) for k, _ in sequences]
    order = iter(torch.randperm(sum(counts) + 1).tolist())
    _, kv_heads, dim = sequences[0][0].shape
    # Token-major pages in one buffer: only the last dimension has its dense stride.
    caches = torch.full((sum(counts) + 1, 2, page_size, kv_heads, dim), math.nan)
    tables = torch.full((len(sequences), width or max(counts) + 1), -1, dtype=torch.int32)
    for row, (k, v) in enumerate(sequences):
        pages = torch.tensor(list(itertools.islice(order, counts[row])), dtype=torch.int64)
        tables[row, : len(pages)] = pages
        keys = torch.arange(len(k))
        caches[pages[keys // page_size], :, keys % page_size] = torch.stack([k, v], 1)
    k_cache, v_cache = caches.to(dtype).to(DEVICE).transpose(2, 3).unbind(1)
    lengths = torch.tensor([len(k) for k, _ in sequences], dtype=torch.int32)
    return k_cache, v_cache, tables.to(DEVICE), lengths.to(DEVICE)


def running_count(counts):
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=DEVICE)


def run(backend, q, *cache, quant=None, **options):
    """`paged_attention` on one backend, or a skip. On a CPU, "triton" is its interpreter."""
    numbers = {name: options.pop(name, None) for name in ("scale", "window", "softcap")}
    inputs = PagedInputs(q, *cache, **options)
    target = target_of(q.device) or NAMED_TARGETS["sm90"]
    spec = describe_paged(inputs, target, **numbers, quant=quant and QuantScheme.parse(quant))
    route = eager_route(spec, backend)
    if route.backend != backend:
        pytest.skip(route.fallbacks[0])
    if q.is_cuda:
        settings = {"backend": backend, "query_dtype": route.spec.query_dtype, "strict": True}
        for _ in range(2):  # the second call finds the first one's plan
            outputs = ROUTED_PAGED_ATTENTION(
                *inputs[:-2], **numbers, **settings, output_quant=quant
            )
    else:
        outputs = planning.run(backend_for(backend, spec).plan, route.spec, inputs, None)
    return outputs if quant else outputs[0]


def exact(q, sequences, counts, window=None, softcap=None, sinks=None):
    """In float64, one sequence at a time. Shares no code with `reference`."""
    rows = []
    for queries, (k, v) in zip(q.double().cpu().split(counts), sequences, strict=True):
        k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        logits = torch.einsum("qhd,khd->hqk", queries, k) * q.shape[2] ** -0.5
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        back = torch.arange(len(k) - len(queries), len(k))[:, None] - torch.arange(len(k))
        weights = logits.exp() * ((back >= 0) & (back < (window or math.inf)))
        total = weights.sum(-1, keepdim=True)
        total = total if sinks is None else total + sinks.double().cpu().exp()[:, None, None]
        rows.append(torch.einsum("hqk,khd->qhd", (weights / total).nan_to_num(0), v))
    return torch.cat(rows)
