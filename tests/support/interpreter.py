"""Corrects Triton's interpreter where it differs from a GPU: narrow floats, and FMA."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_NARROW = {
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
}


def _decode(handle):
    data = np.array(handle.data)
    dtype = _NARROW.get(handle.dtype.scalar)
    if dtype is None:
        return data
    bits = data.view(np.int16 if dtype.itemsize == 2 else np.uint8)
    return torch.from_numpy(bits).view(dtype).float().numpy()


def _encode(values, triton_dtype):
    dtype = _NARROW.get(triton_dtype)
    if dtype is None:
        data = values.astype(interpreter._get_np_dtype(triton_dtype))
    elif dtype.itemsize == 2:
        data = torch.tensor(values).to(dtype).view(torch.int16).numpy().view(np.uint16)
    else:
        limit = torch.finfo(dtype).max
        data = torch.tensor(values).clamp(-limit, limit).to(dtype).view(torch.uint8).numpy()
    return interpreter.TensorHandle(data, triton_dtype)


def _cast(self, source, target, rounding=None):
    return _encode(_decode(source), target.scalar)


def _dot(self, a, b, acc, *precision):
    kind = acc.data.dtype
    product = torch.from_numpy(_decode(a)).double() @ torch.from_numpy(_decode(b)).double()
    return interpreter.TensorHandle(product.numpy().astype(kind) + acc.data, acc.dtype.scalar)


def _fma(self, x, y, z):
    return _encode(x.data.astype(np.float64) * y.data + z.data, z.dtype.scalar)


def correct_interpreter():
    builder = interpreter.InterpreterBuilder
    builder.cast_impl = builder.create_fp_to_fp = _cast
    builder.create_dot = _dot
    builder.create_fma = _fma
    builder.get_bf16 = lambda self, value: _encode(np.array([value], np.float32), tl.bfloat16)
    # The interpreter holds a scalar as an array of one element, which numpy 2.4 will not convert.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index
    np.seterr(all="ignore")
