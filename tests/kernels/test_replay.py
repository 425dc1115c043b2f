"""Recorded launches, with a stand-in kernel on a CPU and the real ones on a GPU."""

import weakref

import pytest
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

import fa_fused
from fa_kernels.runtime import replay
from support import numerics, programs
from support.compiling import random_qkv


class Kernel:
    """Indexed by a grid it gives a launcher, like a Triton kernel and what that compiles to."""

    __name__ = "kernel"
    arg_names = ("a", "b", "out", "SIZE")

    def __init__(self):
        self.planned, self.replays = 0, []

    def __getitem__(self, grid):
        def run(*args, **kwargs):
            if kwargs:
                self.planned += 1
                return self
            return self.replays.append((grid, *args))

        return run


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(replay, "_can_record", lambda _: True)
    monkeypatch.setattr(replay, "_recordings", {})
    monkeypatch.setattr(replay, "_launcher", lambda compiled, grid: compiled[grid])
    monkeypatch.setattr(replay, "empty_on_current_gpu", lambda *a: torch.empty_strided(*a[:2]))
    return Kernel()


def planner(kernel, prepare=lambda a: a, finish=lambda out: out):
    def run(tensors, size):
        a, b = tensors
        out = a.new_empty((3, 4))
        tiled = TensorDescriptor.from_tensor(b, [4])
        replay.launch(kernel, (7,), prepare(a), tiled, out, SIZE=size, num_warps=4)
        return (finish(out.transpose(0, 1)),)

    return run


def test_a_replay_points_at_the_new_tensors(kernel):
    run, first = planner(kernel), torch.ones(8)
    (recorded,) = replay.replayed(run, (first, first), 5)
    a, b = torch.ones(8), torch.ones(8)
    (out,) = replay.replayed(run, (a, b), 5)
    ((grid, a_pointer, tiled, out_pointer, size),) = kernel.replays
    assert (grid, a_pointer, out_pointer, size) == ((7, 1, 1), a.data_ptr(), out.data_ptr(), 5)
    assert tiled.base is b
    assert (out.shape, out.stride()) == (recorded.shape, recorded.stride())
    assert out.data_ptr() != recorded.data_ptr()


def test_a_recording_keeps_no_tensor_alive(kernel):
    a = torch.ones(8)
    (out,) = replay.replayed(planner(kernel), (a, a), 5)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (a, out)]
    del a, out
    assert [storage() for storage in storages] == [None, None]


def test_any_other_layout_or_option_is_planned_anew(kernel):
    run, b = planner(kernel), torch.ones(8)
    others = [torch.ones(8), torch.ones(9), torch.ones(16)[::2], torch.ones(9)[1:], b.half()]
    for a in others:
        replay.replayed(run, (a, b), 5)
    replay.replayed(run, (b, b), 6)
    assert (kernel.planned, kernel.replays) == (6, [])


@pytest.mark.parametrize("step", [{"prepare": torch.clone}, {"finish": torch.Tensor.zero_}])
def test_a_call_that_computes_with_torch_is_never_replayed(kernel, step):
    run, a = planner(kernel, **step), torch.ones(8)
    for _ in range(3):
        replay.replayed(run, (a, a), 5)
    assert (kernel.planned, kernel.replays) == (3, [])


@pytest.mark.gpu
@pytest.mark.parametrize(("q_len", "fp8"), [(1, "never"), (300, "never"), (300, "always")])
def test_a_compiled_model_plans_once(q_len, fp8, monkeypatch):
    def program(q, k, v):
        return programs.per_token(programs.attend(q, k, v))

    compiled = torch.compile(program, backend=fa_fused.backend(strict=True, fp8_attention=fp8))
    compiled(*random_qkv(q_len=q_len, kv_len=600))
    monkeypatch.setattr("fa_kernels.attention.triton.dense.attention", None)
    inputs = random_qkv(q_len=q_len, kv_len=600)
    ours, theirs = (programs.dequantized(*run(*inputs)) for run in (compiled, program))
    assert numerics.relative_error(ours, theirs) < numerics.FP8_BOTH
