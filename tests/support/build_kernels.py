"""Builds the kernels of some calls for one GPU and prints their resources. Run as a module."""

import dataclasses
import json
import re
import sys

import torch

from fa_kernels.attention.mask import plan_groups, plan_summary
from fa_kernels.attention.paged_op import describe_paged
from fa_kernels.attention.schedule import prefill_tiling
from fa_kernels.attention.selection import BACKENDS
from fa_kernels.attention.spec import DenseInputs, PagedInputs
from fa_kernels.kv_cache.spec import Rotation, Tables, Write
from fa_kernels.kv_cache.triton.centres import set_centres
from fa_kernels.kv_cache.triton.fp8_cache import unpack
from fa_kernels.kv_cache.triton.write import write_heads
from fa_kernels.linear.dispatch import plan_linear
from fa_kernels.linear.spec import LinearInputs, Weight, describe
from fa_kernels.quant.dispatch import plan_quant
from fa_kernels.quant.scheme import QuantScheme
from fa_kernels.quant.spec import Producer, QuantInputs, QuantSpec, empty_quant_outputs
from fa_kernels.runtime.target import NAMED_TARGETS
from support import linears, offline, planning, programs, routes

# Each of these yields planners, with their arguments.


def quant(target, backend, scheme, producer=None, width=4096):
    x, scheme = torch.zeros(2, width, dtype=torch.bfloat16), QuantScheme.parse(scheme)
    producer = producer and Producer(producer)
    weight = x[0] if producer and producer.is_norm else None
    inputs = QuantInputs(x, torch.ones(1), producer and x, weight)
    if producer and producer.kind == "layer_norm":
        inputs = inputs._replace(weight=x.float(), gate=x.float(), shift=x.float())
    elif producer and producer.kind == "sigmoid":
        other, gate = x.repeat(4, 2).view(2, 4, 16, 512).chunk(2, 3)
        inputs = inputs._replace(x=gate, other=other)
    elif producer and not producer.is_norm:
        inputs = inputs._replace(prefix=x)
    outputs = empty_quant_outputs(x.new_empty, inputs, scheme, producer)
    yield plan_quant, outputs, inputs, scheme, producer, backend


def linear(target, backend, rows, form="row", activation=None, norm=False, fast_accum=False):
    weight = Weight(*linears.random_weight(14336, 4096, form, device="meta"))
    x = linears.random_codes(rows, 4096, form, device="meta")
    inputs, quant = LinearInputs(*x, (weight,) * (2 if activation else 3)), None
    if norm:
        x = x[0].bfloat16()
        inputs = inputs._replace(x=x, x_scale=None, other=x, norm_weight=x[0])
        quant = QuantSpec(rows, 4096, QuantScheme("token"), Producer("rms_norm"), "row")
    options = {"by_block": form == "block", "activation": activation, "quant": quant}
    yield (
        plan_linear,
        describe(inputs, dtype=torch.bfloat16, fast_accum=fast_accum, **options),
        inputs,
        backend,
    )


def heads(target, place, **rotation):
    x, slots = torch.zeros(1, 8, 2, 128, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.int64)
    cache, scale = (x.to(programs.E4M3), torch.ones(1)) if place == "slot" else (x, None)
    stored = Write(x, cache, place, scale, x[0, 0, 0])
    if place == "run":
        stored = Write(x, x.byte(), place, x[..., :1], centre=torch.zeros(1, 8, 3, 128))
        yield unpack, x, stored.out, stored.scale, stored.centre
        yield set_centres, x, stored.centre, slots[0]
    tables = Tables(Rotation(**rotation), x[:, :1], x[:, :1])
    values = stored._replace(weight=None, centre=None)
    yield write_heads, Write(x, x, "same"), stored, values, slots, tables


def streams(target, heads, dim, tables, **rotation):
    """Q and K of a diffusion model, with fp32 tables for that many heads."""
    x = torch.zeros(1, 16, heads, dim, dtype=torch.bfloat16).transpose(1, 2)
    table = torch.zeros(1, 16, tables, dim).transpose(1, 2)
    rotation, weight = Rotation(dim // 2, True, eps=1e-6, **rotation), x.new_zeros(heads * dim)
    write = Write(x, x, "same", weight=weight, bias=weight if rotation.layer_norm else None)
    yield write_heads, write, write, None, None, Tables(rotation, table, table)


def attention(
    target,
    q_len,
    dim,
    fp8=False,
    mask=None,
    cache=False,
    quant=None,
    page=0,
    by="triton",
    features=False,
    fp8_cache=False,
    kv_len=1024,
    sequences=1,
    lse=False,
):
    q = torch.zeros(1, 32, q_len, dim, dtype=torch.bfloat16)
    k = torch.zeros(1, 8, kv_len, dim, dtype=programs.E4M3 if cache else torch.bfloat16)
    options = {"target": NAMED_TARGETS[target], "quant": quant, "causal": not mask and q_len > 1}
    options["returns_lse"] = lse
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
    if features:
        options |= {"softcap": 30.0, "sinks": torch.ones(32)}
    if fp8_cache:
        options["k_scale"] = options["v_scale"] = torch.ones(1, 8, kv_len, 1).bfloat16()
        options["k_centre"] = torch.ones(1, 8, 3, dim)
    if not page:
        spec = routes.describe(q, k, k, **options)
        tensors = {name: options[name] for name in DenseInputs._fields if name in options}
        inputs = routes.prepared("reference", spec, DenseInputs(q, k, k, **tensors))
        if mask:
            yield plan_summary, inputs.mask, *prefill_tiling(spec)[:2]
        if inputs.key_groups is not None:
            yield plan_groups, None, inputs.mask, q_len, kv_len, False
        yield BACKENDS[by].plan, spec, inputs, None
        return
    k = k.view(-1, 8, page, dim)
    tables, q = torch.zeros(sequences, len(k), dtype=torch.int32), q[0].transpose(0, 1)
    edges, scale = torch.tensor([0] * sequences + [q_len]) if q_len > 1 else None, torch.ones(1)
    inputs = PagedInputs(q, k, k, tables, tables[:, 0], edges, None, scale, scale)
    spec = describe_paged(inputs, options["target"], softcap=options.get("softcap"))
    spec = dataclasses.replace(spec, query_dtype=options.get("query_dtype", q.dtype))
    yield BACKENDS[by].plan, spec, inputs, None


def accesses(sass):
    """In the code's order: W waits for earlier kernels, L loads, S stores, and C is a load of
    constant data, which ptxas may move ahead of a wait."""
    letters = {"ACQBULK": "W", "LDG": "L", "STG": "S"}
    found = re.findall(r"(ACQBULK|LDG|STG)(\S*)", sass)
    return "".join("C" if "CONSTANT" in options else letters[op] for op, options in found)


def build(target, op="attention", **arguments):
    built = [
        kernel
        for job in globals()[op](target, **arguments)
        for kernel in offline.kernels_of(planning.plan_of(*job, target=NAMED_TARGETS[target])[0])
    ]
    return [
        {
            "name": kernel.name,
            "shared": kernel.metadata.shared,
            "spills": offline.registers_and_spills(kernel)[1],
            "waits": sass.count("WARPGROUP.DEPBAR"),
            "accesses": accesses(sass),
            "wide_loads": sass.count("LDG.E.128"),
            "word_stores": sass.count("STG.E "),
            "mma": [name for name in ("QGMMA", "HGMMA", "HMMA") if name in sass],
        }
        for kernel in built
        for sass in [offline.cuobjdump(kernel, "-sass") if target == "sm90" else ""]
    ]


if __name__ == "__main__":
    print(json.dumps([build(sys.argv[1], **call) for call in json.loads(sys.argv[2])]))
