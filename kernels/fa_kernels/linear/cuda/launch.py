"""Launches linear.cu."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fa_kernels.common.layout import as_float32, broadcast_strides, ceil_div, power_of_two
from fa_kernels.linear.cuda.operands import operand_constants, operand_params, weight_slots
from fa_kernels.linear.cuda.schedule import (
    THREADS,
    Tiling,
    block_count,
    box_channels,
    padded_depth,
    shared_bytes,
)
from fa_kernels.linear.spec import BLOCK, LinearInputs, LinearSpec
from fa_kernels.quant.cuda.quantize import ELEMENTS, row_constants, row_params
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.quant.spec import QuantInputs, QuantSpec
from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.cuda_launch import launch
from fa_kernels.runtime.nvrtc import Constants
from fa_kernels.runtime.plan import Plan
from fa_kernels.runtime.tensor_map import TensorMap


def multiply(
    plan: Plan,
    spec: LinearSpec,
    inputs: LinearInputs,
    outs: Sequence[Buffer],
    total: Buffer | None,
    tiling: Tiling,
) -> None:
    """``total`` is as in `QuantOutputs`."""
    weights = weight_slots(inputs)
    maps = [TensorMap(weight.codes, box_channels(spec, tiling), BLOCK) for weight in weights]
    # TMA is slow to fill in rows that lie outside a tensor.
    x_box_rows = ceil_div(min(spec.rows, tiling.tokens), tiling.peers)
    quant = spec.quant
    of_quant = inputs.of_quant._replace(scale_or_bound=as_float32(plan, inputs.scale_or_bound))
    if quant is None:  # its code is compiled all the same, for a stand-in
        quant = QuantSpec(spec.rows, ELEMENTS, QuantScheme("static"), None, "static")
        of_quant = QuantInputs(outs[0].view(1, ELEMENTS))
    constants = {
        **row_constants(quant, of_quant, ELEMENTS),
        **_constants(spec, tiling),
        **operand_constants(spec, inputs),
    }
    params: dict[str, Any] = {
        **operand_params(spec, inputs, outs),
        "x_map": maps[0] if spec.quant else TensorMap(inputs.x, x_box_rows, BLOCK),
        "weight_maps": maps,
        "x_box_rows": x_box_rows,
        "weights_are_ready": int(spec.weights_are_ready),
        "feeds_attention": int(spec.feeds_attention),
        "x_scale_strides": broadcast_strides(inputs.x_scale, 2),
        "scale_strides": [n for weight in weights for n in broadcast_strides(weight.scale, 2)],
    }
    threads = THREADS + tiling.loaders
    launch(
        plan, "linear/cuda/linear.cu", constants, block_count(spec, tiling), threads,
        shared_bytes(spec, tiling), tiling.cluster, **params, **row_params(quant, of_quant, total),
    )  # fmt: skip


def _constants(spec: LinearSpec, tiling: Tiling) -> Constants:
    lanes = THREADS // (power_of_two(spec.rows) if spec.quant else 1)
    repeats = ceil_div(padded_depth(spec, tiling), ELEMENTS * lanes) if spec.quant else 1
    return {
        **{name.upper(): value for name, value in tiling._asdict().items()},
        "BY_BLOCK": spec.by_block,
        "QUANTIZES": spec.quant is not None,
        "ACROSS": tiling.across,
        "TURNS": tiling.turns,
        "TILES": tiling.tiles,
        "THREADS": THREADS,
        "LOADERS": tiling.loaders,
        "SHARED_BYTES": shared_bytes(spec, tiling),
        "LANES": lanes,
        "REPEATS": repeats,
        "ROW_VECTORS": lanes * repeats,
    }
