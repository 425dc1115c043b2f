"""The rotation of Q and K, in Triton."""

from __future__ import annotations

import triton
import triton.language as tl

from fa_kernels.common.hadamard import ROTATION_BLOCK

_BLOCK = tl.constexpr(ROTATION_BLOCK)


@triton.jit
def _small_hadamard(SIZE: tl.constexpr):
    bits = tl.arange(0, SIZE)[:, None] & tl.arange(0, SIZE)[None, :]
    return tl.where((0x6996 >> bits) & 1 != 0, -1.0, 1.0)  # 0x6996 tabulates 4-bit parity


@triton.jit
def hadamard(DIM: tl.constexpr, DTYPE: tl.constexpr):
    """The matrix of +-1 for `rotated`, as a Kronecker product: one multiplication an entry."""
    SIZE: tl.constexpr = _BLOCK if DIM > _BLOCK else DIM
    product = _small_hadamard(SIZE // 8)[:, None, :, None] * _small_hadamard(8)[None, :, None, :]
    return tl.reshape(product, (SIZE, SIZE)).to(DTYPE)


@triton.jit
def rotated(x, matrix):
    """An orthonormal rotation of each row of ``x``, in fp32."""
    ROWS: tl.constexpr = x.shape[0]
    DIM: tl.constexpr = x.shape[1]
    SIZE: tl.constexpr = matrix.shape[0]
    product = tl.dot(tl.reshape(x, (ROWS * DIM // SIZE, SIZE)), matrix)
    return tl.reshape(product, (ROWS, DIM)) * (SIZE**-0.5)


@triton.jit
def rotated_by_butterflies(x, BLOCK: tl.constexpr):
    """As `rotated`, but in fp32 throughout, and with no matrix in shared memory."""
    COUNT: tl.constexpr = x.shape[0] * x.shape[1] // BLOCK
    blocks = tl.reshape(x.to(tl.float32), (COUNT, BLOCK))
    for stage in tl.static_range(8):
        if (1 << stage) < BLOCK:
            even, odd = tl.split(tl.reshape(blocks, (COUNT, BLOCK // 2, 2)))
            halves = tl.permute(tl.join(even + odd, even - odd), (0, 2, 1))
            blocks = tl.reshape(halves, (COUNT, BLOCK))
    return tl.reshape(blocks, x.shape) * (BLOCK**-0.5)
