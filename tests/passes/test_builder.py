import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fa_fused.graph.builder import Builder
from fa_fused.graph.nodes import shape


@pytest.mark.parametrize(
    "formula",
    [lambda a, b: a + 2 * b, lambda a, b: a * a * b, lambda a, b: (a + b) ** 3],
    ids="123",
)
def test_a_size_is_computed_from_those_of_the_tensors(formula):
    module = make_fx(lambda x: x + 1, tracing_mode="symbolic")(torch.empty(3, 5))
    sizes = shape(*module.graph.find_nodes(op="placeholder"))
    module.graph.output_node().args = (Builder(module.graph).size(formula(*sizes)),)
    module.recompile()
    assert module(torch.empty(4, 7)) == formula(4, 7)
