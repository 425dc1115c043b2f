"""Prints a graph in a normal form: short, free of addresses, and alike on every torch version.

Nodes come in the order that the outputs need them, and equal nodes are printed once. Inputs are
``in0``, ``in1``, ... and results ``t0``, ``t1``, ...; a chain of views or copies is ``view(x)``.
"""

from __future__ import annotations

import operator
import re
from typing import Any

import torch
from torch import fx

from fa_fused.common import torch_private
from fa_fused.graph.nodes import CONVERT, arguments, constant, is_view, op_name, source

_UNPRINTED = ("device", "dtype", "layout", "pin_memory", "requires_grad", "memory_format")
_DTYPES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "f32",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "int32": "i32",
    "int64": "i64",
}


def render(graph: fx.Graph) -> str:
    printer = _Printer()
    output = graph.output_node()
    mutations = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    pending = [(node, False) for node in reversed([*output.all_input_nodes, *mutations])]
    while pending:  # a deep model would overflow recursion
        node, inputs_done = pending.pop()
        if inputs_done:
            printer.add(node)
        elif node not in printer.names:
            pending.append((node, True))
            pending += [(arg, False) for arg in reversed(node.all_input_nodes)]
    text = "\n".join([*printer.lines, f"return {printer.text(output.args[0])[1:-1]}"])
    symbols: dict[str, str] = {}
    return re.sub(r"\b[su]\d+\b", lambda m: symbols.setdefault(m[0], f"s{len(symbols)}"), text)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[fx.Node, str] = {}
        self.lines: list[str] = []
        self._results: dict[str, str] = {}
        self._input_count = 0

    def add(self, node: fx.Node) -> None:
        held = node.meta.get("val")
        if isinstance(held, torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
            name = str(held)
        elif node.op != "call_function":
            name = f"in{self._input_count}"
            self._input_count += 1
            self.lines.append(f"{name}: {_type(held)}")
        elif (number := constant(node)) is not None:
            name = self.text(number)
        elif node.target is operator.getitem:
            name = f"{self.names[source(node)]}[{node.args[1]}]"
        elif is_view(node):
            name = self.names[source(node)]
            name = name if name.startswith("view(") else f"view({name})"
        else:
            definition = f"{_type(held)} = {self._call(node)}"
            if definition not in self._results:
                self._results[definition] = f"t{len(self._results)}"
                self.lines.append(f"{self._results[definition]}: {definition}")
            name = self._results[definition]
        self.names[node] = name

    def _call(self, node: fx.Node) -> str:
        if node.target is CONVERT:
            return f"cast({self.names[source(node)]})"
        target, named = node.target, arguments(node)
        if target is torch_private.FUNCTIONALIZED:  # printed as the op, on the buffers it writes
            target, buffers = node.args[0], named["_all_bases"]  # type: ignore[assignment]
            indices = (name for name in node.kwargs if name.endswith("_base_index"))
            named |= {name[1 : -len("_base_index")]: buffers[named[name]] for name in indices}
            for name in (name for name in node.kwargs if name.endswith("_length")):
                named[name[1 : -len("_length")]] = buffers  # a list of them
        elif target is torch_private.FUNCTIONALIZED_V1:
            target = node.args[0]  # type: ignore[assignment]
        name = op_name(node) or str(getattr(target, "__name__", target))
        parameters = torch_private.schema_arguments(target)
        if not parameters:
            return f"{name}({self.text(node.args)[1:-1]})"
        if not op_name(node):
            name = str(target).removesuffix(".default")
        words, by_name = [], False
        for parameter in parameters:
            given = named.get(parameter.name, parameter.default_value)
            if parameter.name in _UNPRINTED or given == parameter.default_value:
                by_name = True
            elif by_name or parameter.kwarg_only:
                words.append(f"{parameter.name}={self.text(given)}")
            else:
                words.append(self.text(given))
        return f"{name}({', '.join(words)})"

    def text(self, arg: Any) -> str:
        if isinstance(arg, fx.Node):
            return self.names[arg]
        if isinstance(arg, list | tuple):
            return f"[{', '.join(map(self.text, arg))}]"
        if isinstance(arg, torch.dtype):
            return _dtype(arg)
        return f"{arg:.6g}" if isinstance(arg, float) else repr(arg)


def _dtype(kind: torch.dtype) -> str:
    name = str(kind).removeprefix("torch.")
    return _DTYPES.get(name, name)


def _type(held: Any) -> str:
    if isinstance(held, torch.Tensor):
        return f"{_dtype(held.dtype)}[{','.join(map(str, held.shape))}]"
    if isinstance(held, list | tuple):
        return ", ".join(_type(item) for item in held if isinstance(item, torch.Tensor))
    return "?"
