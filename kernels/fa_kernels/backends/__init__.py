"""The attention backends, by name."""

from fa_kernels.backends.base import AttentionBackend
from fa_kernels.backends.reference import ReferenceBackend
from fa_kernels.backends.torch_sdpa import CudnnBackend, FlashBackend
from fa_kernels.backends.triton import TritonBackend

BACKENDS: dict[str, AttentionBackend] = {
    "cudnn": CudnnBackend(),
    "flash": FlashBackend(),
    "triton": TritonBackend(),
    "reference": ReferenceBackend(),
}

# What `auto` tries, fastest first. The last is the most general, and gives the reason for a miss.
AUTO_ORDER = ("cudnn", "flash", "triton")
