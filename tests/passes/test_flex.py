"""`flex_attention` keeps the meaning of its stock compiled kernel, which reads the block lists."""

import collections
import math

import pytest
import torch
from expecttest import assert_expected_inline
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

import fa_fused
from fa_fused.compile import pipeline
from fa_fused.graph.nodes import op_name
from fa_fused.passes.sites import block_lists
from support import numerics
from support.compiling import DEVICE, PLAN, explain, explain_on_cpu, random_qkv
from support.programs import dequantized, per_token

pytestmark = [
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
    *[pytest.mark.hopper] * (DEVICE == "cuda"),
]
ALWAYS = {"fp8_attention": "always", "strict": True}
LENGTH = 300


def qkv(q_len=LENGTH, **options):
    return random_qkv(q_len=q_len, kv_heads=2, dim=64, **options)


def block_mask(mask_mod, batch=None, heads=None, q_len=LENGTH, kv_len=None, **options):
    options = {"device": DEVICE} | options
    return flex.create_block_mask(mask_mod, batch, heads, q_len, kv_len or q_len, **options)


def visible(mask, q, k):
    """In a listed full block, or in a listed partial one and allowed by mask_mod."""
    (batch, heads, q_len, _), kv_len, (rows, keys) = q.shape, k.shape[2], mask.BLOCK_SIZE

    def listed(counts, indices):
        seen = torch.zeros(batch, heads, q_len, kv_len, dtype=torch.bool)
        for b, h, row in torch.ones(batch, heads, -(-q_len // rows)).nonzero().tolist():
            at = b % counts.shape[0], h % counts.shape[1], row
            for block in indices[at][: counts[at]].tolist():
                seen[b, h, row * rows : (row + 1) * rows, block * keys : (block + 1) * keys] = True
        return seen.to(q.device)

    allowed = flex.create_mask(mask.mask_mod, batch, heads, q_len, kv_len, q.device)
    seen = listed(mask.kv_num_blocks, mask.kv_indices) & allowed
    if mask.full_kv_num_blocks is None:
        return seen
    return seen | listed(mask.full_kv_num_blocks, mask.full_kv_indices)


def attend(q, k, v, mask=None, score_mod=None, **options):
    return flex_attention(q, k, v, score_mod, mask, enable_gqa=True, **options)


def check(mask, kind, inputs=None, **settings):
    inputs = inputs or qkv()
    report = explain(attend, *inputs, mask, **ALWAYS | settings)
    assert [(site.fused, site.mask, site.reason) for site in report.sites] == [
        (True, kind, "no FP8 quant follows in this graph")
    ]
    assert "flex_attention" not in report.graphs[0] and not report.unmatched
    q, k, v = (x.nan_to_num(0) for x in inputs)
    expected = numerics.exact_attention(q, k, v, visible(mask, q, k))
    assert numerics.relative_error(report.output, expected) < numerics.FP8_ATTENTION
    return report


def causal(b, h, i, j):
    return i >= j


def window(b, h, i, j):
    return (i >= j) & (i - j < 150)


def tensor(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def captured_masks():
    offset, lengths, prefixes = tensor(17, torch.int64), tensor([290, 100]), tensor([140, 9])
    documents = tensor([0] * 100 + [1] * 170 + [2] * 30, torch.int64)
    starts, padding = tensor([0, 100, 270]), torch.rand(2, LENGTH, device=DEVICE) > 0.3
    ranges = {
        "causal": causal,
        "window": window,
        "band": lambda b, h, i, j: (i - j).abs() <= 40,
        "empty rows": lambda b, h, i, j: j < i - 140,
        "offset": lambda b, h, i, j: i + offset >= j,
        "lengths": flex.and_masks(causal, lambda b, h, i, j: j < lengths[b]),
        "prefix": flex.or_masks(causal, lambda b, h, i, j: j < prefixes[b]),
        "starts": lambda b, h, i, j: (j >= starts[documents[i]]) & (j <= i),
        "chunks": lambda b, h, i, j: (j >= i // 96 * 96) & (j <= i),
    }
    others = {
        "documents": lambda b, h, i, j: documents[i] == documents[j],
        "padding": lambda b, h, i, j: padding[b][j] & (j <= i),
        "strided": lambda b, h, i, j: (i - j) % 3 == 0,
        "by head": lambda b, h, i, j: j <= i + 20 * h,
        "sinks": lambda b, h, i, j: (j < 4) | window(b, h, i, j),
    }
    return {name: (mod, "ranges + blocks") for name, mod in ranges.items()} | {
        name: (mod, "dense") for name, mod in others.items()
    }


@pytest.mark.parametrize("name", captured_masks())
def test_a_mask_mod_is_proven_or_summarised(name):
    mask_mod, kind = captured_masks()[name]
    check(block_mask(mask_mod, 2, 4 if name == "by head" else None), kind)


@pytest.mark.parametrize(
    ("size", "kind"), [(256, "ranges + blocks"), ((128, 256), "ranges + blocks"), (64, "dense")]
)
def test_block_sizes(size, kind):
    check(block_mask(window, kv_len=530, BLOCK_SIZE=size), kind, qkv(kv_len=530))


def test_a_block_mask_that_is_made_in_the_graph():
    inputs = qkv()
    report = explain(lambda *x: attend(*x, block_mask(window)), *inputs, **ALWAYS)
    assert [site.mask for site in report.sites] == ["ranges + blocks"]
    expected = numerics.exact_attention(*inputs, visible(block_mask(window), *inputs[:2]))
    assert numerics.relative_error(report.output, expected) < numerics.FP8_ATTENTION


def lists(mask_mod, with_full, batch=2, heads=4):
    """Narrower than the five blocks of keys, with garbage past the counts. Block 3 is unused."""
    orders = torch.rand(batch, heads, 3, 4).argsort(-1)
    orders = (orders + (orders == 3)).to(DEVICE, torch.int32)
    found = []
    for indices in (orders[..., :2], orders[..., 2:])[: 1 + with_full]:
        counts = torch.randint(0, 3, (batch, heads, 3)).to(DEVICE, torch.int32)
        is_live = torch.arange(2, device=DEVICE) < counts[..., None]
        found += [counts, indices.where(is_live, tensor([3, 10**6])).contiguous()]
    options = {"mask_mod": mask_mod, "seq_lengths": (LENGTH, 600), "compute_q_blocks": False}
    return BlockMask.from_kv_blocks(*found, **options)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    ("mask_mod", "with_full", "sizes", "kind"),
    [
        (None, False, (2, 4), "blocks"),
        (None, True, (1, 2), "blocks"),
        (window, True, (2, 4), "ranges + blocks"),
        (causal, False, (2, 1), "ranges + blocks"),
        (lambda b, h, i, j: (i + j) % 2 == 0, True, (1, 4), "dense"),
    ],
)
def test_the_lists_count_where_mask_mod_disagrees(
    mask_mod, with_full, sizes, kind, is_large, monkeypatch
):
    if is_large:
        monkeypatch.setattr(block_lists, "_CHEAPER_THAN_A_LAUNCH", 0)
    q, k, v = qkv(kv_len=600)
    k[:, :, 384:512] = v[:, :, 384:512] = math.nan
    with torch._inductor.config.patch(force_disable_caches=True):
        report = check(lists(mask_mod, with_full, *sizes), kind, (q, k, v))
    assert ("scatter" in report.graphs[0]) == is_large


@pytest.mark.gpu
@pytest.mark.parametrize("mask_mod", [None, window])
def test_the_oracle_reads_the_lists_as_the_stock_kernel_does(mask_mod):
    (q, k, v), mask = qkv(kv_len=600), lists(mask_mod, True)
    expected = numerics.exact_attention(q, k, v, visible(mask, q, k))
    stock = torch.compile(attend)(q, k, v, mask)
    assert numerics.relative_error(stock, expected) < numerics.MODEL_DTYPE


def test_an_index_may_be_out_of_range_in_blocks_that_are_not_listed():
    flags, ones = torch.rand(128, device=DEVICE) > 0.5, tensor([[[1, 1, 1]]])
    mask = BlockMask.from_kv_blocks(
        ones,
        (ones - 1)[..., None],
        mask_mod=lambda b, h, i, j: flags[j],
        seq_lengths=(LENGTH, LENGTH),
        compute_q_blocks=False,
    )
    q, k, v = qkv()
    report = explain(attend, q, k, v, mask, **ALWAYS)
    assert [site.mask for site in report.sites] == ["dense"]
    expected = numerics.exact_attention(q, k[:, :, :128], v[:, :, :128], flags)
    assert numerics.relative_error(report.output, expected) < numerics.FP8_ATTENTION


@pytest.mark.parametrize(
    ("score_mod", "scale", "softcap"),
    [
        (None, 0.125, None),
        (lambda s, *_: s / 2, 0.0625, None),
        (lambda s, *_: 1.5 * torch.tanh(s / 1.5), 0.125, 1.5),
        (lambda s, *_: (s.float() * 0.25).tanh() * 2, 0.0625, 2.0),
    ],
)
def test_score_mods_without_a_block_mask(score_mod, scale, softcap):
    inputs = qkv()
    report = explain(lambda *x: attend(*x, None, score_mod), *inputs, **ALWAYS)
    assert [(site.fused, site.mask) for site in report.sites] == [(True, "none")]
    expected = numerics.exact_attention(*inputs, scale=scale, softcap=softcap)
    assert numerics.relative_error(report.output, expected) < numerics.FP8_ATTENTION


def capped(s, *_):
    return 2 * torch.tanh(s / 2)


@pytest.mark.parametrize(
    ("options", "settings", "reason"),
    [
        ({}, {"fp8_attention": "auto"}, "neither the output nor the cache is FP8"),
        ({}, {"attention_backend": "cudnn"}, "cudnn backend cannot serve"),
        ({"score_mod": lambda s, b, h, i, j: s + (j - i) / 8}, {}, "score_mod is neither"),
        ({"score_mod": lambda s, b, h, i, j: s * (h + 1)}, {}, "score_mod is neither"),
        ({"score_mod": lambda s, *_: -s}, {}, "score_mod is neither"),
        ({"score_mod": lambda s, *_: s * -2}, {}, "score_mod is neither"),
        ({"score_mod": lambda s, *_: s.tanh().tanh()}, {}, "score_mod is neither"),
        ({"score_mod": capped, "kernel_options": {"PRESCALE_QK": True}}, {}, "PRESCALE_QK"),
        ({"kernel_options": {"SM_SCALE": 0.125}}, {}, "SM_SCALE"),
    ],
)
def test_the_stock_op_stays_by_choice(options, settings, reason, caplog):
    mask = block_mask(causal)
    report = explain(lambda *x: attend(*x, mask, **options), *qkv(), **ALWAYS | settings)
    (site,) = report.sites
    assert not site.fused and reason in site.reason and "fa_fused" not in caplog.text
    assert report.graphs[0].count(" = ") == 1 and "flex_attention" in report.graphs[0]


def test_a_whole_mask_of_unknown_size_is_not_built():
    mask = block_mask(lambda b, h, i, j: (i - j) % 3 == 0)
    (site,) = explain(attend, *qkv(), mask, dynamic=True, **ALWAYS).sites
    assert not site.fused and "256 MiB" in site.reason


@pytest.mark.gpu
def test_max_scores_in_use_decline():
    asked = AuxRequest(max_scores=True)
    report = explain(lambda *x: attend(*x, return_aux=asked), *qkv(), **ALWAYS)
    assert [(site.fused, "other than" in site.reason) for site in report.sites] == [(False, True)]


def test_the_lse_is_natural_and_minus_inf_for_an_empty_row():
    (q, k, v), mask = qkv(), block_mask(lambda b, h, i, j: j < i - 5)
    k += 2  # so that its centre matters
    asked = AuxRequest(lse=True)
    report = explain(lambda *x: attend(*x, mask, return_aux=asked), q, k, v, **ALWAYS)
    assert [site.fused for site in report.sites] == [True]
    logits = q.double() @ k.double().repeat_interleave(2, 1).mT / 8
    expected, lse = (
        logits.masked_fill(~visible(mask, q, k), -math.inf).logsumexp(-1),
        report.output[1].lse,
    )
    assert (lse[..., :6] == -math.inf).all()
    assert numerics.relative_error(lse[..., 6:], expected[..., 6:]) < numerics.FP8_OUTPUT


def with_quant(q, k, v, mask):
    return per_token(attend(q, k, v, mask).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductors_code_for_the_lists(dynamic):
    """On a CPU too. One dynamic graph serves other lengths, and other widths of the window."""
    backend = fa_fused.backend(**PLAN, **ALWAYS)
    compiled = torch.compile(with_quant, backend=backend, dynamic=dynamic)

    def within(width):
        return lambda b, h, i, j: (i >= j) & (i - j < width)

    for index, (length, width) in enumerate([(620, 290), (700, 33)][: 1 + dynamic]):
        (q, k, v), mask = qkv(length), block_mask(within(width), q_len=length)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            result = dequantized(*compiled(q, k, v, mask))
        exact = numerics.exact_attention(q, k, v, visible(mask, q, k)).transpose(1, 2).flatten(2)
        assert numerics.FP8_OUTPUT < numerics.relative_error(result, exact) < numerics.FP8_BOTH


@pytest.mark.parametrize(("width", "is_fused"), [(4096, True), (64, False)])
def test_auto_judges_the_gain_by_the_window(width, is_fused, monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # it refuses meta
    counts = torch.empty(1, 1, 128, dtype=torch.int32, device="meta")
    mask = BlockMask.from_kv_blocks(
        counts,
        counts.new_empty(1, 1, 128, 128),
        mask_mod=lambda b, h, i, j: (i >= j) & (i - j < width),
        compute_q_blocks=False,
    )
    inputs = random_qkv(1, 32, 8, 1, dim=128, device="meta")
    inputs = [x.new_empty(*x.shape[:2], 16384, 128) for x in inputs]
    (site,) = fa_fused.explain(with_quant, target="sm90")(*inputs, mask).sites
    assert site.fused == is_fused
    assert is_fused or "too short" in site.reason


@pytest.mark.parametrize(("fp8_attention", "is_fused"), [("auto", False), ("always", True)])
def test_auto_builds_no_dense_mask(fp8_attention, is_fused, monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    counts = torch.empty(1, 1, 64, dtype=torch.int32, device="meta")
    mask = BlockMask.from_kv_blocks(
        counts,
        counts.new_empty(1, 1, 64, 64),
        mask_mod=lambda b, h, i, j: (i + j) % 3 == 0,
        compute_q_blocks=False,
    )
    inputs = [torch.empty(1, n, 8192, 128, device="meta").bfloat16() for n in (32, 8, 8)]
    explained = fa_fused.explain(with_quant, target="sm90", fp8_attention=fp8_attention)
    (site,) = explained(*inputs, mask).sites
    assert site.fused == is_fused and (is_fused or "built in full" in site.reason)


def test_layers_share_what_they_make_of_one_mask(monkeypatch):
    counts, run = [], pipeline.run

    def counting(graph, settings):
        record = run(graph, settings)
        if record.sites:
            counts.append(collections.Counter(map(op_name, graph.nodes)))
        return record

    monkeypatch.setattr(pipeline, "run", counting)
    mask = block_mask(window)
    with torch._inductor.config.patch(force_disable_caches=True):
        explain(lambda q, k, v: attend(q, k, v, mask), *qkv(), **ALWAYS)
        explain(lambda q, k, v: attend(attend(q, k, v, mask), k, v, mask), *qkv(), **ALWAYS)
    steps = [[count[name] for name in ("amax", "where", "index")] for count in counts]
    assert steps[0] == steps[1] and all(steps[0])


def test_snapshot():
    (q, k, v), mask = qkv(device="cpu"), block_mask(causal, device="cpu")
    report = explain_on_cpu(with_quant, q, k, v, mask, target="sm90", **ALWAYS)
    exact = numerics.exact_attention(q, k, v, causal=True).transpose(1, 2).flatten(2)
    assert numerics.relative_error(dequantized(*report.output), exact) < numerics.FP8_BOTH
    assert_expected_inline(
        report.graphs[0],
        """\
in0: bf16[2,4,300,64]
in1: bf16[2,2,300,64]
in2: bf16[2,2,300,64]
t0: i64[2] = iota(2, start=0, step=1)
t1: bool[2] = eq(t0, 0)
t2: i64[300] = iota(300, start=0, step=1)
t3: i64[1,1,300,1] = add(view(t2), 1)
t4: i64[1,1,300,1] = minimum(2147483647, t3)
t5: i64[1,1,300,1] = maximum(t4, 0)
t6: bool[1,300,1] = lt(0, view(t5))
t7: i64[1,1,1] = neg(0)
t8: i64[1,300,2] = where(t1, t7, view(t5))
t9: i64[2] = where(t1, -2147483647, 0)
t10: i64[1,300,2] = where(t6, t8, t9)
t11: i64[3] = iota(3, start=0, step=1)
t12: i64[3,1] = mul(view(t11), 128)
in3: i32[1,1,3]
t13: bool[1,1,3,3] = lt(t11, view(in3))
in4: i32[1,1,3,3]
t14: i64[1,1,3,3] = cast(in4)
t15: i64[1,1,3,3] = where(t13, t14, -1)
t16: bool[1,1,3,3,3] = eq(view(t15), view(t11))
in5: i32[1,1,3]
t17: bool[1,1,3,3] = lt(t11, view(in5))
in6: i32[1,1,3,3]
t18: i64[1,1,3,3] = cast(in6)
t19: i64[1,1,3,3] = where(t17, t18, -1)
t20: bool[1,1,3,3,3] = eq(view(t19), view(t11))
t21: i64[1,1,3,3,3] = where(t20, 1, 0)
t22: i64[1,1,3,3,3] = where(t16, 2, t21)
t23: i64[1,1,3,3] = amax(t22, [4])
t24: uint8[1,1,3,3] = cast(t23)
t25: bool[1,1,3,3,1] = eq(view(t24), 2)
t26: i64[3,1] = add(t12, 128)
t27: i64[1,1,3,3,1] = where(t25, t26, 0)
t28: bool[1,1,3,3,1] = lt(t12, t27)
t29: i64[3,1] = neg(t12)
t30: i64[1,1,3,3,2] = where(t1, t29, t27)
t31: i64[1,1,3,3,2] = where(t28, t30, t9)
t32: i64[1,3,2] = amax(t31, [1, 3])
t33: i64[300] = bitwise_or(t2, 0)
t34: i64[300] = div(t33, 128, rounding_mode='floor')
t35: i64[1,300,2] = index(t32, [None, t34])
t36: i64[1,300,2] = maximum(t10, t35)
t37: i64[1,300,2] = neg(t36)
t38: i64[1,300,2] = where(t1, t37, t36)
t39: i32[1,300,2] = cast(t38)
t40: i32[600] = inductor_force_stride_order(view(t39), [1])
t41: i64[1,2] = amax(t36, [1])
t42: i64[1,2] = neg(t41)
t43: i64[1,2] = where(t1, t42, t41)
t44: i32[1,2] = cast(t43)
t45: i32[1,1,3,3] = cast(t24)
t46: i32[1,1,3,300] = index(t45, [None, None, None, t34])
t47: i32[1,300] = amax(t46, [1, 2])
t48: bool[1,300] = gt(t47, 0)
t49: i32[1,379] = fa_fused.group_keys(view(t40), q_len=300, kv_len=300, causal=False)
t50: i64[1,300,2] = neg(t10)
t51: i64[1,300,2] = where(t1, t50, t10)
t52: i32[1,300,2] = cast(t51)
t53: e4m3[2,4,300,64], f32[2,300,1] = fa_fused.attention(in0, in1, in2, bounds=view(t40), span=t44, key_mask=t48, key_groups=t49, blocks=t24, block_bounds=t52, scale=0.125, backend='cuda', query_dtype=e4m3, output_quant='token scale_min=2.232142857142857e-15', emulate='sm90', strict=True)
return view(t53[0]), t53[1]""",  # noqa: E501
    )
