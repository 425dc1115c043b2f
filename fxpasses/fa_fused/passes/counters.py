"""Advances the length counters of all layers' caches in one launch, instead of one each."""

from __future__ import annotations

import collections

import torch
from torch import fx

from fa_fused import torch_private
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import aten, dtype, shape, value


def batch_counters(builder: Builder) -> None:
    """Finds ``counter += n`` on inputs, where nothing else reads the new count."""
    writes = builder.graph.find_nodes(op="call_function", target=aten.copy_.default)
    alike = collections.defaultdict(list)
    for write in filter(_advances_counter, writes):
        counter, total = write.all_input_nodes
        alike[value(counter).device, total.args[1]].append(total)
    for (_, step), totals in alike.items():
        if len(totals) > 1:
            builder.anchor = writes[0]  # after all reads, so that Inductor adds in place
            sums = builder.call(torch_private.FOREACH_ADD, [each.args[0] for each in totals], step)
            builder.replace({total: builder.item(sums, n) for n, total in enumerate(totals)})


def _advances_counter(write: fx.Node) -> bool:
    counter, total = write.all_input_nodes[0], write.all_input_nodes[-1]
    return (
        total.target is aten.add.Tensor
        and total.args[0] is counter
        and type(total.args[1]) is int
        and not total.kwargs
        and (counter.op, shape(counter), dtype(counter)) == ("placeholder", (), torch.int64)
        and len(total.users) == 1
    )
