"""Where our CUDA matmuls gain. The figures for few rows are fitted on an H200."""

from __future__ import annotations

from fa_kernels.common.layout import power_of_two
from fa_kernels.linear.cuda import gemm
from fa_kernels.linear.cuda.schedule import ROW_BUCKETS, estimated_us, in_bucket, tiling_for
from fa_kernels.linear.spec import LinearSpec
from fa_kernels.runtime.target import Target


def beats_torch(spec: LinearSpec, target: Target) -> bool:
    """With few rows, only if the whole bucket does too, which is what `warmup` builds."""
    if gemm.takes(spec):  # without a bias, cuBLAS is as fast
        return spec.has_bias and gemm.estimated_us(spec, target) < _biased_torch_us(spec)
    is_few = 0 < spec.rows <= ROW_BUCKETS[-1]
    return is_few and _is_faster(spec, target) and _is_faster(in_bucket(spec), target)


def _is_faster(spec: LinearSpec, target: Target) -> bool:
    # Our sums in two levels keep the MMAs below the rate of torch's.
    mmas = _flops(spec, sum(spec.widths)) / (0.7e9 if spec.by_block else 1.15e9)
    ours = max(estimated_us(spec, tiling_for(spec, target), target), 3 + mmas)
    return ours < sum([_torch_us(spec, width) for width in spec.widths])


def _flops(spec: LinearSpec, width: int) -> int:
    return 2 * spec.rows * spec.depth * width


def _torch_us(spec: LinearSpec, width: int) -> float:
    """Except with scales by tensor, one of torch's tiles takes the whole depth."""
    one_tile = spec.depth / (2300 if spec.by_tensor else 410)
    reads = spec.depth * width / 3.6e6
    mmas = _flops(spec, width) / (1.2e9 if spec.by_block else 1.45e9)
    launch = 2.5 if spec.by_tensor and spec.rows > 256 else 4.3
    return launch + max(one_tile, reads, mmas)


def _biased_torch_us(spec: LinearSpec) -> float:
    """For many rows, on an H100. Storing a result costs as much as 220 more of the depth."""
    return 3 * len(spec.widths) + 2 * spec.rows * sum(spec.widths) * (spec.depth + 220) / 1.3e9


def gains_by_quantizing(rows: int, depth: int) -> bool:
    """Every block quantizes all rows, which soon takes longer than a launch of their own."""
    return 0 < rows <= 8 and power_of_two(rows) * depth <= (20480 if rows == 1 else 12288)
