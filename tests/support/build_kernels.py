"""Builds the kernels of some calls for one GPU and prints their resources. Run as a module."""

import json
import sys

import torch

from fa_kernels.backends import BACKENDS
from fa_kernels.call import PagedInputs
from fa_kernels.paged_ops import describe_paged
from fa_kernels.target import NAMED_TARGETS
from fa_kernels.triton.append import append
from support import offline, programs, routes


def build(target, q_len, dim, fp8=False, mask=None, cache=False, quant=None, page=0):
    kv_len = 1024
    q = torch.zeros(1, 32, q_len, dim, dtype=torch.bfloat16)
    k = torch.zeros(1, 8, kv_len, dim, dtype=programs.E4M3 if cache else torch.bfloat16)
    options = {"target": NAMED_TARGETS[target], "quant": quant, "causal": not mask and q_len > 1}
    if fp8:
        options["query_dtype"] = torch.int8 if fp8 == "int8" else programs.E4M3
    if mask:
        rows = 1 if mask == "keys" else q_len
        dtype = torch.bfloat16 if mask == "bias" else torch.bool
        options["mask"] = torch.zeros(1, 1, rows, kv_len, dtype=dtype)
    if cache:
        options["k_scale"] = options["v_scale"] = torch.ones(1, 1)
    if quant == "static":
        options["out_scale"] = torch.ones(1)
    with offline.building_for(NAMED_TARGETS[target].capability) as built:
        if page:
            k = k.view(-1, 8, page, dim)
            tables, q = torch.zeros(1, len(k), dtype=torch.int32), q[0].transpose(0, 1)
            edges = torch.tensor([0, q_len]) if q_len > 1 else None
            scale = torch.ones(1)
            append(tables.new_zeros(q_len), *(q[:, :8], k, scale) * 2)
            inputs = PagedInputs(q, k, k, tables, tables[:, 0], edges, None, scale, scale)
            call = describe_paged(
                inputs, options["target"], None, None, 30.0, options.get("query_dtype")
            )
            BACKENDS["triton"].run_paged(call, inputs)
        else:
            routes.run("triton", q, k, k, **options)
    return [
        {
            "name": kernel.name,
            "shared": kernel.metadata.shared,
            "spills": offline.registers_and_spills(kernel)[1],
            "mma": [name for name in ("QGMMA", "HGMMA", "HMMA") if name in sass],
        }
        for kernel in built
        for sass in [offline.cuobjdump(kernel, "-sass") if target == "sm90" else ""]
    ]


if __name__ == "__main__":
    print(json.dumps([build(sys.argv[1], **call) for call in json.loads(sys.argv[2])]))
