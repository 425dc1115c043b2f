"""The vLLM plug-in. vLLM loads it through an entry point, and ``--attention-backend`` picks it."""

from fa_fused.vllm.versions import unusable_vllm


def register() -> None:
    """Takes vLLM's one name for an outside backend, unless another plug-in has."""
    if unusable_vllm():  # an error here would stop vLLM, whatever its backend
        return
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, "fa_fused.vllm.backend.FusedBackend")
