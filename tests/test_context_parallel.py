"""Two gloo ranks, each of which holds half of the tokens.

Both libraries' rings call a GPU op for its log-sum-exp. It has no CPU kernel, so these programs
only run if every such call is fused.
"""

import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import context_parallel_unshard

from support import numerics
from support.compiling import explain_on_cpu, random_qkv
from support.programs import dequantized, per_token
from support.ranks import run_two_ranks

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="this torch has no distributed")


def check(program, inputs, sites, expected, gather=lambda x: x):
    """The quant after the merge counts as consent. Only the short lengths speak against 8 bits."""
    for site in explain_on_cpu(program, *inputs, target="sm90", strict=True).sites:
        assert "would not be faster" in site.reason, site.reason
    report = explain_on_cpu(program, *inputs, target="sm90", strict=True, fp8_attention="always")
    assert [site.query_dtype for site in report.sites] == [torch.float8_e4m3fn] * sites
    result = gather(dequantized(*report.output))
    assert numerics.relative_error(result, expected) < numerics.FP8_BOTH


def shifted_qkv():
    """Each rank's keys have another centre, which the log-sum-exp has to put back."""
    q, k, v = random_qkv(q_len=128, dim=64, device="cpu")
    k[:, :, 32:64] += 0.5 * torch.randn(64)
    return q, k, v


def torchs_ring(rank):
    mesh, inputs = init_device_mesh("cpu", (2,)), shifted_qkv()
    expected = numerics.exact_attention(*inputs, causal=True).transpose(1, 2).flatten(2)

    def program(*qkv):
        # What context_parallel makes of SDPA on a GPU. It has no rule for the CPU's op.
        sharded = (DTensor.from_local(x, mesh, [Shard(2)], run_check=False) for x in qkv)
        out = torch.ops.aten._scaled_dot_product_flash_attention(*sharded, is_causal=True)[0]
        return per_token(out.to_local().transpose(1, 2).flatten(2))

    with context_parallel(mesh, buffers=list(inputs), buffer_seq_dims=[2, 2, 2]):
        check(program, inputs, 2, expected, lambda x: context_parallel_unshard(mesh, [x], [1])[0])


def diffusers_attention(rank, backend, ring, ulysses):
    from diffusers import ContextParallelConfig, ParallelConfig
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    mesh = init_device_mesh("cpu", (ring, ulysses), mesh_dim_names=("ring", "ulysses"))
    context = ContextParallelConfig(ring_degree=ring, ulysses_degree=ulysses)
    config = ParallelConfig(context_parallel_config=context)
    config.setup(rank, 2, torch.device("cpu"), mesh=mesh)

    def program(*qkv):
        out = dispatch_attention_fn(*qkv, backend=backend, parallel_config=config)
        return per_token(out.flatten(2))

    whole = shifted_qkv()
    *inputs, expected = (
        x.transpose(1, 2).chunk(2, 1)[rank].contiguous()
        for x in (*whole, numerics.exact_attention(*whole))
    )
    check(program, inputs, ring, expected.flatten(2))


def diffusers_ring_and_ulysses(rank):
    diffusers_attention(rank, "_native_flash", 2, 1)
    diffusers_attention(rank, "_native_cudnn", 2, 1)
    diffusers_attention(rank, "native", 1, 2)


def test_torchs_ring_fuses(tmp_path):
    run_two_ranks(__file__, tmp_path, torchs_ring.__name__)


def test_diffusers_ring_and_ulysses_fuse(tmp_path):
    pytest.importorskip("diffusers")
    run_two_ranks(__file__, tmp_path, diffusers_ring_and_ulysses.__name__)


if __name__ == "__main__":
    store, rank, name = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    with torch.no_grad():
        globals()[name](rank)
    dist.destroy_process_group()
