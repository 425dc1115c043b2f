"""Q and K that are normed, rotated and joined from a text's tokens and an image's."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from fa_kernels.kv_cache.reference import write as reference
from fa_kernels.kv_cache.spec import Rotation, Tables, Write
from fa_kernels.kv_cache.triton.write import write_heads
from support import numerics, planning
from support.compiling import DEVICE, explain, explain_on_cpu

HEADS, DIM = 3, 32


def inputs(batch=2, device=DEVICE):
    """The projections of both streams, the norms' weights, and the angles of all tokens."""
    text, image = (torch.randn(batch, tokens, 3 * HEADS * DIM) * 3 + 1 for tokens in (7, 20))
    tensors = [x.bfloat16() for x in (text, image, torch.rand(4, HEADS * DIM) + 0.5)]
    return [x.to(device) for x in (*tensors, torch.rand(27, 1, DIM // 2) * 6)]


def heads(x):
    return x.unflatten(2, (HEADS, DIM))


def by_head(x, weight, eps=1e-6):
    return F.rms_norm(heads(x), (DIM,), weight[:DIM], eps)


def by_token(x, weight):
    return heads(F.rms_norm(x, (HEADS * DIM,), weight, 1e-6))


def layer_norm(x, weights, dims=(DIM,)):
    """Over one head or all."""
    weight, bias = (each[: math.prod(dims)].view(dims) for each in (weights[0], weights[1] - 1))
    return F.layer_norm(x, dims, weight, bias)


def unbound(x, angles):
    cos, sin = (each.repeat_interleave(2, -1) for each in (angles.cos(), angles.sin()))
    a, b = x.unflatten(3, (-1, 2)).unbind(-1)
    return (x.float() * cos + torch.stack([-b, a], -1).flatten(3).float() * sin).to(x.dtype)


def as_complex(x, angles, conjugates=False):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    turned = pairs * torch.polar(torch.ones_like(angles), angles)
    return (
        torch.view_as_real(turned.conj().resolve_conj() if conjugates else turned)
        .flatten(-2)
        .to(x.dtype)
    )


def assigned(x, angles, odd_start=1):
    (a, b), out = x.unflatten(3, (-1, 2)).unbind(-1), torch.zeros_like(x)
    cos, sin = angles.cos(), angles.sin()
    out[..., 0::2] = a * cos - b * sin
    out[..., odd_start::2] = a * sin + b * cos
    return out


def by_head_angles(angles):
    return torch.cat([angles[7:], angles[:20], angles[1:21]], 1)


def whole_token(x, angles, compact=False, interleaved=True):
    """Rotates ``[batch, tokens, heads * dim]``, or as many of its channels as have angles."""
    cos, sin = (each.flatten(1)[None] for each in (angles.cos(), angles.sin()))
    x, rest = x[..., : 2 * cos.shape[2]], x[..., 2 * cos.shape[2] :]
    a, b = x.unflatten(2, (-1, 2)).unbind(-1) if interleaved else x.chunk(2, 2)
    if compact:
        out = torch.stack([a * cos - b * sin, a * sin + b * cos], 2 + interleaved).flatten(2)
    else:
        cos, sin = (each.repeat_interleave(2, 2) for each in (cos, sin))
        out = cos * x.float() + sin * torch.stack([-b, a], -1).flatten(2).float()
    return heads(torch.cat([out, rest.float()], 2).to(x.dtype))


def matrices(angles):
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))


def by_matrices(x, table):
    pairs = x.float().unflatten(-1, (-1, 1, 2))
    return (table[..., 0] * pairs[..., 0] + table[..., 1] * pairs[..., 1]).flatten(3).type_as(x)


def rounded_last(x, angles):
    """As LTX-2: halves with tables by head, rounded only once the heads are joined again."""
    cos, sin = (each.transpose(0, 1)[None, :, :, None] for each in (angles.cos(), angles.sin()))
    halves = x.transpose(1, 2).unflatten(3, (2, -1)).float()
    out = halves * cos
    out[..., :1, :].addcmul_(-sin, halves[..., 1:, :])
    out[..., 1:, :].addcmul_(sin, halves[..., :1, :])
    return heads(out.flatten(3).transpose(1, 2).flatten(2).to(x.dtype))


def rotated_in_place(x, tokens, angles, rotate=unbound, read=None):
    x[:, tokens] = rotate(x[:, read or tokens], angles)
    return x


def joined(*streams):
    return torch.cat(streams, 1)


ALL = "norm + rope + concat"
# Each makes Q or K.
PROGRAMS = {
    "joined, then rotated": (
        lambda t, i, w, a: unbound(joined(by_head(t, w[0]), by_head(i, w[1])), a),
        ALL,
    ),
    "rotated, then joined": (
        lambda t, i, w, a: joined(
            as_complex(by_head(t, w[0]), a[20:]), as_complex(by_head(i, w[1]), a[:20])
        ),
        ALL,
    ),
    "one is rotated": (
        lambda t, i, w, a: joined(assigned(by_head(i, w[0]), a[7:]), by_head(t, w[1])),
        ALL,
    ),
    "slices of one norm": (
        lambda t, i, w, a: joined(unbound((x := by_head(i, w[0]))[:, :-4], a[:16]), x[:, -4:]),
        ALL,
    ),
    "joined, then by matrices": (
        lambda t, i, w, a: by_matrices(joined(by_head(t, w[0]), by_head(i, w[1])), matrices(a)),
        ALL,
    ),
    "rounded last": (
        lambda t, i, w, a: rounded_last(by_token(i, w[0]), by_head_angles(a)),
        "norm + rope",
    ),
    "no rope": (lambda t, i, w, a: joined(by_head(t, w[0]), by_head(i, w[1])), "norm + concat"),
    "no norm": (lambda t, i, w, a: unbound(joined(heads(t), heads(i)), a), "rope + concat"),
    "over all heads": (lambda t, i, w, a: assigned(by_token(i, w[0]), a[7:]), "norm + rope"),
    "over all heads, no rope": (lambda t, i, w, a: by_token(i, w[0]), "norm"),
    "one stream": (lambda t, i, w, a: as_complex(by_head(i, w[0]), a[7:]), "norm + rope"),
    "angles by head": (
        lambda t, i, w, a: unbound(by_head(i, w[0]), by_head_angles(a)),
        "norm + rope",
    ),
    "a whole token": (
        lambda t, i, w, a: whole_token(by_token(i, w[0]).flatten(2), by_head_angles(a)),
        "norm + rope",
    ),
    "a whole token, compact": (
        lambda t, i, w, a: whole_token(by_token(i, w[0]).flatten(2), by_head_angles(a), True),
        "norm + rope",
    ),
    "a whole token, complex": (
        lambda t, i, w, a: heads(as_complex(i, by_head_angles(a).flatten(1))),
        "rope",
    ),
    "a whole token, Q and K apart": (
        lambda t, i, w, a: whole_token(i, by_head_angles(a) * w[0, :16]),
        "rope",
    ),
    "layer norm": (lambda t, i, w, a: unbound(layer_norm(heads(i), w), a[7:]), "norm + rope"),
    "layer norm over all heads": (
        lambda t, i, w, a: heads(layer_norm(i, w, (HEADS * DIM,))),
        "norm",
    ),
    "the last are assigned": (
        lambda t, i, w, a: rotated_in_place(layer_norm(heads(i), w), slice(4, None), a[:16]),
        ALL,
    ),
    "the first are assigned": (
        lambda t, i, w, a: rotated_in_place(by_head(i, w[0]), slice(-4), a[:16], as_complex),
        ALL,
    ),
    "assigned from other tokens": (
        lambda t, i, w, a: rotated_in_place(
            by_head(i, w[0]), slice(-16, None), a[:16], read=slice(16)
        ),
        "norm + rope + concat",
    ),
    # Near misses.
    "assigned in the middle": (
        lambda t, i, w, a: rotated_in_place(by_head(i, w[0]), slice(2, 18), a[:16]),
        "comes from",
    ),
    "every other is assigned": (
        lambda t, i, w, a: rotated_in_place(by_head(i, w[0]), slice(0, None, 2), a[:10]),
        "comes from",
    ),
    "one token is assigned to many": (
        lambda t, i, w, a: rotated_in_place(by_head(i, w[0]), slice(9), a[:1], read=slice(1)),
        "comes from",
    ),
    "halves of a token": (
        lambda t, i, w, a: whole_token(i, by_head_angles(a), True, interleaved=False),
        "channels of different heads",
    ),
    "a part of a token": (lambda t, i, w, a: whole_token(i, a[7:], True), "a part of a token"),
    "a lone layer norm": (lambda t, i, w, a: layer_norm(heads(i), w), "Inductor is as fast"),
    "layer norm and rms norm": (
        lambda t, i, w, a: joined(layer_norm(heads(t), w), by_head(i, w[1], 1e-5)),
        "alike",
    ),
    "layer norm over two dimensions": (
        lambda t, i, w, a: unbound(layer_norm(heads(i), w, (HEADS, DIM)), a[7:]),
        "comes from",
    ),
    "a bias by sample": (
        lambda t, i, w, a: unbound(by_head(i, w[0]) + heads(t)[:, :1, :1], a[7:]),
        "from row to row",
    ),
    "normed after RoPE": (
        lambda t, i, w, a: by_head(as_complex(heads(i), a[7:]).flatten(2), w[0]),
        "a norm follows RoPE",
    ),
    "two epsilons": (lambda t, i, w, a: joined(by_head(t, w[0], 3.0), by_head(i, w[1])), "alike"),
    "two kinds of norm": (lambda t, i, w, a: joined(by_token(t, w[0]), by_head(i, w[1])), "alike"),
    "one norm": (lambda t, i, w, a: joined(heads(t), by_head(i, w[1])), "alike"),
    "three streams": (lambda t, i, w, a: joined(*map(by_head, (t, t), w), heads(t)), "more than 2"),
    "rotated twice": (
        lambda t, i, w, a: unbound(as_complex(by_token(i, w[0]), a[7:]), a[:20]),
        "comes from",
    ),
    "conjugated": (lambda t, i, w, a: as_complex(by_token(i, w[0]), a[7:], True), "comes from"),
    "written twice": (lambda t, i, w, a: assigned(by_token(i, w[0]), a[7:], 0), "comes from"),
    "every other token": (lambda t, i, w, a: by_token(i, w[0])[:, ::2], "comes from"),
    "a slice in the middle": (lambda t, i, w, a: by_token(i, w[0])[:, 2:9], "comes from"),
    "over pairs of tokens": (
        lambda t, i, w, a: F.rms_norm(i.reshape(-1, 10, 192), (192,)).view(-1, 20, HEADS, DIM),
        "neither one head nor all",
    ),
}


def attention(make):
    def program(text, image, weights, angles):
        (tq, tk, tv), (iq, ik, iv) = text.chunk(3, 2), image.chunk(3, 2)
        q, k = make(tq, iq, weights[:2], angles), make(tk, ik, weights[2:], angles)
        v = heads(joined(tv, iv))[:, : k.shape[1]]
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)))

    return program


def check(name, batch=2, **settings):
    (make, expected), arguments = PROGRAMS[name], inputs(batch)
    report = explain(attention(make), *arguments, strict=True, **settings)
    eager = attention(make)(*arguments)
    assert numerics.relative_error(report.output, eager) < 2 * numerics.MODEL_DTYPE
    (site,) = report.sites
    assert site.prologue == expected or (site.prologue is None and expected in site.prologue_reason)
    assert ("prologue not fused" in str(report)) == (site.prologue is None)


@pytest.mark.parametrize("name", PROGRAMS)
def test_streams(name):
    check(name)


@pytest.mark.parametrize(
    "name",
    [
        "joined, then rotated",
        "joined, then by matrices",
        "slices of one norm",
        "over all heads",
        "a whole token",
        "the last are assigned",
    ],
)
@pytest.mark.parametrize(("batch", "dynamic"), [(1, False), (2, True)])
def test_other_batches(name, batch, dynamic):
    check(name, batch, dynamic=dynamic)


def test_a_normed_stream_that_is_also_returned_stays_with_inductor():
    def program(text, image, weights, _):
        normed = by_head(text[..., :96], weights[0])
        q = joined(normed, by_head(image[..., :96], weights[1])).transpose(1, 2)
        return F.scaled_dot_product_attention(q, q, q), normed

    assert "has another use" in explain(program, *inputs()).sites[0].prologue_reason


def test_an_assignment_to_an_input_reaches_the_caller():
    def program(q, angles):
        q[:, :, 4:] = unbound(q[:, :, 4:], angles[:16, 0])
        return F.scaled_dot_product_attention(q, q, q)

    _, image, _, angles = inputs()
    ours, theirs = (heads(image[..., :96]).transpose(1, 2).contiguous() for _ in range(2))
    report = explain(program, ours, angles, strict=True)
    assert report.sites[0].prologue == "rope + concat"
    for pair in (report.output, program(theirs, angles)), (ours, theirs):
        assert numerics.relative_error(*pair) < 2 * numerics.MODEL_DTYPE


def launches(name):
    program = attention(PROGRAMS[name][0])
    (graph,) = explain_on_cpu(program, *inputs(device="cpu"), target="sm90").graphs
    return re.sub(r"t\d+", "t", "\n".join(re.findall(r"fa_fused\.(?:join_streams|rope).*", graph)))


def test_q_and_k_share_the_tables_that_are_made_of_matrices():
    program = attention(lambda t, i, w, table: by_matrices(joined(heads(t), heads(i)), table))
    *others, angles = inputs(device="cpu")
    targets = []  # of the graph itself, as the report prints equal nodes once
    with torch._inductor.config.patch(
        post_grad_custom_pre_pass=lambda graph: targets.extend(x.target for x in graph.nodes)
    ):
        (graph,) = explain_on_cpu(program, *others, matrices(angles), target="sm90").graphs
    assert graph.count("where(") == 2
    assert targets.count(torch.ops.aten.where.self) == 2


def test_snapshots():
    assert_expected_inline(
        launches("no rope"),
        """\
fa_fused.join_streams(view(t[0]), t, next_x=view(t[0]), next_weight=t, pairs=0, eps=1e-06, emulate='sm90')
fa_fused.join_streams(view(t[1]), t, next_x=view(t[1]), next_weight=t, pairs=0, eps=1e-06, emulate='sm90')""",
    )
    assert_expected_inline(
        launches("a whole token"),
        """\
fa_fused.rope(view(t[0]), view(t[1]), view(t), view(t), t, t, pairs=16, interleaved=True, eps=1e-06, spans_heads=True, emulate='sm90')""",
    )
    assert_expected_inline(
        launches("the last are assigned"),
        """\
fa_fused.join_streams(t, t, t, next_x=t, next_weight=t, next_bias=t, next_cos=view(t), next_sin=view(t), pairs=16, interleaved=True, eps=1e-05, layer_norm=True, emulate='sm90')
fa_fused.join_streams(t, t, t, next_x=t, next_weight=t, next_bias=t, next_cos=view(t), next_sin=view(t), pairs=16, interleaved=True, eps=1e-05, layer_norm=True, emulate='sm90')""",
    )


@pytest.mark.parametrize("pairs", [0, 12, 16])
@pytest.mark.parametrize("is_layer_norm", [False, True])
@pytest.mark.parametrize(
    ("count", "spans_heads", "tables"),
    [(3, False, 1), (11, False, 11), (3, True, 3), (40, True, 1)],
)
def test_the_kernel_agrees_with_reference(count, spans_heads, tables, is_layer_norm, pairs):
    """With tables for all heads or for each. The mean is large, so that centred padding shows."""
    q, k = (torch.randn(2, 2, 2, count, DIM, device=DEVICE) + 3).bfloat16().transpose(2, 3)
    weight, bias = torch.randn(2, count * DIM if spans_heads else DIM, device=DEVICE)
    angles = torch.rand(1, tables, 2, pairs, device=DEVICE) * 6
    turns = (angles.cos(), angles.sin()) if pairs else (None, None)
    rotation = Rotation(pairs, pairs != 12, True, 0.1, 1.0, is_layer_norm, spans_heads)
    results = []
    for write in planning.on_tensors(write_heads), reference.write_heads:
        out = torch.zeros(2, *q.shape, device=DEVICE).bfloat16()
        writes = Write(q, out[0], "same", bias=bias), Write(k, out[1], "same", weight=weight)
        write(*writes, None, None, Tables(rotation, *turns))
        results.append(out)
    assert numerics.relative_error(*results) < 0.001
