"""Runs the part of a graph that some results need, op by op."""

from __future__ import annotations

import collections
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from torch import fx

from fa_fused.comparison.rounding import Compute

Values = dict[fx.Node, Any]
Swaps = Mapping[fx.Node, fx.Node]  # what is read in the place of a node


def run(graph: fx.Graph, known: Values, swaps: Swaps, compute: Compute) -> Any:
    """What the graph returns. ``known`` holds its inputs, and any other values that are at hand."""
    return evaluate(effects(graph), known, swaps, compute)[graph.output_node()]


def effects(graph: fx.Graph) -> list[fx.Node]:
    """The output, and the ops that nothing reads and that are there to write or to check."""
    calls = (node for node in graph.nodes if node.op == "call_function" and not node.users)
    return [*(node for node in calls if node.is_impure(impure_random=False)), graph.output_node()]


def needed(wanted: Iterable[fx.Node], known: Values, swaps: Swaps) -> dict[fx.Node, list[fx.Node]]:
    """The nodes to compute for ``wanted``, each after those that it reads, and with those."""
    order: dict[fx.Node, list[fx.Node]] = {}
    pending = list(wanted)[::-1]
    while pending:  # a deep model would overflow Python's stack
        node = pending[-1]
        inputs = [swaps.get(x, x) for x in node.all_input_nodes]
        if node in known or node in order:
            pending.pop()
        elif missing := [x for x in inputs if x not in known and x not in order]:
            pending += sorted(missing, reverse=True)
        else:
            order[node] = inputs
    return order


def evaluate(wanted: list[fx.Node], known: Values, swaps: Swaps, compute: Compute) -> Values:
    """Computes no more than ``wanted`` needs, and frees each value after its last use."""
    # In the graph's order as far as it goes, so that an input is read before it is overwritten.
    steps = needed(sorted(needed(wanted, known, swaps)), known, swaps)
    uses = collections.Counter([*wanted, *(x for inputs in steps.values() for x in inputs)])
    values = dict(known)
    for node, inputs in steps.items():
        if node.op == "get_attr":
            values[node] = operator.attrgetter(str(node.target))(node.graph.owning_module)
        else:
            values[node] = compute(node, lambda x: values[swaps.get(x, x)])
        for x in inputs:
            uses[x] -= 1
            if not uses[x]:
                del values[x]
    return {node: values[node] for node in wanted}
