"""QK-norm, RoPE and the cache write become one launch, however they are spelled."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch._inductor.utils import run_and_get_code

import fa_fused
from support import numerics, programs
from support.compiling import DEVICE, PLAN, explain, explain_on_cpu, random_qkv
from support.programs import E4M3


def halves(x, cos, sin):
    cos, sin = torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)
    return x * cos + torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1) * sin


def compact_halves(x, cos, sin):
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def interleaved(x, cos, sin):
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos.repeat_interleave(2, -1) + turned * sin.repeat_interleave(2, -1)


def compact_interleaved(x, cos, sin):
    pairs = x.unflatten(-1, (-1, 2))
    a, b = pairs[..., 0], pairs[..., 1]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


def one_table(x, cos, sin):
    """As gpt-fast has it: each product selects its own half of a table of pairs."""
    pairs, table = x.float().unflatten(-1, (-1, 2)), torch.stack([cos, sin], -1)
    first = pairs[..., 0] * table[..., 0] - pairs[..., 1] * table[..., 1]
    second = pairs[..., 1] * table[..., 0] + pairs[..., 0] * table[..., 1]
    return torch.stack([first, second], -1).flatten(3).type_as(x)


def matrices(x, cos, sin, in_place=False):
    """As Black Forest Labs and ComfyUI have it. These are no rotations, so each entry shows."""
    table = torch.stack([cos, -sin, sin * 0.5, cos + 0.25], -1).unflatten(-1, (2, 2)).float()
    pairs = x.float().unflatten(-1, (-1, 1, 2))
    out = table[..., 0] * pairs[..., 0]
    if in_place:
        out.addcmul_(table[..., 1], pairs[..., 1])
    else:
        out = out + table[..., 1] * pairs[..., 1]
    return out.reshape(x.shape).type_as(x)


def added_in_place(x, cos, sin, value=-1):
    (a, b), out = x.chunk(2, -1), x.unflatten(-1, (2, -1)) * cos[..., None, :]
    out[..., 0, :].addcmul_(b, sin, value=value)
    out[..., 1, :].addcmul_(sin, a)
    return out.flatten(3)


def rounded_by_half(x, cos, sin):
    a, b = x[..., 0::2].float(), x[..., 1::2].float()
    parts = (a * cos - b * sin).to(x.dtype), (a * sin + b * cos).to(x.dtype)
    return torch.stack(parts, -1).flatten(3)


def in_fp64(x, cos, sin):
    pairs = torch.view_as_complex(x.double().unflatten(-1, (-1, 2)))
    table = torch.view_as_complex(torch.stack([cos, sin], -1).double())
    return torch.view_as_real(pairs * table).flatten(3).type_as(x)


def partly(rotate):
    return lambda x, cos, sin: torch.cat(
        [rotate(x[..., :24], cos[..., :12], sin[..., :12]), x[..., 24:]], -1
    )


def backwards(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos + b * sin, b * cos - a * sin], -1)


def negated_tables(x, cos, sin):
    return compact_halves(x, -cos, -sin)


def two_cosines(x, cos, sin):
    a, b = x.chunk(2, -1)
    table = torch.stack([cos, sin, cos * 0.5], -1)
    return torch.cat([a * table[..., 0] - b * sin, b * table[..., 2] + a * sin], -1)


def swapped(x, cos, sin):
    return compact_halves(x, cos, sin).roll(32, -1)


ROPES = {
    "halves": halves,
    "compact halves": compact_halves,
    "interleaved": interleaved,
    "compact interleaved": compact_interleaved,
    "one table": one_table,
    "matrices": matrices,
    "matrices in place": functools.partial(matrices, in_place=True),
    "added in place": added_in_place,
    "rounded by half": rounded_by_half,
    "backwards": backwards,
    "negated tables": negated_tables,
    "complex in fp64": in_fp64,
    "tables in fp64": lambda x, cos, sin: compact_halves(x, cos.double(), sin.double()),
    "partly matrices": partly(matrices),
    "partly halves": partly(halves),
    "partly interleaved": partly(compact_interleaved),
}


def inputs(tokens=20, device=DEVICE):
    """A fused projection, with 4 query and 2 KV heads; the tables; the norm's weights."""
    angles = torch.rand(2, 1, tokens, 32) * 6
    tensors = torch.randn(2, tokens, 8 * 64), angles.cos(), angles.sin(), torch.rand(2, 64) + 0.5
    return [x.to(device, torch.bfloat16) for x in tensors]


def rotated(rotate, qkv, cos, sin, weights=None):
    q, k, v = qkv.unflatten(-1, (8, 64)).split([4, 2, 2], 2)
    if weights is not None:
        q, k = (F.rms_norm(x, (64,), w, 1e-6) for x, w in zip((q, k), weights, strict=True))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return rotate(q, cos, sin), rotate(k, cos, sin), v


def prologue(program, *arguments, **settings):
    report = explain(program, *arguments, strict=True, **settings)
    # Eager rounds to bf16 after every op.
    assert numerics.relative_error(report.output, program(*arguments)) < 2 * numerics.MODEL_DTYPE
    return report.sites[0].prologue


@pytest.mark.parametrize("name", ROPES)
@pytest.mark.parametrize("has_norm", [False, True])
def test_spellings(name, has_norm):
    def program(qkv, cos, sin, weights):
        heads = rotated(ROPES[name], qkv, cos, sin, weights if has_norm else None)
        return programs.attend(*heads, is_causal=True, enable_gqa=True)

    assert prologue(program, *inputs()) == ("norm + rope" if has_norm else "rope")


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_prepares_the_tables_that_need_it(dynamic):
    def program(qkv, cos, sin, _):
        heads = (rotated(each, qkv, cos, sin) for each in (matrices, in_fp64, backwards))
        return torch.stack([programs.attend(*each, enable_gqa=True) for each in heads])

    given = inputs()
    report = fa_fused.explain(program, strict=True, dynamic=dynamic, **PLAN)(*given)
    assert [site.prologue for site in report.sites] == ["rope"] * 3
    assert numerics.relative_error(report.output, program(*given)) < 2 * numerics.MODEL_DTYPE


def test_one_kv_head_that_is_rotated_before_the_transpose_and_then_repeated():
    def program(qkv, cos, sin, _):
        q, k, v = qkv.unflatten(-1, (8, 64)).split([6, 1, 1], 2)
        q, k = (halves(x, cos.transpose(1, 2), sin.transpose(1, 2)) for x in (q, k))
        k, v = (x.unsqueeze(3).repeat(1, 1, 1, 6, 1).flatten(2, 3) for x in (k, v))
        return programs.attend(*(x.transpose(1, 2) for x in (q, k, v)))

    assert prologue(program, *inputs()) == "rope"


def test_a_norm_after_the_transpose():
    def program(qkv, cos, sin, weights):
        def rotate(x, cos, sin):
            return halves(F.rms_norm(x, (64,), weights[0], 1e-6), cos, sin)

        return programs.attend(*rotated(rotate, qkv, cos, sin), enable_gqa=True)

    assert prologue(program, *inputs()) == "norm + rope"


@pytest.mark.parametrize(
    "rotate",
    [
        swapped,
        two_cosines,
        lambda x, cos, sin: halves(x * 2, cos, sin),
        functools.partial(added_in_place, value=1),
        functools.partial(added_in_place, value=-0.5),
        lambda x, cos, sin: matrices(x, cos, sin).unflatten(-1, (-1, 2)).mT.flatten(3),
    ],
)
def test_near_misses(rotate):
    def program(qkv, cos, sin, _):
        return programs.attend(*rotated(rotate, qkv, cos, sin), enable_gqa=True)

    assert prologue(program, *inputs()) is None


@pytest.mark.parametrize("dynamic", [False, True])
def test_rotated_keys_that_are_also_returned(dynamic):
    def program(qkv, cos, sin, _):
        q, k, v = rotated(compact_halves, qkv, cos, sin)
        return torch.cat([programs.attend(q, k, v, enable_gqa=True).flatten(), k.flatten()])

    assert prologue(program, *inputs(), dynamic=dynamic) == "rope"


def test_values_that_come_from_the_rotated_query():
    def program(qkv, cos, sin, cache, positions):
        q, k, _ = rotated(compact_halves, qkv, cos, sin)
        k_cache, v_cache = (
            c.index_copy(2, positions, x) for c, x in ((cache, k), (-cache, q[:, :2]))
        )
        return programs.attend(q, k_cache, v_cache, enable_gqa=True)

    cache = torch.randn(2, 2, 9, 64).to(DEVICE, torch.bfloat16)
    assert prologue(program, *inputs(3)[:3], cache, torch.arange(3, device=DEVICE)) is None


def attend_to_static(q, k, v, k_cache, v_cache, positions):
    k_cache[:, :, positions], v_cache[:, :, positions] = k, v
    return programs.attend(q, k_cache, v_cache, enable_gqa=True)


def static_step(qkv, cos, sin, weights, *cache):
    return attend_to_static(*rotated(compact_halves, qkv, cos, sin, weights), *cache)


def paged_step(qkv, cos, sin, weights, *cache):
    return attend_to_pages(*rotated(compact_halves, qkv[:1], cos[:1], sin[:1], weights), *cache)


def attend_to_pages(q, k, v, k_cache, v_cache, slots):
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    scales = {"k_scale": 0.5, "v_scale": 0.25}
    fa_fused.append_kv(k, v, k_cache, v_cache, slots, **scales)
    tables, lengths = torch.ones_like(slots)[:, None], torch.full_like(slots, 16)
    return fa_fused.paged_attention(q, k_cache, v_cache, tables, lengths, **scales)


def caches(step, device=DEVICE):
    dtype, slots = (E4M3, [18, -1, 31]) if step is paged_step else (torch.bfloat16, [2, -1, 7])
    made = [cache.clone() for cache in torch.randn(2, 2, 2, 16, 64).to(device, dtype)]
    return *made, torch.tensor(slots, device=device)


@pytest.mark.parametrize("step", [static_step, paged_step])
def test_the_cache_is_written_in_place(step):
    given, ours = inputs(3), caches(step)
    theirs = [x.clone() for x in ours]
    report = fa_fused.explain(step, strict=True, **PLAN)(*given, *ours)
    assert report.sites[0].prologue == "norm + rope + cache write"
    limit = numerics.FP8_ATTENTION if step is paged_step else 2 * numerics.MODEL_DTYPE
    assert numerics.relative_error(report.output, step(*given, *theirs)) < limit
    for cache, expected in zip(ours, theirs, strict=True):
        assert numerics.relative_error(cache.float(), expected.float()) < numerics.MODEL_DTYPE


@pytest.mark.parametrize(
    ("rotate", "expected"),
    [
        (one_table, "rope + cache write"),
        (lambda *given: F.rms_norm(halves(*given), (64,)), "a norm follows RoPE"),
        (lambda x, *tables: halves(F.layer_norm(x, (64,)), *tables), "or from an RMS norm by head"),
        (lambda x, *tables: halves(x, *tables) * 0.5, "* 0.5"),
    ],
)
def test_the_report_tells_what_happened_beside_a_cache(rotate, expected):
    def program(qkv, cos, sin, *cache):
        return attend_to_static(*rotated(rotate, qkv, cos, sin), *cache)

    given, ours = inputs(3)[:3], caches(static_step)
    eager = program(*given, *(x.clone() for x in ours))
    report = explain(program, *given, *ours, strict=True)
    assert numerics.relative_error(report.output, eager) < 2 * numerics.MODEL_DTYPE
    assert expected in (report.sites[0].prologue or report.sites[0].prologue_reason)


@pytest.mark.parametrize("step", [1, 2])
def test_positions_and_counters_take_no_launch_in_each_layer(step):
    def program(given, layers):
        outputs = []
        for k_cache, v_cache, length in layers:
            positions = torch.arange(0, 3 * step, step, device=DEVICE) + length
            length += 3
            outputs.append(static_step(*given, k_cache, v_cache, positions))
        return torch.stack(outputs)

    given = inputs(3)
    ours = [(*caches(static_step)[:2], torch.tensor(n, device=DEVICE)) for n in (2, 7)]
    theirs = [[x.clone() for x in layer] for layer in ours]
    report = fa_fused.explain(program, strict=True, **PLAN)(given, ours)
    assert report.graphs[0].count("place='run'") == (2 if step == 1 else 0)
    assert report.graphs[0].count("advance_counters") == 1
    error = numerics.relative_error(report.output, program(given, theirs))
    assert error < 2 * numerics.MODEL_DTYPE
    assert [layer[2].item() for layer in ours] == [5, 10]


@pytest.mark.parametrize("dynamic", [False, True])
def test_layers_read_one_copy_of_their_tables_and_ranges(dynamic):
    def program(qkv, angles, length):
        cos, sin = angles.cos(), angles.sin()
        visible = torch.arange(qkv.shape[1], device=DEVICE)[None] < length
        layers = [rotated(compact_halves, x, cos, sin) for x in qkv.chunk(2, 2)]
        return torch.stack([programs.attend(*x, visible, enable_gqa=True) for x in layers])

    qkv, angles = inputs()[:2]
    given = torch.cat([qkv, qkv.flip(1)], 2), angles, torch.tensor(9, device=DEVICE)
    for tensor in given[:2]:
        torch._dynamo.mark_static(tensor, tensor.dim() - 1)
    compiled = torch.compile(program, backend=fa_fused.backend(**PLAN), dynamic=dynamic)
    out, (code,) = run_and_get_code(compiled, *given)
    assert numerics.relative_error(out, program(*given)) < 2 * numerics.MODEL_DTYPE
    for op in ("rope", "attention"):
        calls = re.findall(rf"= torch.ops.fa_fused.{op}.default.direct\((.*)", code)
        first, second = ({*re.findall(r"buf\d+", call)} for call in calls)
        assert len(first & second) == 2


def test_a_shared_input_outlives_a_changed_copy_of_it():
    def program(q, k, v, rows):
        shared = k * 2
        out = programs.attend(q, shared, v) + programs.attend(v, shared, q)
        return shared, shared.flatten(0, 2).index_put((rows,), out[0, :32, :32]) + 1

    given = *random_qkv(batch=1), torch.arange(32, device=DEVICE)
    backend = fa_fused.backend(strict=True, **PLAN)
    shared, changed = torch.compile(program, backend=backend)(*given)
    assert torch.equal(shared, given[1] * 2)
    assert numerics.relative_error(changed, program(*given)[1]) < numerics.MODEL_DTYPE


def test_the_setting_turns_it_off():
    arguments = *inputs(3), *caches(static_step)
    assert prologue(static_step, *arguments, fuse_prologue=False) is None


def test_snapshot_over_a_static_cache():
    arguments = *inputs(3, "cpu"), *caches(static_step, "cpu")
    assert_expected_inline(
        explain_on_cpu(static_step, *arguments, target="sm90").graphs[0],
        """\
in0: bf16[2,3,512]
t0: bf16[2,3,4,64], bf16[2,3,2,64], bf16[2,3,2,64] = split_with_sizes(view(in0), [4, 2, 2], 2)
in1: bf16[2,1,3,32]
in2: bf16[2,1,3,32]
in3: bf16[2,64]
t1: bf16[64] = select(in3, 0, 0)
t2: bf16[64] = select(in3, 0, 1)
in4: i64[3]
in5: bf16[2,2,16,64]
in6: bf16[2,2,16,64]
t3: bf16[2,4,3,64], bf16[2,2,16,64], bf16[2,2,16,64] = fa_fused.rope_and_store(view(t0[0]), view(t0[1]), in1, in2, t1, t2, view(t0[2]), in5, in6, slots=in4, place='position', pairs=32, compact=True, eps=1e-06, heads_first=True, emulate='sm90')
t4: bf16[2,4,3,64], f32[0] = fa_fused.attention(t3[0], t3[1], t3[2], scale=0.125, backend='triton', query_dtype=bf16, heads_first=True, emulate='sm90')
t5: bf16[2,2,16,64] = copy_(in5, t3[1])
t6: bf16[2,2,16,64] = copy_(in6, t3[2])
return view(t4[0])""",
    )
