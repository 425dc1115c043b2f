"""vLLM's own classes without an engine. Where there is no GPU, a CPU stands in for Hopper."""

import contextlib
import types

import pytest
import torch

from support import linears
from support.compiling import DEVICE, default_dtype

vllm = pytest.importorskip("vllm")

from vllm import platforms  # noqa: E402
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum  # noqa: E402

HOPPER = DeviceCapability(9, 0)
# vLLM's library needs a GPU's driver. A test holds these against the text in that library.
KERNEL_SCHEMAS = (
    "cutlass_scaled_mm(Tensor! out, Tensor a, Tensor b, Tensor a_scales, Tensor b_scales,"
    " Tensor? bias)",
    "dynamic_per_token_scaled_fp8_quant(Tensor! result, Tensor input, Tensor! scale,"
    " Tensor? scale_ub)",
    "per_token_group_fp8_quant(Tensor input, Tensor! output_q, Tensor! output_s, int group_size,"
    " float eps, float fp8_min, float fp8_max, bool scale_ue8m0, bool dummy_is_scale_transposed,"
    " bool dummy_is_tma_aligned )",
)


class _CpuAsHopper(Platform):
    _enum, device_name, device_type, dispatch_key = PlatformEnum.OOT, "cpu", "cpu", "CPU"

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, **_):
        """As vLLM's CUDA platform treats a backend that the user has picked."""
        given = attn_selector_config._asdict() | {"device_capability": HOPPER}
        if reasons := selected_backend.get_class().validate_configuration(**given):
            raise ValueError(f"Reason: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def opaque_attention_op(cls):
        return True

    @classmethod
    def import_kernels(cls):
        pass


def _matmul(out, a, b, a_scales, b_scales, bias):
    by_channel = b_scales.reshape(1, -1) if b_scales.numel() in (1, b.shape[1]) else b_scales
    out.copy_(linears.exact(a, b, a_scales, by_channel, bias))


def _quantize(x, codes, scales, least):
    groups = x.float().unflatten(1, (scales.shape[1], -1))
    scales.copy_((groups.abs().amax(2) / 448).clamp(min=least))
    codes.copy_((groups / scales[..., None]).clamp(-448, 448).flatten(1))


if DEVICE == "cpu":
    platforms.current_platform = _CpuAsHopper()
    _library = torch.library.Library("_C", "FRAGMENT")
    _kernels = (
        _matmul,
        lambda codes, x, scales, _: _quantize(x, codes, scales, 1 / (448 * 512)),
        lambda x, codes, scales, _, eps, *rest: _quantize(x, codes, scales, eps / 448),
    )
    for _schema, _kernel in zip(KERNEL_SCHEMAS, _kernels, strict=True):
        _library.impl(_library.define(f"{_schema} -> ()"), _kernel, "CPU")


@contextlib.contextmanager
def engine_config(folder, **arguments):
    """The config that vLLM makes of ``arguments``, as the current one. Its model is a stand-in."""
    from transformers import LlamaConfig
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs

    LlamaConfig(hidden_size=256, num_attention_heads=4).save_pretrained(folder)
    defaults = {"attention_backend": "CUSTOM", "dtype": "bfloat16", "max_model_len": 1024}
    defaults |= {"skip_tokenizer_init": True, "max_num_seqs": 16, "max_num_batched_tokens": 1024}
    defaults |= {"hf_overrides": {"architectures": ["LlamaForCausalLM"]}}
    config = EngineArgs(str(folder), **defaults | arguments).create_engine_config()
    with (
        set_current_vllm_config(config),
        default_dtype(config.model_config.dtype),  # vLLM's own stays set after an exception
        torch.device(DEVICE),
    ):
        yield config


class Pages:
    """Gives a layer its cache, and makes each step's metadata by vLLM's own code."""

    def __init__(self, config, layer, heads_first=False):
        from vllm.v1.worker.utils import AttentionGroup

        self.config, self.layer, self.lengths = config, layer, [0] * 16
        if hasattr(layer, "get_kv_cache_spec"):
            self.spec = layer.get_kv_cache_spec(config)
        else:
            self.spec = layer.get_kv_cache_config(config).spec
        self.tables = torch.randperm(16 * 32, dtype=torch.int32).view(16, 32)
        shape = [16 * 32, layer.num_kv_heads, 16, 2 * layer.head_size]
        order = [0, 1, 2, 3] if heads_first else [0, 2, 1, 3]
        # All bits set are NaN in every dtype, as an unused slot may be.
        memory = torch.full([shape[n] for n in order], -1, dtype=torch.int16)
        is_bytes = self.spec.dtype.itemsize == 1
        layer.kv_cache = (
            memory.to(torch.uint8) if is_bytes else memory.view(self.spec.dtype)
        ).permute(order)
        self.group = AttentionGroup(layer.attn_backend, [layer.layer_name], self.spec, 0)
        self.group.create_metadata_builders(config, torch.device(DEVICE))

    def step(self, counts, padding=0):
        """A context for ``counts`` new tokens by request, and ``padding`` requests of none."""
        from vllm.forward_context import set_forward_context
        from vllm.v1.worker.gpu.attn_utils import build_attn_metadata

        slots = []
        for request, count in counts.items():
            places = torch.arange(count) + self.lengths[request]
            slots.append(self.tables[request, places // 16].long() * 16 + places % 16)
            self.lengths[request] += count
        slots = torch.cat([*slots, torch.full([padding], -1)])
        edges = torch.tensor([0, *counts.values(), *[0] * padding]).cumsum(0).int()
        lengths = [self.lengths[request] for request in counts] + [0] * padding
        name, group = self.layer.layer_name, self.group
        self.metadata = build_attn_metadata(
            attn_groups=[[group]],
            num_reqs=len(lengths),
            num_tokens=len(slots),
            query_start_loc_gpu=edges,
            query_start_loc_cpu=edges.cpu(),
            max_query_len=max(counts.values()),
            seq_lens=torch.tensor(lengths, dtype=torch.int32),
            max_seq_len=max(lengths),
            block_tables=[self.tables[[*counts, *[0] * padding]]],
            slot_mappings=slots[None],
            kv_cache_config=types.SimpleNamespace(kv_cache_groups=[group]),
        )
        return set_forward_context(self.metadata, self.config, slot_mapping={name: slots})
