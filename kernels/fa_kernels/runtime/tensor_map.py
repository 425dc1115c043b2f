"""Describes a tensor of bytes to Hopper's copy engine."""

from __future__ import annotations

import ctypes
import functools
from typing import NamedTuple

from torch import Tensor

from fa_kernels.runtime.builds import BuildError
from fa_kernels.runtime.context import enter_context

SIZE = 128


class TensorMap(NamedTuple):
    """A copy takes ``rows`` whole rows, and swizzles them as hopper.cuh says."""

    tensor: Tensor
    rows: int

    def encoder(self) -> functools.partial[bytes]:
        """Gives the map of a tensor with this layout, from its address."""
        return functools.partial(_encoded, self.tensor.shape, self.tensor.stride(), self.rows)


@functools.lru_cache(maxsize=1024)
def _encoded(shape: tuple[int, ...], strides: tuple[int, ...], rows: int, address: int) -> bytes:
    from cuda.bindings import driver

    box = [shape[-1], rows] + [1] * (len(shape) - 2)
    encode = functools.partial(
        driver.cuTensorMapEncodeTiled,
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        len(shape),
        address,
        [driver.cuuint64_t(size) for size in reversed(shape)],
        [driver.cuuint64_t(stride) for stride in reversed(strides[:-1])],
        [driver.cuuint32_t(size) for size in box],
        [driver.cuuint32_t(1) for _ in shape],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{shape[-1]}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    status, encoded = encode()
    if status == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT:
        enter_context()
        status, encoded = encode()
    if status:
        raise BuildError(f"the copy engine cannot read strides {strides}: {status.name}")
    return ctypes.string_at(encoded.getPtr(), SIZE)
