"""The private torch APIs that the compiler side uses. They have no public counterpart."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import re
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
import torch._dynamo
import torch._higher_order_ops.auto_functionalize
import torch._higher_order_ops.flex_attention
import torch._inductor.config
import torch.nn.attention.varlen
from torch import fx
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass as CustomGraphPass
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils.weak import WeakIdKeyDictionary

aten = torch.ops.aten
scaled_mm = torch._scaled_mm
SCALED_MMS = aten._scaled_mm.default, aten._scaled_mm_v2.default
FLASH = aten._scaled_dot_product_flash_attention.default
CPU_FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default
EFFICIENT = aten._scaled_dot_product_efficient_attention.default
CUDNN = aten._scaled_dot_product_cudnn_attention.default
FLEX = torch.ops.higher_order.flex_attention
VARLEN = torch.ops.torch_attn._varlen_attn.default
VARLEN_OPS = VARLEN, aten._flash_attention_forward.default
ATTENTION_OPS = FLASH, CPU_FLASH, EFFICIENT, CUDNN, FLEX, *VARLEN_OPS
UNSAFE_VIEW = aten._unsafe_view.default
UNSAFE_INDEX = aten._unsafe_index.Tensor
ENCODER_LAYER = torch._transformer_encoder_layer_fwd
real_tensors = unset_fake_temporarily
FUNCTIONALIZED = torch.ops.higher_order.auto_functionalized_v2
FUNCTIONALIZED_V1 = torch.ops.higher_order.auto_functionalized  # as vLLM has Inductor wrap its ops

_EARLY_PASSES = ("pre_grad_custom_pass", "joint_custom_pre_pass", "joint_custom_post_pass")
_FOREIGN_ATTENTION = {
    aten._transformer_encoder_layer_fwd.default: "this call of an encoder layer's fast path",
    aten._native_multi_head_attention.default: "the fast path of nn.MultiheadAttention",
    aten._efficient_attention_forward.default: "attention over ragged batches",
}
_EXCHANGES = "_c10d_functional.all_to_all_single.default", "_c10d_functional.wait_tensor.default"
_RECORD_PREFIX = "fa_fused record "
_entries: WeakIdKeyDictionary = WeakIdKeyDictionary()  # by module, for `compile_in_place`
_serial = itertools.count()


def inductor_patches(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Expands ``mode`` and checks ``options``, exactly as the stock backend does."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)  # type: ignore[call-arg]


def inductor_setting(name: str, patches: dict[str, Any]) -> Any:
    return patches[name] if name in patches else getattr(torch._inductor.config, name, None)


def has_early_user_pass(patches: dict[str, Any]) -> bool:
    return any(inductor_setting(name, patches) for name in _EARLY_PASSES)


def compile_with_inductor(
    module: fx.GraphModule, inputs: list[Any], patches: dict[str, Any]
) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, inputs, config_patches=patches)  # type: ignore[return-value]


def is_inductor_failure(error: Exception) -> bool:
    """As against the exceptions by which Dynamo restarts or skips a frame."""
    from torch._inductor.exc import InductorError

    return isinstance(error, InductorError)


def is_compile_failure(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


def is_building_package() -> bool:
    """Whether AOTInductor is what compiles the current graph."""
    from torch._inductor.virtualized import V

    return bool(V.aot_compilation)


def remove_metadata_asserts(graph: fx.Graph) -> None:
    """``torch.export`` puts one beside each cast, where it looks like a second use of the input.

    They were checked while tracing, and Inductor drops them too, after the first custom pass.
    """
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)


def is_on_meta(inputs: list[Any]) -> bool:
    return any(isinstance(x, torch.Tensor) and x.is_meta for x in inputs)


def compile_up_to_our_pass(
    module: fx.GraphModule,
    inputs: list[Any],
    patches: dict[str, Any],
    take: Callable[[fx.GraphModule], Callable[[list[Any]], Any]],
) -> Callable[..., Any]:
    """Stops Inductor ahead of its post-grad passes. ``take`` gives what is to run the graph."""
    from torch._inductor import compile_fx
    from torch._inductor.fx_passes.post_grad import view_to_reshape
    from torch._inductor.virtualized import V

    def inner(graph: fx.GraphModule, examples: Any, **_: Any) -> Any:
        view_to_reshape(graph)
        with V.set_fake_mode(compile_fx.fake_tensor_prop(graph, examples)):
            run: Any = take(graph)
        run._boxed_call = True
        return run

    uncached = torch._functorch.config.patch(enable_autograd_cache=False)
    with torch._inductor.config.patch(patches), uncached:
        return compile_fx.compile_fx(module, inputs, inner_compile=inner)  # type: ignore[return-value, arg-type]


def compile_without_codegen(
    module: fx.GraphModule, inputs: list[Any], patches: dict[str, Any]
) -> Callable[..., Any]:
    """Runs Inductor's graph passes, and then interprets the graph. Tensors may be on ``meta``."""
    from torch._inductor import compile_fx

    def interpret(graph: fx.GraphModule) -> Callable[[list[Any]], Any]:
        if is_on_meta(inputs):  # Inductor's own passes skip such nodes, and then miss them
            graph.graph.eliminate_dead_code()
            patches.get("post_grad_custom_pre_pass", lambda _: None)(graph.graph)
        else:
            compile_fx._recursive_post_grad_passes(graph, is_inference=True)
        graph.recompile()
        return lambda args: graph(*args)

    return compile_up_to_our_pass(module, inputs, patches, interpret)


def compiled_call_frame() -> FrameType | None:
    """That of the innermost running function that ``torch.compile`` returned."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((x for x in frames if x.f_code.co_name == "compile_wrapper"), None)


def is_whole_call(traced: fx.GraphModule) -> bool:
    """Whether the graph being compiled is the only one of its ``torch.compile``."""
    entry, home = compiled_call_frame(), str(Path(torch.__file__).parent)
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    files = [x.f_code.co_filename for x in frames[: frames.index(entry)]] if entry else []
    # After a break, the user's own code runs between that call and Dynamo's entry.
    between = itertools.takewhile(lambda x: not x.endswith("convert_frame.py"), reversed(files))
    ends_in_break = getattr(getattr(traced, "compile_subgraph_reason", None), "graph_break", True)
    return bool(files) and not ends_in_break and all(x.startswith(home) for x in between)


def graph_breaks() -> list[str]:
    """Each break that Dynamo has met so far, as one line that says where and why."""
    breaks = []
    for found in torch._dynamo.utils.graph_break_reasons:
        frame = found.user_stack[-1] if found.user_stack else None
        where = f"{Path(frame.filename).name}:{frame.lineno}" if frame else "an unknown place"
        breaks.append(f"{where} ({found.reason.strip().splitlines()[0].rstrip('.')})")
    return breaks


def foreach_add_(tensors: list[torch.Tensor], number: int) -> None:
    torch._foreach_add_(tensors, number)


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def leave_record(text: str) -> None:
    """Inductor stores additions to these counters with a cached graph, and replays them."""
    counters["inductor"][_RECORD_PREFIX + text] += 1


def take_records() -> list[str]:
    tally = counters["inductor"]
    keys = [key for key in tally if key.startswith(_RECORD_PREFIX)]
    return [key.removeprefix(_RECORD_PREFIX) for key in keys for _ in range(tally.pop(key))]


@contextlib.contextmanager
def throwaway_compile(keeping: CodeType | None = None) -> Iterator[Callable[[], None]]:
    """Lets a function compile once more, whatever its count, and uses up none of its recompiles.

    Call the yielded function from the backend. Code that was compiled before keeps its entries,
    and the code ``keeping`` keeps its new ones.
    """
    from torch._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
    from torch._dynamo.symbolic_convert import InstructionTranslator

    earlier: dict[int, tuple[CodeType, list[Any]]] = {}  # by id, as equal code is not the same

    def guards_of(code: CodeType) -> list[Any]:
        return [entry.guard_manager for entry in _debug_get_cache_entry_list(code)]

    def note_code() -> None:
        code = InstructionTranslator.current_tx().f_code
        if code is not keeping:
            earlier.setdefault(id(code), (code, guards_of(code)))

    limit = torch._dynamo.config.accumulated_recompile_limit
    try:
        with torch._dynamo.config.patch(recompile_limit=limit):
            yield note_code
    finally:
        for code, others in earlier.values():
            if not others:
                reset_code(code)
            # One entry cannot be removed. It does not count if it seems made for another object.
            for guards in guards_of(code):
                if not any(guards is other for other in others):
                    guards.id_matched_objs["fa_fused throwaway"] = weakref.ref(throwaway_compile)


def guarded(function: Callable[[], Any]) -> Any:
    """Calls ``function``. The graph being compiled then runs only while it gives that result."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import CallFunctionNoArgsSource, GlobalSource
    from torch._dynamo.symbolic_convert import tls

    if translator := getattr(tls, "current_tx", None):
        name = translator.output.install_global("__fa_fused_guard", function)
        source = CallFunctionNoArgsSource(GlobalSource(name))
        install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
    return function()


def is_plain_fake(value: Any) -> bool:
    """False for tensor subclasses, nested tensors, and the wrappers of vmap and grad."""
    return type(value) is FakeTensor and not value.is_nested


def mark_static(tensor: torch.Tensor) -> None:
    """Says that a tensor stays where it is, so that a CUDA graph may write to it."""
    torch._dynamo.mark_static_address(tensor, guard=False)


def mark_dynamic(tensor: torch.Tensor, dims: Iterable[int]) -> None:
    """A size that the program fixes is still allowed to be static."""
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


def named_backend(backend: Any) -> Any:
    return torch._dynamo.lookup_backend(backend)


def uncompiled(function: Any) -> Any:
    """What ``torch.compile`` was given, if it made ``function``."""
    return getattr(function, "_torchdynamo_orig_callable", function)


def compile_in_place(
    module: torch.nn.Module, backend: Any, like: torch.nn.Module | None = None
) -> None:
    """``module.compile``, which by itself traces nothing of a class of torch's, as Sequential.

    With ``like``, it shares graphs only with the modules that name the same one.
    """
    module.compile(backend=backend)
    if like is not None or type(module).forward.__module__.startswith("torch.nn."):
        # Dynamo keeps its graphs, their limit and what it saw of sizes for each piece of code.
        if (owner := module if like is None else like) not in _entries:
            code = _call.__code__.replace(co_name=f"call_module_{next(_serial)}")
            _entries[owner] = FunctionType(code, globals())
        call = torch.compile(_entries[owner], backend=backend)
        module._compiled_call_impl = functools.partial(call, module)


def _call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def wrap_compiled_call(module: torch.nn.Module, wrapper: Callable[..., Any]) -> None:
    """``wrapper`` gets the compiled call and then its arguments, and is itself not compiled."""
    module._compiled_call_impl = functools.partial(wrapper, module._compiled_call_impl)


def never_start_tracing_in(function: Any) -> None:
    """Nor in what it calls. A trace that began outside it may still pass through it."""
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def is_compiled_wrapper(module: torch.nn.Module) -> bool:
    """Whether ``torch.compile(module)`` made it."""
    return isinstance(module, torch._dynamo.OptimizedModule)


def uncompiled_module(module: Any) -> Any:
    return module._orig_mod if is_compiled_wrapper(module) else module


def without_compile(module: torch.nn.Module) -> dict[str, Any]:
    """The attributes that undo ``module.compile()``, or make a compiled wrapper a plain one."""
    plain = {"forward": module._orig_mod} if is_compiled_wrapper(module) else {}
    return plain | dict.fromkeys(vars(module).keys() & {"_compiled_call_impl"})


def is_compiled(module: torch.nn.Module) -> bool:
    forward = vars(module).get("forward")
    return bool(without_compile(module)) or uncompiled(forward) is not forward


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each change in place, unless the tensor was made in inference mode."""
    is_counted = not (torch.nn.parameter.is_lazy(tensor) or tensor.is_inference())
    return tensor._version if is_counted else 0


def children_of(tree: Any) -> dict[str, Any]:
    """The parts of a pytree node, such as a list, by their index. Another object has none."""
    parts = torch.utils._pytree.tree_leaves(tree, is_leaf=lambda x: x is not tree)
    return {str(index): x for index, x in enumerate(parts) if x is not tree}


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, tree)


@contextlib.contextmanager
def compiling_up_to(graphs: int, keeps_higher: bool = False) -> Iterator[None]:
    """One function may have that many graphs. ``config.patch`` is too slow for every block."""
    config = torch._dynamo.config
    limit = config.recompile_limit
    config.recompile_limit = max(limit, graphs) if keeps_higher else graphs
    try:
        yield
    finally:
        config.recompile_limit = limit


class DeferredTensor(torch.Tensor):
    """A tensor that ``build`` makes when an op first reads it. ``recipe`` is the caller's."""

    build: Callable[[], torch.Tensor]
    recipe: Any
    value: torch.Tensor | None
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, shape: Any, dtype: Any, device: Any, build: Any, recipe: Any) -> Any:
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.build, self.recipe, self.value = build, recipe, None
        return self

    def _built(self) -> torch.Tensor:
        if self.value is None:
            self.value = self.build().contiguous()
        return self.value

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = torch.utils._pytree.tree_map_only(cls, cls._built, (args, kwargs or {}))
        return op(*args, **kwargs)


def stored_as(number: float, dtype: torch.dtype) -> float:
    """``number`` after a trip through ``dtype``, also while tensors are fake."""
    with unset_fake_temporarily():
        return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


def share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage()._cdata == b.untyped_storage()._cdata


def fake_mode_of(graph: fx.Graph) -> Any:
    values = (node.meta.get("val") for node in graph.nodes)
    return next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None)


def run_fake(mode: Any, target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    from torch._dispatch.python import enable_python_dispatcher

    with mode, enable_python_dispatcher():
        return target(*args, **kwargs)


def is_training_graph(graph: fx.Graph) -> bool:
    """Whether this is the forward or the backward half of a graph that needs gradients."""
    names = (str(node.target) for node in graph.find_nodes(op="placeholder"))
    return any(re.fullmatch(r"(primals|tangents)_\d+", name) for name in names)


def sort_topologically(graph: fx.Graph) -> None:
    from torch._inductor.pattern_matcher import stable_topological_sort

    stable_topological_sort(graph)


def force_stride_order_op() -> Callable[..., Any]:
    from torch._inductor import inductor_prims

    return inductor_prims.force_stride_order  # type: ignore[no-any-return]


def fma_op() -> Callable[..., Any]:
    from torch._inductor import inductor_prims

    return inductor_prims.fma  # type: ignore[no-any-return]


def symbolic_expression(value: Any) -> Any:
    return value.node.expr


def specialize(size: Any) -> None:
    """Guards the graph on each symbol in ``size``, so that it is a number wherever it appears."""
    if isinstance(size, torch.SymInt | torch.SymFloat):
        node: Any = size.node
        for symbol in sorted(node.expr.free_symbols, key=str):
            if symbol.is_integer:
                int(node.shape_env.create_symintnode(symbol, hint=None))
            else:
                float(node.shape_env.create_symfloatnode(symbol, hint=None))


def is_static(number: Any, may_guard: bool) -> bool:
    """Whether a symbolic number has one value. ``may_guard``: it may be given one."""
    if may_guard and number.node.has_hint():
        specialize(number)
    return not number.node.expr.free_symbols


def foreign_attention(node: fx.Node) -> str | None:
    """What to call ``node``, if it is an attention op of torch's that we do not read."""
    op: Any = node.args[0] if node.target is FUNCTIONALIZED else node.target
    if getattr(op, "namespace", None) == "torch_attn" and op is not VARLEN:
        return "this form of varlen_attn"
    return _FOREIGN_ATTENTION.get(op)


def is_exchange(node: fx.Node) -> bool:
    """Whether ``node`` only swaps its first input's elements among ranks, or waits for that."""
    # By name, as a torch without distributed lacks these ops.
    return str(node.target) in _EXCHANGES


def flex_arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments of `FLEX` by name, with those of its BlockMask that a forward pass reads."""
    names = "query key value score_mod block_mask scale options score_captures mask_captures"
    given: dict[str, Any] = dict(zip(names.split(), node.args, strict=False))
    blocks = given.pop("block_mask")
    given |= {"partial": blocks[2:4], "full": blocks[4:6], "block_size": blocks[-3:-1]}
    given |= {"mask_mod": blocks[-1]}
    # Between these lie the lists of the backward pass, of which newer versions have four more.
    is_known = len(blocks) in (13, 17) and len(node.args) == len(names.split()) and not node.kwargs
    return given | {"is_known": is_known}


def schema_arguments(op: Any) -> list[Any]:
    return list(op._schema.arguments) if hasattr(op, "_schema") else []


def without_wrappers(path: str) -> str:
    """A path from ``named_modules``, less the step that ``torch.compile(module)`` adds."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def module_path(node: fx.Node) -> str:
    """The dotted name of the innermost module that made ``node``, without the root variable."""
    stack = node.meta.get("nn_module_stack")
    if not stack:
        return ""
    path = list(stack.values())[-1][0]
    path = re.sub(r"^[LG]\['args'\]\[\d+\]|^[LG]\['\w+'\]", "", path)
    path = re.sub(r"\[slice\([^)]*\)\]|\._modules|\._orig_mod|\.__self__", "", path)
    # torch 2.14 spells out the look-up of a class with its own ``__getattr__``, as diffusers has.
    parts = re.findall(r"[^.\[\]']+", path)
    return ".".join(part for part in parts if part not in ("__dict__", "_modules"))
