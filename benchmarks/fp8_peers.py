"""Other FP8 causal prefill kernels, for one sequence. Each is optional."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fa_fused
import harness

E4M3 = torch.float8_e4m3fn


def _quantized(x: Tensor, largest: float = 448) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax().float() / largest
    return (x / scale).clamp(-448, 448).to(E4M3), scale


def by_fa3(q: Tensor, k: Tensor, v: Tensor) -> harness.Step:
    """FlashInfer's FlashAttention-3."""
    from flashinfer import single_prefill_with_kv_cache

    # It hides a key with a score of -5e4, so the codes have to stay small enough for that.
    by_token = (x[0].transpose(0, 1).contiguous() for x in (q, k, v))
    codes, scales = zip(*(_quantized(x, 14) for x in by_token), strict=True)
    by_head = [scale.repeat(x.shape[1]) for x, scale in zip(codes, scales, strict=True)]
    options = {"causal": True, "backend": "fa3", "o_dtype": q.dtype}
    return lambda: single_prefill_with_kv_cache(*codes, *by_head, **options).transpose(0, 1)[None]


@functools.cache
def _cudnn_graph(q_shape: torch.Size, kv_shape: torch.Size) -> tuple[Any, Any, list[Any]]:
    import cudnn

    kinds, handle = cudnn.data_type, cudnn.create_handle()
    graph = cudnn.pygraph(
        io_data_type=kinds.FP8_E4M3,
        intermediate_data_type=kinds.FLOAT,
        compute_data_type=kinds.FLOAT,
        handle=handle,
    )
    shapes = q_shape, kv_shape, kv_shape
    strides = [list(torch.empty(shape, device="meta").stride()) for shape in shapes]
    ports = [graph.tensor(list(s), t, kinds.FP8_E4M3) for s, t in zip(shapes, strides, strict=True)]
    ports += [graph.tensor([1] * 4, [1] * 4, kinds.FLOAT) for _ in range(6)]
    out, _, *maxima = graph.sdpa_fp8(
        *ports, generate_stats=False, attn_scale=q_shape[3] ** -0.5, use_causal_mask=True
    )
    out.set_output(True).set_dim(list(q_shape)).set_stride(strides[0]).set_data_type(kinds.FP8_E4M3)
    for amax in maxima:
        amax.set_output(True).set_dim([1] * 4).set_stride([1] * 4).set_data_type(kinds.FLOAT)
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    return graph, handle, [*ports, out, *maxima]


def by_cudnn(q: Tensor, k: Tensor, v: Tensor, quantizes: bool = False) -> harness.Step:
    """On Hopper it writes only FP8. The step returns those codes, with their scale.

    ``quantizes``: the step starts from bf16, as a backend would have to.
    """
    import cudnn

    graph, handle, ports = _cudnn_graph(q.shape, k.shape)
    codes, scales = zip(*map(_quantized, (q, k, v)), strict=True)
    weight_scale, out = q.new_full((), 256, dtype=torch.float32), torch.empty_like(codes[0])
    tensors = [*codes, *scales, 1 / weight_scale, weight_scale, 1 / scales[2], out]
    tensors += [torch.zeros_like(weight_scale) for _ in range(2)]
    workspace = q.new_empty(graph.get_workspace_size() + 1, dtype=torch.uint8)

    def step() -> tuple[Tensor, Tensor]:
        for index, x in enumerate((q, k, v) if quantizes else ()):
            tensors[index], tensors[index + 3] = fa_fused.quantize_fp8(x.view(-1, 4096))
        cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
        graph.execute(dict(zip(ports, tensors, strict=True)), workspace, handle=handle)
        return out, scales[2]

    return step


def installed() -> dict[str, Callable[[Tensor, Tensor, Tensor], harness.Step]]:
    peers = {"FA3 FP8": ("flashinfer", by_fa3), "cuDNN FP8": ("cudnn", by_cudnn)}
    peers["cuDNN FP8 from bf16"] = "cudnn", functools.partial(by_cudnn, quantizes=True)
    return {
        name: make for name, (module, make) in peers.items() if importlib.util.find_spec(module)
    }
