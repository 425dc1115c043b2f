"""The public entry points, through the whole of Inductor."""

import copy
import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import config as inductor
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code

import fa_fused
from fa_kernels.attention import op as ops
from fa_kernels.attention.selection import BACKENDS
from support import numerics, programs
from support.compiling import DEVICE, PLAN, random_qkv
from support.programs import E4M3, attend, dequantized, repeat_kv


def layer(q, k, v):
    return programs.per_token(attend(q, repeat_kv(k, 2), repeat_kv(v, 2), is_causal=True))


def unsupported(q, k, v):
    return attend(q.float(), k.float(), v.float())


def our_nodes_run(fn, *args):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        output = fn(*args)
    return output, [event.name for event in profile.events() if "fa_fused::" in event.name]


def assert_fused(compiled):
    inputs = random_qkv(kv_heads=2)
    compiled(*inputs)
    output, nodes = our_nodes_run(compiled, *inputs)
    assert nodes == ["fa_fused::attention"]
    error = numerics.relative_error(dequantized(*output), dequantized(*layer(*inputs)))
    assert error < numerics.FP8_OUTPUT


def test_compiled_code_skips_the_dispatcher():
    compiled, inputs = (
        torch.compile(layer, backend=fa_fused.backend(**PLAN)),
        random_qkv(kv_heads=2),
    )
    _, (code,) = run_and_get_code(compiled, *inputs)
    assert code.count("fa_fused.attention.default.direct(") == 1


@pytest.mark.parametrize("is_padded", [False, True])
def test_short_prompts_in_a_dynamic_graph_stay_in_16_bits(is_padded):
    def program(q, k, v, padding):
        return programs.per_token(attend(q, k, v, padding if is_padded else None))

    compiled = torch.compile(program, backend=fa_fused.backend(**PLAN), dynamic=True)
    for length in (300, 9, 3000):
        padding = (torch.arange(length, device=DEVICE) >= length // 2)[None]
        inputs = *random_qkv(1, 2, q_len=length, dim=64), padding
        with torch.compiler.set_stance("default" if length == 300 else "fail_on_recompile"):
            error = numerics.relative_error(
                *(dequantized(*f(*inputs)) for f in (compiled, program))
            )
        assert (error > 0.035) == (length == 3000)
        assert error < numerics.FP8_BOTH


def test_a_small_dynamic_batch_stays_in_16_bits():
    def program(q, k, v):
        return programs.per_token(attend(q, k, v))

    compiled = torch.compile(program, backend=fa_fused.backend(strict=True, **PLAN))
    for batch in (2, 8):
        inputs = random_qkv(batch, 4, 1, 1024, dim=64)
        for x in inputs:
            torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance("default" if batch == 2 else "fail_on_recompile"):
            error = numerics.relative_error(
                *(dequantized(*f(*inputs)) for f in (compiled, program))
            )
        assert (error > 0.035) == (batch == 8)
        assert error < numerics.FP8_BOTH


@pytest.mark.parametrize(
    "settings", [{}, {"attention_backend": "cuda", "qk_format": "int8"}], ids=["auto", "cuda"]
)
def test_a_dynamic_prefill_graph_takes_a_few_queries_too(settings):
    def program(q, k, v, padding):
        return attend(q, k, v, padding)

    backend = fa_fused.backend(strict=True, fp8_attention="always", **settings, **PLAN)
    compiled = torch.compile(program, backend=backend, dynamic=True)
    for q_len in (41, 5):
        padding = (torch.arange(300, device=DEVICE) >= 140)[None]
        inputs = *random_qkv(1, 2, q_len=q_len, kv_len=300, dim=64), padding
        with (
            torch.compiler.set_stance("default" if q_len == 41 else "fail_on_recompile"),
            mock.patch.object(ops, "plan_attention", wraps=ops.plan_attention) as planner,
        ):
            out = compiled(*inputs)
        name, call = planner.call_args.args[1][:2]
        assert BACKENDS[name].unsupported(call) is None
        assert call.query_dtype == (torch.int8 if settings and q_len == 41 else programs.E4M3)
        assert numerics.relative_error(out, program(*inputs)) < numerics.FP8_ATTENTION


def test_options_and_mode_reach_us_and_inductor():
    seen = []
    options = {f"fa_fused.{name}": value for name, value in PLAN.items()}
    options |= {"post_grad_custom_post_pass": lambda _: seen.append(inductor.epilogue_fusion)}
    assert_fused(
        torch.compile(layer, backend="fa_fused", options=options | {"epilogue_fusion": False})
    )
    with inductor.patch(
        post_grad_custom_post_pass=lambda _: seen.append(inductor.triton.cudagraphs)
    ):
        compiled = torch.compile(layer, backend=fa_fused.backend(**PLAN), mode="reduce-overhead")
        compiled(*random_qkv(kv_heads=2))
    assert seen == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"fa_fused.stricter": True}, "valid: .*strict"), ({"no_such": 1}, "Unexpected optimization")],
)
def test_unknown_options(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(layer, backend="fa_fused", options=options)(*random_qkv(kv_heads=2))


@pytest.mark.parametrize("slot", ["post_grad_custom_pre_pass", "post_grad_custom_post_pass"])
def test_as_an_inductor_pass(slot):
    assert_fused(torch.compile(layer, options={slot: fa_fused.FusionPass(**PLAN)}))


def test_a_copied_backend_is_equal_and_does_not_recompile():
    backend = fa_fused.backend(**PLAN)
    assert_fused(torch.compile(layer, backend=backend))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_fused(torch.compile(layer, backend=copy.deepcopy(backend)))
    assert backend != fa_fused.backend(strict=True, **PLAN)


class Negate(CustomGraphPass):
    """Turns ``x * 2`` into ``x * factor``."""

    def __init__(self, factor):
        self.factor = factor

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
            node.update_arg(1, self.factor)

    def uuid(self):
        return f"factor {self.factor}"


@pytest.mark.parametrize("keyed", [True, False])
@pytest.mark.parametrize("slot", ["post_grad_custom_pre_pass", "joint_custom_post_pass"])
def test_a_users_pass_still_runs_and_is_in_the_cache_key(slot, keyed):
    inputs = random_qkv()
    for factor in (-2, -3):
        user_pass = Negate(factor) if keyed else Negate(factor).__call__
        with inductor.patch({slot: user_pass}):
            report = fa_fused.explain(lambda *qkv: attend(*qkv) * 2, **PLAN)(*inputs)
            assert getattr(inductor, slot) is user_pass
        assert report.sites[0].fused
        assert (
            numerics.relative_error(report.output, attend(*inputs) * factor) < numerics.MODEL_DTYPE
        )


def test_nothing_global_changes():
    before = inductor.get_config_copy(), torch._dynamo.config.recompile_limit
    assert fa_fused.explain(layer, **PLAN)(*random_qkv(kv_heads=2)).sites[0].fused
    assert (inductor.get_config_copy(), torch._dynamo.config.recompile_limit) == before
    assert not any("fa_fused" in key for key in counters["inductor"])


def test_explain_works_any_number_of_times():
    inputs = random_qkv(kv_heads=2)
    with torch._dynamo.config.patch(recompile_limit=2):
        reports = {str(fa_fused.explain(layer, **PLAN)(*inputs)) for _ in range(4)}
        assert_fused(torch.compile(layer, backend=fa_fused.backend(**PLAN)))
    assert len(reports) == 1 and "1 of 1 attention sites fused" in reports.pop()


def test_a_site_left_alone_gives_what_stock_inductor_gives(caplog):
    inputs = random_qkv()
    compiled = torch.compile(unsupported, backend="fa_fused")
    assert torch.equal(compiled(*inputs), torch.compile(unsupported)(*inputs))
    assert our_nodes_run(compiled, *inputs)[1] == []
    compiled(*random_qkv(q_len=50))
    warnings = [record.getMessage() for record in caplog.records if record.name == "fa_fused"]
    assert len(warnings) == 1, warnings
    assert "attention_0 not fused" in warnings[0]


@pytest.mark.parametrize(
    ("program", "settings"), [(unsupported, {}), (attend, {"attention_backend": "trtllm"})]
)
def test_strict_raises(program, settings):
    with pytest.raises(Exception, match="fa_fused is strict, and attention_0"):
        fa_fused.explain(program, strict=True, **PLAN, **settings)(*random_qkv())


def test_layers_are_named_and_skipped():
    class Block(torch.nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x)

    model = torch.nn.Sequential(Block(), torch.nn.Sequential(Block(), Block()))
    report = fa_fused.explain(model, skip_layers="1.0", strict=True, **PLAN)(random_qkv()[0])
    assert [(site.layer, site.fused) for site in report.sites] == [
        ("0", True),
        ("1.0", False),
        ("1.1", True),
    ]


def test_dynamic_shapes_and_a_changing_mask_need_one_compile():
    def program(q, k, v, mask):
        return programs.per_token(attend(q, k, v, mask))

    compiled = torch.compile(program, backend=fa_fused.backend(**PLAN), dynamic=True)
    for call, (batch, q_len, kv_len) in enumerate(
        [(3, 24, 56), (3, 24, 56), (5, 200, 304), (2, 8, 640)]
    ):
        mask = torch.rand(batch, 1, q_len, kv_len, device=DEVICE) < 0.5
        inputs = *random_qkv(batch, q_len=q_len, kv_len=kv_len), mask
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            output = dequantized(*compiled(*inputs))
        exact = numerics.exact_attention(*inputs).transpose(1, 2).flatten(2)
        assert numerics.relative_error(output, exact) < numerics.FP8_BOTH


@pytest.mark.parametrize("settings", [{}, {"fp8_attention": "never"}, {"target": "sm80"}])
def test_cache_scales_are_applied_once_and_read_at_run_time(settings):
    def program(q, k, v, k_scale, v_scale):
        return attend(q, k.to(q.dtype) * k_scale, v.to(q.dtype) * v_scale, scale=1.0)

    q, k, v = (torch.zeros(1, 1, length, 64, device=DEVICE) for length in (1, 2, 2))
    q[..., 0], k[0, 0, 0, 0], v[0, 0, 0] = 0.5, 2 / 0.125, 4 / 2
    scales = torch.tensor(0.125, device=DEVICE), torch.tensor(2.0, device=DEVICE)
    inputs = q.half(), k.to(E4M3), v.to(E4M3), *scales
    backend = fa_fused.backend(strict=True, **PLAN | settings)
    compiled = torch.compile(program, backend=backend, mode="reduce-overhead")
    for _ in range(3):  # on a GPU, the third call replays a CUDA graph
        assert compiled(*inputs)[0, 0, 0].item() == pytest.approx(2.924, abs=0.003)
    scales[1].fill_(4)
    assert compiled(*inputs)[0, 0, 0].item() == pytest.approx(5.848, abs=0.006)


FRESH_PROCESS = """
import json, sys, torch
from torch._dynamo.utils import counters

def program(q):
    out = torch.nn.functional.scaled_dot_product_attention(q, q.flip(2), q)
    return out.to(torch.float8_e4m3fn)

torch.manual_seed(0)
q = torch.randn(1, 2, 40, 32).bfloat16().to(sys.argv[1])
assert "fa_fused" not in sys.modules
out = torch.compile(program, backend="fa_fused")(q)
was_hit = counters["inductor"]["fxgraph_cache_hit"] == 1
report = sys.modules["fa_fused"].explain(program)(q)
assert counters["inductor"]["fxgraph_cache_hit"] == 1 + was_hit
print(json.dumps([was_hit, str(report), out.float().flatten().tolist()]))
"""


def test_fresh_processes_share_a_cache_and_follow_the_setting(tmp_path):
    runs = []
    for value in ("never", "auto", "auto", "never"):
        environment = os.environ | {
            "TORCHINDUCTOR_CACHE_DIR": str(tmp_path),
            "FA_FUSED_ATTENTION_BACKEND": "reference",
            "FA_FUSED_FP8_ATTENTION": value,
        }
        command = [sys.executable, "-c", FRESH_PROCESS, DEVICE]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        runs.append(json.loads(result.stdout.splitlines()[-1]))
    hits, reports, outputs = zip(*runs, strict=True)
    assert hits == (False, False, True, True)
    assert ["float8_e4m3fn" in report for report in reports] == [False, True, True, False]
    assert (reports[0], reports[1]) == (reports[3], reports[2])
    assert outputs[0] == outputs[3] != outputs[1] == outputs[2]
