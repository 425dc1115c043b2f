"""Advances the length counters of all layers' caches in one launch, instead of one each."""

from __future__ import annotations

import collections

import torch
from torch import fx

from fa_fused.common import torch_private
from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import aten, dtype, shape, value
from fa_kernels.runtime.registration import define

ADVANCE = define(
    "advance_counters(Tensor(a!)[] counters, int step) -> ()",
    torch_private.foreach_add_,
    lambda *_: None,
)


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
            places = {f"_counters_{n}_base_index": n for n in range(len(totals))}
            counters = {"_counters_length": len(totals), "_all_bases": [t.args[0] for t in totals]}
            sums = builder.call(
                torch_private.FUNCTIONALIZED, ADVANCE, step=step, **places, **counters
            )
            builder.replace({total: builder.item(sums, n) for n, total in enumerate(totals, 1)})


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
