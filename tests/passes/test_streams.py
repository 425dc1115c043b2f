"""Q and K that are normed, rotated and joined from a text's tokens and an image's."""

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
    text, image = (torch.randn(batch, tokens, 3 * HEADS * DIM) * 3 for tokens in (7, 20))
    tensors = [x.bfloat16() for x in (text, image, torch.rand(4, HEADS * DIM) + 0.5)]
    return [x.to(device) for x in (*tensors, torch.rand(27, 1, DIM // 2) * 6)]


def heads(x):
    return x.unflatten(2, (HEADS, DIM))


def by_head(x, weight, eps=1e-6):
    return F.rms_norm(heads(x), (DIM,), weight[:DIM], eps)


def by_token(x, weight):
    return heads(F.rms_norm(x, (HEADS * DIM,), weight, 1e-6))


def unbound(x, angles):
    cos, sin = (each.repeat_interleave(2, -1) for each in (angles.cos(), angles.sin()))
    a, b = x.unflatten(3, (-1, 2)).unbind(-1)
    return (x.float() * cos + torch.stack([-b, a], -1).flatten(3).float() * sin).to(x.dtype)


def as_complex(x, angles, conjugates=False):
    pairs = torch.view_as_complex(x.float().unflatten(3, (-1, 2)))
    turned = pairs * torch.polar(torch.ones_like(angles), angles)
    return (
        torch.view_as_real(turned.conj().resolve_conj() if conjugates else turned)
        .flatten(3)
        .to(x.dtype)
    )


def assigned(x, angles, odd_start=1):
    (a, b), out = x.unflatten(3, (-1, 2)).unbind(-1), torch.zeros_like(x)
    cos, sin = angles.cos(), angles.sin()
    out[..., 0::2] = a * cos - b * sin
    out[..., odd_start::2] = a * sin + b * cos
    return out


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
    "no rope": (lambda t, i, w, a: joined(by_head(t, w[0]), by_head(i, w[1])), "norm + concat"),
    "no norm": (lambda t, i, w, a: unbound(joined(heads(t), heads(i)), a), "rope + concat"),
    "over all heads": (lambda t, i, w, a: assigned(by_token(i, w[0]), a[7:]), "norm + rope"),
    "over all heads, no rope": (lambda t, i, w, a: by_token(i, w[0]), "norm"),
    "one stream": (lambda t, i, w, a: as_complex(by_head(i, w[0]), a[7:]), "norm + rope"),
    # Near misses.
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
    "angles by head": (
        lambda t, i, w, a: unbound(by_token(i, w[0]), torch.cat([a[7:], a[:20], a[1:21]], 1)),
        "from head to head",
    ),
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


@pytest.mark.parametrize("name", ["joined, then rotated", "slices of one norm", "over all heads"])
@pytest.mark.parametrize(("batch", "dynamic"), [(1, False), (2, True)])
def test_other_batches(name, batch, dynamic):
    check(name, batch, dynamic=dynamic)


def test_a_normed_stream_that_is_also_returned_stays_with_inductor():
    def program(text, image, weights, _):
        normed = by_head(text[..., :96], weights[0])
        q = joined(normed, by_head(image[..., :96], weights[1])).transpose(1, 2)
        return F.scaled_dot_product_attention(q, q, q), normed

    assert "has another use" in explain(program, *inputs()).sites[0].prologue_reason


def test_snapshot():
    program = attention(PROGRAMS["no rope"][0])
    (graph,) = explain_on_cpu(program, *inputs(device="cpu"), target="sm90").graphs
    lines = re.findall(r"fa_fused\.join_streams.*", graph)
    assert_expected_inline(
        re.sub(r"t\d+", "t", "\n".join(lines)),
        """\
fa_fused.join_streams(view(t[0]), t, next_x=view(t[0]), next_weight=t, pairs=0, eps=1e-06, emulate='sm90')
fa_fused.join_streams(view(t[1]), t, next_x=view(t[1]), next_weight=t, pairs=0, eps=1e-06, emulate='sm90')""",
    )


@pytest.mark.parametrize("pairs", [0, 12, 16])
@pytest.mark.parametrize(("count", "spans_heads"), [(3, False), (3, True), (40, True)])
def test_the_kernel_agrees_with_reference(count, spans_heads, pairs):
    x = torch.randn(2, 5, count, DIM, device=DEVICE).bfloat16().transpose(1, 2)
    weight = torch.randn(count * DIM if spans_heads else DIM, device=DEVICE)
    angles = torch.rand(1, 1, 5, pairs, device=DEVICE) * 6
    turns = (angles.cos(), angles.sin()) if pairs else (None, None)
    tables = Tables(Rotation(pairs, True, True, 0.1, 1.0), *turns, spans_heads)
    ours, expected = (Write(x, torch.zeros_like(x), "same", None, weight) for _ in range(2))
    planning.run(write_heads, None, ours, None, None, tables)
    reference.write_heads(None, expected, None, None, tables)
    assert numerics.relative_error(ours.out, expected.out) < 0.001
