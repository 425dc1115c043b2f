"""Describes a tensor of bytes to TMA, Hopper's tensor memory accelerator."""

from __future__ import annotations

import ctypes
import functools
from typing import NamedTuple

from fa_kernels.runtime.buffer import Buffer
from fa_kernels.runtime.builds import BuildError
from fa_kernels.runtime.context import with_context

SIZE = 128


class TensorMap(NamedTuple):
    """A copy takes ``rows`` rows of ``width`` bytes, and swizzles them as hopper.cuh says."""

    buffer: Buffer
    rows: int
    width: int

    def encoded(self, address: int) -> bytes:
        return _encoded(self.buffer.shape, self.buffer.strides, self.rows, self.width, address)


@functools.lru_cache(maxsize=4096)
def _encoded(
    shape: tuple[int, ...], strides: tuple[int, ...], rows: int, width: int, address: int
) -> bytes:
    from cuda.bindings import driver

    box = [width, rows] + [1] * (len(shape) - 2)
    status, encoded = with_context(
        driver.cuTensorMapEncodeTiled,
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        len(shape),
        address,
        [driver.cuuint64_t(size) for size in reversed(shape)],
        [driver.cuuint64_t(stride) for stride in reversed(strides[:-1])],
        [driver.cuuint32_t(size) for size in box],
        [driver.cuuint32_t(1) for _ in shape],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{width}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status:
        raise BuildError(f"TMA cannot read strides {strides}: {status.name}")
    return ctypes.string_at(encoded.getPtr(), SIZE)
