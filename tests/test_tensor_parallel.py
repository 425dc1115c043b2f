"""Two gloo ranks, each of which holds half of the heads."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from support import numerics
from support.compiling import explain_on_cpu
from support.ranks import run_two_ranks


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (torch.nn.Linear(64, 32 * n, bias=False) for n in (8, 4, 4))
        self.out = torch.nn.Linear(256, 64, bias=False)

    def forward(self, x):
        q, k, v = (f(x).view(2, 24, -1, 32).transpose(1, 2) for f in (self.q, self.k, self.v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(out.transpose(1, 2).reshape(2, 24, -1))


@torch.no_grad()
def run_rank(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    whole, x = Attention().bfloat16(), torch.randn(2, 24, 64).bfloat16()
    mesh = init_device_mesh("cpu", (2,))
    plan = {name: ColwiseParallel() for name in "qkv"}
    model = parallelize_module(copy.deepcopy(whole), mesh, plan | {"out": RowwiseParallel()})
    report = explain_on_cpu(model, x, target="sm90", strict=True)
    assert [(site.fused, site.mask) for site in report.sites] == [(True, "causal")]
    assert "bf16[2,4,24,32], f32[0] = fa_fused.attention" in report.graphs[0]
    assert numerics.relative_error(report.output, whole(x)) < 2 * numerics.MODEL_DTYPE
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed")
def test_each_ranks_heads_fuse(tmp_path):
    run_two_ranks(__file__, tmp_path)


if __name__ == "__main__":
    run_rank(int(sys.argv[2]), sys.argv[1])
