"""One traced graph, which runs under any settings, or with one attention site alone rewritten."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fa_fused.common import torch_private
from fa_fused.common.config import Settings
from fa_fused.common.report import GraphRecord, Unmatched
from fa_fused.comparison import interpreter
from fa_fused.comparison.interpreter import Swaps, Values
from fa_fused.comparison.rounding import as_compiled, unrounded
from fa_fused.compile import patterns, pipeline
from fa_fused.graph.builder import Builder
from fa_fused.graph.markers import remove_barriers
from fa_fused.graph.render import render
from fa_fused.match.attention import attention_nodes
from fa_fused.passes.attention import fuse_attention


class TracedGraph:
    """``module`` is what Inductor would hand to our pass."""

    def __init__(self, module: fx.GraphModule, unmatched: Sequence[Unmatched]) -> None:
        self._module, self._unmatched = module, tuple(unmatched)
        self._rewritten: dict[Settings, tuple[fx.GraphModule, list[GraphRecord]]] = {}
        self._switchable: dict[Settings, _Switchable] = {}
        self._has_inner_attention = any(attention_nodes(x.graph) for x in _parts(module)[:-1])

    def names(self, settings: Settings, caller: str) -> set[str]:
        return patterns.names_in_graph(self._module.graph, self.records(settings), caller)

    def records(self, settings: Settings) -> list[GraphRecord]:
        return self._after_passes(settings)[1]

    def run(self, inputs: Sequence[Any], settings: Settings) -> Any:
        """After all the passes, as the backend compiles it."""
        graph = self._after_passes(settings)[0].graph
        return interpreter.run(graph, _named(graph, inputs), {}, as_compiled)

    def run_with(
        self, inputs: Sequence[Any], settings: Settings, layers: set[str], start: Start | None
    ) -> Any:
        """With the attention of only these ``layers`` rewritten, and little other rounding."""
        if self._has_inner_attention:  # in a branch or a loop, which is not interpreted
            others = {site.layer for x in self.records(settings) for site in x.sites} - layers
            skipped = (*settings.skip_layers, *sorted(others))
            return self.run(inputs, dataclasses.replace(settings, skip_layers=skipped))
        if settings not in self._switchable:
            self._switchable[settings] = _Switchable(_copied(self._module), settings)
        return self._switchable[settings].run(inputs, layers, start)

    def _after_passes(self, settings: Settings) -> tuple[fx.GraphModule, list[GraphRecord]]:
        if settings not in self._rewritten:
            module, records = _copied(self._module), [GraphRecord((), unmatched=self._unmatched)]
            for part in _parts(module):
                record = pipeline.run(part.graph, settings)
                text = render(part.graph) if record.outcomes else ""
                records.append(dataclasses.replace(record, graph=text))
                if part is not module:
                    part.recompile()
            self._rewritten[settings] = module, records
        return self._rewritten[settings]


@dataclasses.dataclass
class Start:
    """Values from ahead of a site. No rewrite reaches them, so the next site's run begins there."""

    call: Hashable = None  # the call of a graph that they are from
    values: Values = dataclasses.field(default_factory=dict)


class _Proposals(Builder):
    """Builds each site's node, and leaves the original ops in their place beside it."""

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(graph)
        self.swaps: list[Swaps] = []

    def replace(self, results: Mapping[fx.Node, fx.Node]) -> None:
        readers = {user: (user.args, user.kwargs) for old in results for user in old.users}
        super().replace(results)  # which may decline
        for user, arguments in readers.items():
            user.args, user.kwargs = arguments
        self.swaps.append(results)

    def finish(self) -> None:
        """The interpreter finds its own order, and passes over what is unused."""


class _Switchable:
    def __init__(self, module: fx.GraphModule, settings: Settings) -> None:
        self._module, graph = module, module.graph
        remove_barriers(graph)  # with the rest of what the pipeline does ahead of attention
        torch_private.remove_metadata_asserts(graph)
        pipeline.simplify(graph)
        self._originals, builder = set(graph.nodes), _Proposals(graph)
        # The quant after attention is not the layer's own rounding, as eager has it too.
        settings = dataclasses.replace(settings, fuse_output_quant=False)
        fused = [site.layer for site, node in fuse_attention(builder, settings) if node]
        self._sites = list(zip(fused, builder.swaps, strict=True))
        self._is_random = any(map(_draws_numbers, graph.nodes))

    def run(self, inputs: Sequence[Any], layers: set[str], start: Start | None) -> Any:
        graph = self._module.graph
        swaps = {old: new for name, x in self._sites if name in layers for old, new in x.items()}
        known = _named(graph, inputs)
        if start and swaps and not self._is_random:
            ahead = self._ahead_of(swaps, known)
            found = interpreter.evaluate(ahead, known | start.values, {}, unrounded)
            # The model may go on to change its inputs and its results, so none of them is kept.
            given = {x.untyped_storage().data_ptr() for x in inputs if isinstance(x, Tensor)}
            start.values = {
                node: x
                for node, x in found.items()
                if isinstance(x, Tensor) and x.untyped_storage().data_ptr() not in given
            }
            known |= zip(start.values, copy.deepcopy([*start.values.values()]), strict=True)
        return interpreter.run(graph, known, swaps, unrounded)

    def _ahead_of(self, swaps: Swaps, known: Values) -> list[fx.Node]:
        """The nodes before the first swap that the rest of the graph reads."""
        steps = interpreter.needed(interpreter.effects(self._module.graph), known, swaps)
        first, tainted = min(swaps), set(swaps.values())
        for node, inputs in steps.items():
            if node not in self._originals or node > first or tainted.intersection(inputs):
                tainted.add(node)
        read = {x for node in tainted for x in steps.get(node, ())}
        return sorted(read - tainted - known.keys())


def _draws_numbers(node: fx.Node) -> bool:
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_seeded and node.target not in torch_private.ATTENTION_OPS


def _named(graph: fx.Graph, inputs: Sequence[Any]) -> Values:
    return dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))


def _parts(module: fx.GraphModule) -> list[fx.GraphModule]:
    """Its subgraphs, and then itself."""
    return [x for x in module.modules() if isinstance(x, fx.GraphModule)][::-1]


def _copied(module: fx.GraphModule) -> fx.GraphModule:
    """It shares the constants."""
    result = fx.GraphModule(module, copy.deepcopy(module.graph))
    for name, child in list(result.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(result, name, _copied(child))
    return result
