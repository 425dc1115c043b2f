"""The attention backends, by name."""

from fa_kernels.attention.backend import AttentionBackend
from fa_kernels.attention.cuda.backend import CudaBackend
from fa_kernels.attention.reference.backend import ReferenceBackend
from fa_kernels.attention.spec import AttentionCall
from fa_kernels.attention.triton.backend import TritonBackend
from fa_kernels.attention.vendor.cudnn import CudnnPagedBackend
from fa_kernels.attention.vendor.sdpa import CudnnBackend, FlashBackend
from fa_kernels.attention.vendor.trtllm import TrtllmBackend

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
