"""Takes a graph back to an earlier state, in place."""

from __future__ import annotations

from torch import fx


class Backup:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph, self._copy = graph, fx.Graph()
        self._inputs = graph.find_nodes(op="placeholder")
        self._results = self._copy.graph_copy(graph, {})

    def restore(self) -> None:
        """The inputs and the output stay the same nodes, as torch keeps notes on them."""
        graph = self._graph
        (output,) = graph.find_nodes(op="output")  # a failed sort may not leave it last
        doomed = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        for node in (*doomed, output):  # a failed pass may have left them in any order
            node.args, node.kwargs = (), {}
        for node in doomed:
            graph.erase_node(node)
        restored = dict(zip(self._copy.find_nodes(op="placeholder"), self._inputs, strict=True))
        with graph.inserting_before(output):
            graph.graph_copy(self._copy, restored)
        output.args = (fx.map_arg(self._results, restored.__getitem__),)
