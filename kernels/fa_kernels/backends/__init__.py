"""The attention backends, by name."""

from fa_kernels.backends.base import AttentionBackend
from fa_kernels.backends.cuda import CudaBackend
from fa_kernels.backends.cudnn_paged import CudnnPagedBackend
from fa_kernels.backends.reference import ReferenceBackend
from fa_kernels.backends.torch_sdpa import CudnnBackend, FlashBackend
from fa_kernels.backends.triton import TritonBackend
from fa_kernels.backends.trtllm import TrtllmBackend
from fa_kernels.call import AttentionCall

BACKENDS: dict[str, AttentionBackend] = {
    "cuda": CudaBackend(),
    "cudnn": CudnnBackend(),
    "flash": FlashBackend(),
    "triton": TritonBackend(),
    "trtllm": TrtllmBackend(),
    "reference": ReferenceBackend(),
}
# Where a name stands for other code over a paged cache.
_PAGED_BACKENDS = BACKENDS | {"cudnn": CudnnPagedBackend()}


def backend_for(name: str, call: AttentionCall) -> AttentionBackend:
    return (_PAGED_BACKENDS if call.paging else BACKENDS)[name]


def auto_order(call: AttentionCall) -> tuple[str, ...]:
    """What `auto` tries, fastest first. The last is the most general, and explains a miss."""
    return ("cuda", "triton") if call.paging else ("cuda", "cudnn", "flash", "triton")
